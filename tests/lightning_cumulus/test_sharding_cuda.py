"""Lightning's own strategies that shard a model, on two GPUs."""

from pathlib import Path

import pytest
import torch
import toy

from lightning_cumulus import consolidate

pytestmark = [pytest.mark.cuda, pytest.mark.usefixtures("two_gpus")]

OPTIONS = {
    "script": Path(__file__).with_name("sharded_toy.py"),
    "CUBLAS_WORKSPACE_CONFIG": ":4096:8",
    "NCCL_SOCKET_IFNAME": "lo",
}
CASES = {
    "FSDP, full": ({"kind": "fsdp"}, {}),
    "FSDP, sharded": ({"kind": "fsdp", "state_dict_type": "sharded"}, {"precision": "bf16-mixed"}),
    "FSDP2": ({"kind": "mesh", "data_parallel_size": 2, "tensor_parallel_size": 1}, {}),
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
    if sharding["kind"] != "deepspeed":
        consolidate(runs.stores()[0].location.url, tmp_path / "whole.ckpt")
        assert toy.checksum(torch.load(tmp_path / "whole.ckpt")["state_dict"].values()) == runs.trace()[-1][2]
