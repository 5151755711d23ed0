"""Two ranks on two GPUs, over NCCL."""

import signal

import psutil
import pytest

from gpu import assert_only_measurements_are_history

pytestmark = [pytest.mark.cuda, pytest.mark.usefixtures("two_gpus")]

ENVIRONMENT = {"CUBLAS_WORKSPACE_CONFIG": ":4096:8", "NCCL_SOCKET_IFNAME": "lo"}


def on_two_gpus(strategy):
    trainer = {"accelerator": "cuda", "devices": 2, "max_epochs": 2, "strategy": strategy}
    return {"samples": 32, "cumulus": {"every_n_steps": 3}, "trainer": trainer}


@pytest.mark.parametrize("strategy", ["cumulus", "cumulus_sharded"])
def test_a_preempted_run_equals_an_uninterrupted_one(runs, tmp_path, strategy):
    config = on_two_gpus(strategy)
    if strategy == "cumulus":
        runs.ranks(2, on_two_gpus("ddp"), "whole", STOCK=1, **ENVIRONMENT)
    else:
        runs.ranks(2, config, "whole", CUMULUS_HOME=tmp_path / "other home", **ENVIRONMENT)
    runs.ranks(2, config, stop_at="train 0 1", STOP_RANKS="1", expect=75, **ENVIRONMENT)
    assert runs.batches(rank=0) == runs.batches(rank=1) == [(0, 0), (0, 1)]
    output = runs.ranks(2, config, **ENVIRONMENT).output

    assert "Resuming at epoch 0, batch 2" in output
    assert "not exact" not in output
    assert [runs.trace(rank=rank) for rank in (0, 1)] == [runs.trace("whole", rank) for rank in (0, 1)]
    assert {(item.attempt, item.rank, item.complete) for item in runs.profiles()} == {
        (attempt, rank, attempt == 2) for attempt in (1, 2) for rank in (0, 1)
    }
    assert_only_measurements_are_history(runs.profiles())


def test_the_rank_that_started_the_other_does_not_keep_it_from_exiting(runs, tmp_path):
    (script := tmp_path / "patient.py").write_text(
        """if True:
        import json, sys, toy
        from lightning_cumulus import launch

        launch._SECONDS_FOR_RANKS_TO_EXIT = 3600  # So that waiting in vain is a hang.
        toy.fit(json.loads(sys.argv[1]))
        """
    )
    environment = {"STOP_RANKS": "1", "SIGNAL": "wait", "GLOO_SOCKET_IFNAME": "lo", **ENVIRONMENT}
    process = runs.start(on_two_gpus("ddp"), script=script, stop_at="train 0 1", **environment)
    process.wait_for_output("waiting")
    others = psutil.Process(process.pid).children()
    process.send_signal(signal.SIGTERM)
    (runs.folder / "run.go").touch()

    assert process.wait() == 75, process.output
    assert "Preempted. Saved step" in process.output
    assert [other.is_running() for other in others] == [False]
