"""What is saved, when and where, and what happens when saving goes wrong."""

import errno
import threading

import pytest
import torch
import toy
from lightning.pytorch.callbacks import ModelCheckpoint
from s3fs import S3FileSystem

from cumulus.errors import CumulusError, InputError
from cumulus.storage.checkpoints import CheckpointStore
from cumulus.training.saving.background import Background
from cumulus.training.saving.left_out import fingerprint
from lightning_cumulus import CumulusCallback, CumulusCheckpointIO, consolidate, load_weights


def same_weights(first, second):
    first, second = first.state_dict(), second.state_dict()
    return first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in first)


class Unsavable:
    def __reduce__(self):
        raise OSError(errno.ENOSPC, "No space left on device")


def test_the_last_few_and_the_listed_epochs_are_kept_and_load_from_checkpoint(runs):
    assert runs.here({"cumulus": {"every_n_steps": 4, "keep_last": 3, "keep_epochs": [0]}}) == 0
    assert runs.saved_steps() == [4, 6, 8, 12, 16, 18]
    assert [item.metadata["step"] for item in runs.stores()[0].committed()] == [18, 16, 12, 6]
    (callback,) = (item for item in runs.trainer.callbacks if isinstance(item, CumulusCallback))
    assert same_weights(toy.Model.load_from_checkpoint(callback.last_checkpoint), runs.trainer.lightning_module)


@pytest.mark.parametrize("counts_steps", [True, False])
def test_saving_by_time(runs, monkeypatch, counts_steps):
    class Clock(toy.pl.Callback):
        """Each batch takes a minute, in which a write is over."""

        now = 0

        def on_train_batch_start(self, *_):
            self.now += 60
            toy.wait_for_writes()

        def monotonic(self):
            return self.now

    clock = Clock()
    monkeypatch.setattr("cumulus.training.cadence.time", clock)
    monkeypatch.setattr(toy.Model, "optimizers", lambda model: model.trainer.optimizers)  # Not Lightning's wrappers.
    assert runs.execute(lambda: toy.fit({"manual": not counts_steps}, [clock, CumulusCallback()])) == 0
    assert runs.saved_steps() == ([5, 10, 15, 18] if counts_steps else [0] * 4)


def test_training_goes_on_during_a_write_and_does_not_leak_into_it(runs, monkeypatch):
    expected = runs.uninterrupted({})
    trained, save = threading.Event(), CheckpointStore.save

    class Release(toy.pl.Callback):
        def on_train_batch_start(self, trainer, *_):
            if trainer.global_step == 14:
                trained.set()
                raise RuntimeError("a bug")

    monkeypatch.setattr(CheckpointStore, "save", lambda *given, **named: trained.wait(60) and save(*given, **named))
    with pytest.raises(RuntimeError, match="a bug"):
        runs.execute(lambda: toy.fit({}, [Release(), CumulusCallback(every_n_steps=10)]), "crashed")
    assert runs.here({}) == 0
    assert runs.batches()[0] == (1, 4)
    assert runs.trace() == expected[-len(runs.trace()) :]


def test_a_copy_reuses_the_last_ones_buffers_and_keeps_tied_weights_tied():
    weight, background = torch.zeros(5), Background()
    first = background.copy({"embedding": weight, "head": weight.view(5)})
    address = first["embedding"].data_ptr()
    second = background.copy({"embedding": weight.add_(1), "head": weight.view(5)})
    assert second["embedding"].data_ptr() == second["head"].data_ptr() == address != weight.data_ptr()
    assert second["head"].tolist() == [1] * 5


def test_large_buffers_are_saved_as_they_were_and_not_passed_to_forked_workers(tmp_path):
    state = {"weight": torch.randn(64, 64, 32, 32).bfloat16().to(memory_format=torch.channels_last)}
    state["every other row"] = torch.randn(2048, 1024)[::2]
    copied = Background().copy(state)
    torch.save(copied, tmp_path / "copy.pt")
    torch.testing.assert_close(torch.load(tmp_path / "copy.pt"), state, rtol=0, atol=0)
    assert copied["weight"].stride() == state["weight"].stride()
    worker = torch.utils.data.DataLoader(copied["weight"], num_workers=1, multiprocessing_context="fork")
    assert not next(iter(worker)).any()


def test_a_damaged_newest_checkpoint_falls_back_to_the_one_before(runs, caplog):
    config = {"cumulus": {"every_n_steps": 4}}
    expected = runs.uninterrupted(config)
    assert runs.here(config, "first", stop_at="train 1 3") == 75
    file = (runs.stores()[0].latest().location / "checkpoint.ckpt").local_path
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content)
    assert runs.here(config) == 0
    assert runs.batches()[0] == (1, 2)
    assert runs.trace() == expected[-len(runs.trace()) :]
    assert "Skipping the damaged checkpoint" in caplog.text


def test_an_unwritable_folder_fails_before_any_training(runs, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match=r"checkpoint folder .*file/below.* cannot be written"):
        runs.here({"cumulus": {"checkpoint_dir": "file/below"}})
    assert runs.trace() == []


def test_a_full_disk_loses_no_older_checkpoint_and_stops_no_training(runs):
    config = {"width": 64, "cumulus": {"every_n_steps": 4, "keep_last": 1}}
    runs.process(config, stop_at="train 0 1", expect=75)
    output = runs.process(config, "full", stop_at="train 1 3", LARGEST_FILE=50_000, expect=75).output
    assert "Could not save step 4" in output
    assert "The last save failed" in output
    assert len(runs.batches("full")) == 8
    runs.process(config)
    assert runs.trace() == runs.uninterrupted(config)


@pytest.mark.parametrize("options", [{"skip_frozen": True}, {"skip_parameters": ["body.*"]}])
def test_parameters_are_left_out_and_the_base_is_checked(runs, options):
    config = {"frozen": True, "cumulus": options}
    expected = runs.uninterrupted(config)
    assert runs.here(config, stop_at="train 1 2") == 75
    with runs.stores()[0].latest().open("checkpoint.ckpt") as stream:
        assert {name.partition(".")[0] for name in torch.load(stream)["state_dict"]} == {
            "blocks",
            "head",
            "temperature",
        }
    with pytest.raises(CumulusError, match=r"differ from those it was trained with .*body\.0\.weight"):
        runs.here(config, OTHER_BASE=1)
    assert runs.here(config) == 0
    assert runs.trace() == expected

    toy.pl.seed_everything(7)
    same, other = toy.Model(), toy.Model()
    load_weights(same, runs.stores()[0].location.url)
    assert same_weights(same, runs.trainer.lightning_module)
    with pytest.raises(CumulusError, match="differ from those"):
        load_weights(other, runs.stores()[0].location.url)


def test_a_base_whose_rows_are_in_another_order_is_not_the_same():
    weight = torch.randn(600, 512, generator=torch.Generator().manual_seed(0))
    variants = [weight, weight.flip(0), weight[[1, 0, *range(2, 600)]], -weight, weight.t().reshape(600, 512)]
    assert len({fingerprint(variant) for variant in variants}) == len(variants)
    assert fingerprint(weight.clone()) == fingerprint(weight.t().contiguous().t()) == fingerprint(weight)


def test_a_skipped_parameter_that_trains_is_saved_all_the_same(runs, caplog):
    config = {"cumulus": {"skip_parameters": ["head.*"]}}
    expected = runs.uninterrupted(config)
    assert [runs.here(config, stop_at="train 1 2"), runs.here(config)] == [75, 0]
    assert runs.trace() == expected
    assert "change in training, so they are saved" in caplog.text


def test_a_pattern_that_matches_nothing_is_refused(runs):
    with pytest.raises(InputError, match=r"'hed\.weight' matches no parameter\. Did you mean 'head\.weight'"):
        runs.here({"cumulus": {"skip_parameters": ["hed.weight"]}})


def test_a_run_on_s3_resumes_on_another_machine(runs, bucket, tmp_path):
    config = {"workers": 1, "cumulus": {"checkpoint_dir": f"{bucket}/runs", "every_n_steps": 4}}
    expected = runs.uninterrupted(config)
    assert runs.here(config, stop_at="train 1 2") == 75
    assert runs.here(config, CUMULUS_HOME=tmp_path / "another machine") == 0
    assert runs.trace() == expected
    files = S3FileSystem().glob(f"{bucket}/runs/*/1/fit/*/checkpoint.ckpt")
    assert len(files) == 2
    assert same_weights(toy.Model.load_from_checkpoint(f"s3://{files[-1]}"), runs.trainer.lightning_module)
    with pytest.raises(InputError, match="cannot be written"):
        runs.here({"cumulus": {"checkpoint_dir": "s3://no-such-bucket/runs"}})


def test_shards_of_several_ranks_go_to_s3(runs, bucket, tmp_path):
    config = {"cumulus": {"checkpoint_dir": bucket}, "trainer": {"max_epochs": 1, "strategy": "cumulus_sharded"}}
    runs.ranks(2, config, stop_at="train 0 0", expect=75)
    runs.ranks(2, config)
    assert runs.batches() == [(0, 0), (0, 1), (0, 2)]
    (store,) = S3FileSystem().glob(f"{bucket}/*/1/fit")
    consolidate(f"s3://{store}", tmp_path / "whole.ckpt")
    weights = toy.Model.load_from_checkpoint(tmp_path / "whole.ckpt").state_dict()
    assert toy.checksum(weights.values()) == runs.trace()[-1][2]


@pytest.mark.parametrize("remote", [False, True])
def test_a_failed_save_through_the_plugin_leaves_the_old_file(request, tmp_path, remote):
    path, plugin = f"{request.getfixturevalue('bucket') if remote else tmp_path}/last.ckpt", CumulusCheckpointIO()
    plugin.save_checkpoint({"step": 1}, path)
    with pytest.raises(OSError, match="No space"):
        plugin.save_checkpoint({"step": 2, "rest": Unsavable()}, path)
    assert plugin.load_checkpoint(path) == {"step": 1}


def test_model_checkpoint_writes_in_the_background_through_the_plugin(runs, tmp_path):
    best = ModelCheckpoint(tmp_path / "best", monitor="val_loss", mode="max")
    config = {"worsens": 1, "trainer": {"enable_checkpointing": True, "plugins": CumulusCheckpointIO(background=True)}}
    trainers = []
    assert runs.execute(lambda: trainers.append(toy.fit(config, [best]))) == 0
    (file,) = (tmp_path / "best").iterdir()
    assert same_weights(toy.Model.load_from_checkpoint(file), trainers[0].lightning_module)
