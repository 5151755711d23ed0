"""Several ranks, on gloo, under each kind of launcher."""

import signal

import pytest
import torch
import toy

from cumulus.errors import CumulusError, InputError
from cumulus.training.agreement import Ranks
from lightning_cumulus import CumulusCheckpointIO, CumulusStrategy, consolidate

SMALL = {"samples": 36, "trainer": {"max_epochs": 2, "devices": 2, "strategy": "ddp"}}


def changed(config, **trainer):
    return {**config, "trainer": {**config["trainer"], **trainer}}


def store(home):
    (folder,) = home.checkpoints.glob("*/1/fit")
    return folder


def test_three_ranks_stop_together_and_resume_to_the_same_bits(runs):
    config = changed({**SMALL, "batch_norm": True, "width": 64, "scheduler": "one_cycle"}, devices=3)
    runs.ranks(3, config, "stock", STOCK=1)
    runs.ranks(3, config, stop_at="train 0 1", STOP_RANKS="2", expect=75)
    assert [runs.batches(rank=rank) for rank in range(3)] == [[(0, 0), (0, 1)]] * 3
    runs.ranks(3, config, stop_at="validation 0 1", STOP_RANKS="0", expect=75)
    assert "not exact" not in runs.ranks(3, config).output
    for rank in range(3):
        assert runs.trace(rank=rank) == runs.trace("stock", rank)


def test_ranks_that_vote_only_now_and_then_stop_together_and_soon(runs):
    config = changed({**SMALL, "samples": 1200, "cumulus": {"every_n_steps": 50}}, max_epochs=1)
    runs.ranks(2, config, stop_at="train 0 101", STOP_RANKS="1", expect=75)
    assert runs.batches(rank=0) == runs.batches(rank=1)
    assert 101 < len(runs.batches()) <= 101 + 16
    assert runs.saved_steps() == [50, 100, len(runs.batches())]


def test_a_signal_to_every_ranks_group_spares_their_workers(runs):
    config = changed({**SMALL, "workers": 1, "persistent": True}, accumulate_grad_batches=2)
    runs.ranks(2, config, "stock", STOCK=1)
    runs.ranks(2, config, stop_at="train 1 0", WHOLE_GROUP=1, expect=75)
    runs.ranks(2, config)
    for rank in range(2):
        assert runs.trace(rank=rank) == runs.trace("stock", rank)


def test_the_strategy_takes_its_ranks_from_the_launcher_and_resumes_on_fewer(runs):
    options = {"compress_gradients": "bf16", "find_unused_parameters": True, "gradient_as_bucket_view": True}
    config = {"samples": 48, "strategy": {**options, "timeout": 60}, "trainer": {"max_epochs": 1}}
    runs.ranks(3, config, stop_at="train 0 1", expect=75)
    output = runs.ranks(2, config).output
    assert output.count("the ranks went from 3 to 2") == 1
    seen = [index for rank in range(3) for line in runs.trace(rank=rank) if line[0] == "train" for index in line[5][0]]
    assert sorted(seen) == list(range(48))


@pytest.mark.parametrize("strategy", ["ddp", "ddp_fork", "ddp_spawn"])
def test_a_signal_to_the_launching_process_ends_in_exit_status_75(runs, strategy):
    config = changed(SMALL, strategy=strategy)
    process = runs.start(config, stop_at="train 1 1", STOP_RANKS="1", SIGNAL="wait", GLOO_SOCKET_IFNAME="lo")
    process.wait_for_output("waiting")
    process.send_signal(signal.SIGTERM)
    (runs.folder / "run.go").touch()
    assert process.wait() == 75, process.output
    assert runs.batches(rank=0) == runs.batches(rank=1)
    assert (1, 1) in runs.batches()
    assert "Preempted. Saved step" in process.output


def test_sharded_training_resumes_exactly_and_on_other_ranks_and_consolidates(runs, home, tmp_path):
    config = {"samples": 48, "cumulus": {"every_n_steps": 2}, "callbacks": ["best"], "then_validate": True}
    config["trainer"] = {"max_epochs": 2, "strategy": "cumulus_sharded"}
    runs.ranks(2, config, "whole", CUMULUS_HOME=tmp_path / "other home")
    for stale in tmp_path.glob("checkpoints/*"):
        stale.unlink()
    runs.ranks(2, config, stop_at="train 0 2", STOP_RANKS="1", expect=75)
    runs.ranks(2, config, stop_at="train 1 2", expect=75)
    for rank in range(2):
        assert len(runs.batches(rank=rank)) == 9
        assert runs.trace(rank=rank) == runs.trace("whole", rank)[: len(runs.trace(rank=rank))]
    consolidate(store(home), tmp_path / "before.ckpt")
    assert "from 2 to 3" in runs.ranks(3, config, "three", stop_at="train 1 2", expect=75).output
    assert runs.batches("three") == [(1, 2)]
    consolidate(store(home), tmp_path / "after.ckpt")

    before, after = (torch.load(tmp_path / f"{name}.ckpt") for name in ("before", "after"))
    assert [int(state["optimizer_states"][0]["state"][0]["step"]) for state in (before, after)] == [9, 10]
    model = toy.Model.load_from_checkpoint(tmp_path / "after.ckpt")
    moved = (model.head.weight - before["state_dict"]["head.weight"]).abs().max()
    assert 0 < moved < 0.03  # One step of Adam, not a new start.
    with pytest.raises(InputError, match="is sharded"):
        CumulusCheckpointIO().load_checkpoint(store(home))


def test_shards_are_read_where_torch_has_no_no_dist(runs, home, tmp_path, monkeypatch):
    import torch.distributed.checkpoint as dcp

    def load_of_torch_2_6(state_dict, *, checkpoint_id=None, storage_reader=None, planner=None, process_group=None):
        pytest.fail("It would wait for the other ranks.")

    runs.process({"trainer": {"max_epochs": 1, "strategy": "cumulus_sharded"}}, GLOO_SOCKET_IFNAME="lo")
    monkeypatch.setattr(dcp, "load", load_of_torch_2_6)
    consolidate(store(home), tmp_path / "whole.ckpt")
    assert toy.checksum(torch.load(tmp_path / "whole.ckpt")["state_dict"].values()) == runs.trace()[-1][2]


def test_a_sharded_module_knows_its_device_and_synchronises_its_batch_norm(runs, tmp_path):
    """A CPU with an index stands in for a GPU."""
    (tmp_path / "sharded.py").write_text(
        """if True:
        import torch, toy, lightning_cumulus

        class Model(toy.Model):
            def on_fit_start(self):
                print("facts:", self.device, type(self.body[1]).__name__)
                raise SystemExit(0)

        trainer = toy.make_trainer({"trainer": {"strategy": "cumulus_sharded", "sync_batchnorm": True}})
        trainer.strategy.parallel_devices = [torch.device("cpu", 0)]
        trainer.fit(Model({"batch_norm": True}), toy.Data({}))
        """
    )
    assert "facts: cpu:0 SyncBatchNorm" in runs.process({}, script=tmp_path / "sharded.py").output


def test_a_gloo_group_that_cannot_be_made_is_explained(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "missing0")
    try:
        with pytest.raises(CumulusError, match="Set GLOO_SOCKET_IFNAME"):
            Ranks(2, None)
    finally:
        torch.distributed.destroy_process_group()


def test_under_srun_the_strategy_takes_its_ranks_from_slurm(monkeypatch):
    step = {"JOB_ID": 7, "NTASKS": 6, "STEP_NUM_TASKS": 6, "STEP_NUM_NODES": 2, "PROCID": 4, "LOCALID": 1, "NODEID": 1}
    for name, value in step.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    monkeypatch.setattr(toy.pl.utilities.rank_zero_only, "rank", 0)
    trainer = toy.pl.Trainer(strategy="cumulus", accelerator="cpu", logger=False)
    assert (trainer.world_size, trainer.num_nodes, trainer.num_devices, trainer.global_rank) == (6, 2, 3, 4)
    assert isinstance(trainer.strategy.checkpoint_io, CumulusCheckpointIO)
    monkeypatch.delenv("SLURM_STEP_NUM_TASKS")
    trainer = toy.pl.Trainer(strategy="cumulus", accelerator="cpu", devices=2, logger=False)
    assert not trainer.strategy.cluster_environment.creates_processes_externally


@pytest.mark.parametrize("options", [{"compress_gradients": "fp8"}, {"timeout": "soon"}, {"timeout": 0}])
def test_the_strategy_refuses_bad_options(options):
    with pytest.raises(InputError, match=next(iter(options))):
        CumulusStrategy(**options)
