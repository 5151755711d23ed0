"""Lightning's own strategies that shard a model, on two GPUs."""

from pathlib import Path

import pytest
import torch
import toy

from cumulus.errors import InputError
from lightning_cumulus import consolidate

pytestmark = [pytest.mark.cuda, pytest.mark.usefixtures("two_gpus")]

OPTIONS = {
    "script": Path(__file__).with_name("sharded_toy.py"),
    "CUBLAS_WORKSPACE_CONFIG": ":4096:8",
    "NCCL_SOCKET_IFNAME": "lo",
}
SMALL_BUCKETS = {"allgather_bucket_size": 1000, "reduce_bucket_size": 1000}
CASES = {
    "FSDP, full": ({"kind": "fsdp"}, {}),
    "FSDP, sharded": ({"kind": "fsdp", "state_dict_type": "sharded"}, {"precision": "bf16-mixed"}),
    "FSDP2": ({"kind": "mesh", "data_parallel_size": 2, "tensor_parallel_size": 1}, {}),
    "ZeRO 3": ({"kind": "deepspeed", "stage": 3, **SMALL_BUCKETS}, {}),
}


@pytest.mark.parametrize(("sharding", "settings"), CASES.values(), ids=CASES)
def test_a_run_that_is_preempted_and_then_killed_equals_one_without_the_callback(runs, tmp_path, sharding, settings):
    trainer = {"accelerator": "cuda", "devices": 2, "max_epochs": 2, **settings}
    config = {"samples": 32, "cumulus": {"every_n_steps": 3}, "sharding": sharding, "trainer": trainer}
    runs.ranks(2, config, "stock", STOCK=1, **OPTIONS)
    runs.ranks(2, config, stop_at="train 0 1", STOP_RANKS="1", expect=75, **OPTIONS)
    output = runs.ranks(2, config, stop_at="train 1 2", SIGNAL="SIGKILL", expect=-9, **OPTIONS).output
    output += runs.ranks(2, config, **OPTIONS).output

    assert "Resuming at epoch 0, batch 2" in output
    assert "Resuming at epoch 1, batch 2" in output
    assert "not exact" not in output
    assert [runs.trace(rank=rank) for rank in (0, 1)] == [runs.trace("stock", rank) for rank in (0, 1)]
    assert {profile.workload is not None for profile in runs.profiles() if profile.complete} == {
        sharding["kind"] == "mesh"
    }
    if sharding["kind"] != "deepspeed":
        consolidate(runs.stores()[0].location.url, tmp_path / "whole.ckpt")
        assert toy.checksum(torch.load(tmp_path / "whole.ckpt")["state_dict"].values()) == runs.trace()[-1][2]


def test_deepspeed_stops_where_its_engine_has_stepped_and_its_own_tool_reads_the_checkpoint(runs, tmp_path):
    from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

    trainer = {"accelerator": "cuda", "devices": 2, "max_epochs": 2, "accumulate_grad_batches": 2}
    config = {"sharding": {"kind": "deepspeed", "stage": 2, **SMALL_BUCKETS}, "trainer": trainer}
    runs.ranks(2, config, "stock", STOCK=1, **OPTIONS)
    runs.ranks(2, config, stop_at="train 0 2", expect=75, **OPTIONS)  # An epoch has three batches.
    assert "Resuming at epoch 1, batch 1" in runs.ranks(2, config, **OPTIONS).output
    assert [runs.trace(rank=rank) for rank in (0, 1)] == [runs.trace("stock", rank) for rank in (0, 1)]

    folder = Path(runs.stores()[0].latest().location.path)
    with pytest.raises(InputError, match="zero_to_fp32"):
        consolidate(folder, tmp_path / "whole.ckpt")
    model = toy.Model()
    model.load_state_dict(get_fp32_state_dict_from_zero_checkpoint(folder.parent, tag=folder.name))
    assert toy.checksum(model.state_dict().values()) == runs.trace()[-1][2]

    with pytest.raises(InputError, match="keep_epochs"):
        runs.here({"cumulus": {"keep_epochs": [0]}, "trainer": trainer | {"devices": 1, "strategy": "deepspeed"}})
