"""`ModelParallelStrategy`, on gloo."""

import json
from pathlib import Path

import pytest
import torch
import toy

from lightning_cumulus import consolidate

SCRIPT = Path(__file__).with_name("sharded_toy.py")


def mesh(data, tensor, **settings):
    sharding = {"kind": "mesh", "data_parallel_size": data, "tensor_parallel_size": tensor}
    return {"sharding": sharding, "trainer": {"max_epochs": 2, "devices": data * tensor}, **settings}


@pytest.mark.parametrize(
    ("data", "tensor", "settings"), [(2, 1, {"manual": True, "samples": 40}), (2, 2, {"samples": 32})], ids=str
)
def test_a_preempted_run_equals_one_without_the_callback(runs, data, tensor, settings):
    config, count = mesh(data, tensor, cumulus={"every_n_steps": 3}, **settings), data * tensor
    runs.ranks(count, config, "stock", script=SCRIPT, STOCK=1)
    runs.ranks(count, config, script=SCRIPT, stop_at="train 1 1", STOP_RANKS="1", expect=75)
    output = runs.ranks(count, config, script=SCRIPT).output

    assert "Resuming at epoch 1, batch 2" in output
    assert "not exact" not in output
    assert [runs.trace(rank=rank) for rank in range(count)] == [runs.trace("stock", rank) for rank in range(count)]


def test_a_killed_run_goes_on_from_a_periodic_checkpoint_on_another_mesh(runs, tmp_path):
    config = mesh(1, 2, samples=32, cumulus={"every_n_steps": 4})
    runs.ranks(2, config, "killed", script=SCRIPT, stop_at="train 0 5", SIGNAL="SIGKILL", expect=-9)
    (store,) = runs.stores()
    consolidate(store.location.url, tmp_path / "before.ckpt")
    changes = json.dumps({"sharding": mesh(2, 1)["sharding"]})
    output = runs.ranks(2, config, script=SCRIPT, stop_at="train 0 2", CHANGES=changes, expect=75).output
    consolidate(store.location.url, tmp_path / "after.ckpt")

    assert "the ranks are on another mesh" in output
    assert runs.batches() == [(0, 2)]
    before, after = (torch.load(tmp_path / f"{name}.ckpt") for name in ("before", "after"))
    assert [int(state["optimizer_states"][0]["state"][2]["step"]) for state in (before, after)] == [4, 5]
    blocks = toy.Model.load_from_checkpoint(tmp_path / "after.ckpt").blocks
    for index, block in enumerate(blocks):
        moved = (block.weight - before["state_dict"][f"blocks.{index}.weight"]).abs().max()
        assert 0 < moved < 0.02  # One step of Adam.
