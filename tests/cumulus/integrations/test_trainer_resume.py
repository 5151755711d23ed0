"""With the callback, a transformers Trainer that is stopped sees exactly what it sees undisturbed and without it."""

import signal

import fsspec
import pytest

BY_STEPS = {"eval_strategy": "steps", "eval_steps": 3}
BY_EPOCHS = {"eval_strategy": "epoch", "logging_strategy": "epoch"}
BEST = {**BY_EPOCHS, "save_strategy": "epoch", "save_total_limit": 1, "load_best_model_at_end": True}
WORKERS = {"dataloader_num_workers": 2}
PERSISTENT = {**WORKERS, "dataloader_persistent_workers": True}
CASES = {
    "plain": ({}, ["step 1", "step 5", "step 8", "epoch end 10", "step 15"]),
    "accumulation": ({"args": {"gradient_accumulation_steps": 2}}, ["step 1", "step 3", "step 5"]),
    "peft": ({"peft": True, "args": {"max_steps": 8}}, ["step 2", "step 7"]),
    "workers": ({"args": WORKERS}, ["step 2", "step 5", "step 7"]),
    "persistent workers": ({"args": PERSISTENT}, ["step 4", "step 5", "step 7"]),
    "evaluation by steps": ({"args": {**BY_STEPS, "eval_on_start": True}}, ["step 3", "evaluating 6", "evaluating 15"]),
    "the best epoch": ({"args": BEST}, ["evaluating 5", "step 7", "step 10"]),
    "early stopping": ({"patience": 2, "args": {**BEST, "num_train_epochs": 9}}, ["step 11", "evaluating 15"]),
    "a stream": ({"stream": True, "args": {"max_steps": 13}}, ["step 2", "step 5", "step 8"]),
    "two ranks": (
        {"ranks": 2, "rows": 20, "args": {**BY_STEPS, "gradient_accumulation_steps": 2}},
        ["step 1", "step 5"],
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_a_resume_is_exact(trainer, case):
    trainer.check_exact(*CASES[case])


def test_a_signal_to_one_rank_stops_both(trainer):
    trainer.check_exact({"ranks": 2, "rows": 20}, ["step 2"], STOPPED_RANK=1)


def test_a_kill_inside_a_save_leaves_the_one_before(trainer):
    config = {"cumulus": {"every_n_steps": 4}}
    (expected,) = trainer.stock(config)
    trainer.run(config, "killed", expect=-signal.SIGKILL, DIE_IN_SAVE=8)
    assert "Resuming at step 4" in trainer.run(config)
    assert trainer.trace() == [expected[trainer.places("stock").index("step 5") :]]


def test_the_persistent_workers_of_an_evaluation_are_named_and_leave_the_training_exact(trainer):
    config = {"args": {**PERSISTENT, **BY_STEPS, "max_steps": 7}}
    (expected,) = trainer.stock(config)
    trainer.run(config, expect=75, STOP_AT="step 4")
    assert "not exact: if the evaluation's persistent workers draw" in trainer.run(config)
    assert trainer.trace()[0][-1] == expected[-1]


def test_another_number_of_ranks_goes_on_and_says_that_it_is_not_exact(trainer):
    trainer.run({"ranks": 2, "args": {"max_steps": 6}}, expect=75, STOP_AT="step 2")
    assert "the ranks went from 2 to 1" in trainer.run({"args": {"max_steps": 6}})


def test_each_of_a_scripts_trainings_is_done_once(trainer):
    config = {"rates": [0.01, 0.02], "args": {"max_steps": 3}}
    (expected,) = trainer.stock(config)
    first = expected[: len(expected) // 2]
    trainer.run(config, expect=75, STOP_AT="step 3")
    trainer.run(config, expect=75, STOP_AT="step 1")
    trainer.run(config)
    # The first one's results are given again, and none of its steps.
    assert trainer.trace() == [[*first, expected[len(first)], *first[-2:], *expected[len(first) + 1 :]]]


def test_a_finished_command_trains_afresh(trainer):
    config = {"args": {"max_steps": 2}}
    trainer.run(config)
    assert "Resuming" not in trainer.run(config)
    assert trainer.places().count("step 1") == 2


def test_a_store_behind_a_url(trainer, bucket, home):
    trainer.check_exact({"cumulus": {"checkpoint_dir": bucket}}, ["step 2"])
    assert fsspec.filesystem("s3").glob(f"{bucket}/**/checkpoint-15/model.safetensors")
    assert not list(home.root.rglob("*.safetensors"))


def test_a_script_that_resumes_by_itself_goes_on_from_the_later_checkpoint(trainer):
    config = {"resumes": True, "args": {"save_strategy": "steps", "save_steps": 4}}
    trainer.run(config, expect=75, STOP_AT="step 5")
    trainer.run(config, expect=-signal.SIGKILL, STOP_AT="step 9", SIGNAL="SIGKILL")
    trainer.run(config, expect=75, STOP_AT="step 11")
    trainer.run(config)
    steps = [int(place.split()[1]) for place in trainer.places() if place.startswith("step")]
    assert steps == [*range(1, 10), *range(9, 16)]


def test_metrics_and_parameters_are_recorded_once(trainer):
    config = {"peft": True, "args": {**BY_STEPS, "max_steps": 6}}
    trainer.run(config, expect=75, STOP_AT="evaluating 3")
    trainer.run(config)
    points = [(name, event["step"]) for event in trainer.events("metrics") for name in event["values"]]
    assert [step for name, step in points if name == "loss"] == [2, 4, 6]
    assert [step for name, step in points if name == "eval_loss"] == [3, 6]
    assert {"learning_rate": "0.01", "peft/r": "2"}.items() <= {
        name: str(value) for event in trainer.events("params") for name, value in event["values"].items()
    }.items()


def test_trainings_with_equal_arguments_each_find_their_own_run(trainer):
    config = {"seeds": [1, 2, 3], "args": {"max_steps": 2}}
    trainer.run(config, expect=75, STOP_AT="step 1", STOP_IN_SEED=3)
    trainer.run(config)
    assert [place for place in trainer.places() if place.startswith("step")] == ["step 1", "step 2"] * 3
