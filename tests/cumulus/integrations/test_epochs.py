"""With `CumulusJob.epochs`, a loop that is stopped sees exactly what it sees undisturbed and without it."""

import re
import signal

import pytest
import torch

import mlflow_runs
from cumulus import CumulusJob, InputError

EVERYWHERE = ["batch 0 0", "batch 0 4", "batch 1 2", "epoch 1", "batch 2 3"]
TWICE = ["batch 0 1", "batch 1 4"]
CASES = {
    "bare": ({}, [*EVERYWHERE, "epoch 2"]),
    "accumulation": ({"accumulation": 2}, ["batch 0 0", "batch 1 2", "batch 1 4"]),
    "workers": ({"workers": 2}, TWICE),
    "persistent workers": ({"workers": 2, "persistent": True}, ["batch 1 1", "epoch 1"]),
    "two ranks": ({"ranks": 2}, TWICE),
    "FSDP2": ({"ranks": 2, "sharded": True}, TWICE),
    "Accelerate": ({"kind": "accelerated"}, EVERYWHERE),
    "Accelerate, accumulation and workers": ({"kind": "accelerated", "accumulation": 2, "workers": 1}, TWICE),
    "Accelerate, two ranks": ({"kind": "accelerated", "ranks": 2, "accumulation": 2}, TWICE),
    "Fabric": ({"kind": "fabric"}, TWICE),
    "Fabric, two ranks": ({"kind": "fabric", "ranks": 2}, TWICE),
}


@pytest.mark.parametrize("case", CASES)
def test_a_resume_is_exact(loop, case):
    loop.check_exact(*CASES[case])


def test_a_signal_to_one_rank_stops_both(loop):
    loop.check_exact({"ranks": 2}, ["batch 0 1"], STOPPED_RANK=1)


def test_a_kill_loses_only_the_steps_since_the_last_save(loop):
    config = {"cumulus": {"every_n_steps": 2}}
    (expected,) = loop.stock(config)
    loop.run(config, "killed", expect=-signal.SIGKILL, STOP_AT="batch 2 0", SIGNAL="SIGKILL")
    assert "Resuming at epoch 1" in loop.run(config)
    (seen,) = loop.trace()
    assert seen == expected[-len(seen) :]


def test_each_of_a_scripts_loops_is_done_once(loop):
    config = {"seeds": [1, 2]}
    (expected,) = loop.stock(config)
    loop.run(config, expect=75, STOP_AT="epoch 2")
    loop.run(config, expect=75, STOP_AT="batch 0 0")
    loop.run(config)
    half = len(expected) // 2
    assert loop.trace() == [[*expected[: half + 1], expected[half - 1], *expected[half + 1 :]]]


def test_a_finished_command_trains_afresh(loop):
    loop.run({})
    assert "Resuming" not in loop.run({})
    assert loop.places().count("batch 0 0") == 2


@pytest.mark.parametrize("place", ["batch 0 0", "batch 1 2"])
def test_a_count_that_starts_again_is_named(loop, place):
    loop.run({"from 0": True}, expect=75, STOP_AT=place)
    assert re.findall(r"`(\w+)` counts from the resumed batch", loop.run({"from 0": True})) == ["index"]


def test_a_scheduler_that_was_not_passed_is_named_from_the_start(loop):
    assert "would not be exact: `scheduler` was not" in loop.run({"forgets": True}, expect=75, STOP_AT="batch 0 1")
    assert "is not exact: `scheduler` was not" in loop.run({"forgets": True})


def test_another_number_of_ranks_repeats_the_epoch_and_says_so(loop):
    loop.run({"ranks": 2, "rows": 20}, expect=75, STOP_AT="batch 1 1")
    output = loop.run({"rows": 20})
    assert "Resuming at epoch 1, batch 0" in output
    assert "the ranks went from 2 to 1" in output


def test_what_cannot_be_saved_is_refused_before_training():
    model, loader = torch.nn.Linear(1, 1), [torch.ones(1)]
    optimizer = torch.optim.SGD(model.parameters())
    for arguments, problem in [
        ((-1, loader, model), "is not a whole number"),
        ((1, model, optimizer), "cannot be iterated"),
        ((1, loader, optimizer), "would not be saved"),
        ((1, loader, model, {"step": 1}), "has no state_dict"),
    ]:
        with pytest.raises(InputError, match=problem):
            CumulusJob().epochs(*arguments)


def test_each_loop_of_a_job_is_a_run_with_its_own_curve(cluster, home):
    mlflow_runs.prepare_database(home)
    cluster.run("""
        import torch
        from cumulus import CumulusJob
        for seed in (1, 2):
            torch.manual_seed(seed)
            job, model = CumulusJob(), torch.nn.Linear(1, 1)
            for epoch, _ in job.epochs(2, [], model, torch.optim.SGD(model.parameters(), seed / 10)):
                job.artifacts.upload_metrics({"epoch": epoch, "score": seed})
    """)
    cluster.command("sync")
    client, _, children = mlflow_runs.family(home)
    assert [(run.data.params["seed"], run.data.params["optimizer/lr"]) for run in children] == [
        ("1", "0.1"),
        ("2", "0.2"),
    ]
    assert [mlflow_runs.curve(client, run, "score") for run in children] == [[(0, 1), (1, 1)], [(0, 2), (1, 2)]]


def test_state_in_layers_objects_and_large_copies_comes_back_and_a_loop_may_end_by_break(habits):
    (expected,) = habits.stock({})
    outputs = [habits.run({}, expect=75, STOP_AT=place) for place in ("first 3", "second 5")] + [habits.run({})]
    assert habits.trace() == [[*expected[:12], expected[6], *expected[12:]]]
    assert "not exact" not in "".join(outputs)


def test_a_loop_that_an_error_ended_has_not_finished(habits):
    habits.run({"fails at": 3}, expect=1, STOP_AT="nowhere")
    assert "the end of this loop" not in habits.run({"fails at": 3})
    assert habits.places().count("first 6") == 1


def test_models_that_changed_and_were_not_passed_are_named(habits):
    habits.run({"copies": True}, expect=75, STOP_AT="first 3")
    assert re.findall(r"`(\w+)` had changed", habits.run({"copies": True})) == ["average", "best_model"]
