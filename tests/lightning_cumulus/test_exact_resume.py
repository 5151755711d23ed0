"""A preempted run sees what the same run sees without Cumulus: each batch once, and the same weights at the end."""

import gc
import os
import random
import signal
from multiprocessing import active_children

import pytest
import toy
from cases import CASES, PLACES


@pytest.mark.parametrize("config", CASES.values(), ids=CASES)
def test_a_run_preempted_many_times_equals_one_without_the_callback(runs, config, caplog):
    expected = runs.uninterrupted(config)
    for place in PLACES:
        assert runs.here(config, stop_at=place) == 75, place
    assert runs.here(config) == 0
    assert runs.trace() == expected  # The attempts append to one trace, so a restart from scratch would show.
    assert caplog.text.count("Resuming at") == len(PLACES)
    assert "not exact" not in caplog.text


def draw_config(generator):
    trainers = [
        *({"accumulate_grad_batches": 2}, {"accumulate_grad_batches": 4}, {"val_check_interval": 2}),
        *({"check_val_every_n_epoch": 2}, {"limit_train_batches": 5}, {"limit_val_batches": 2}, {"max_steps": 7}),
        *({"reload_dataloaders_every_n_epochs": 1}, {"num_sanity_val_steps": 0}, {"gradient_clip_val": 0.1}),
        *({"enable_progress_bar": True}, {"precision": "bf16-true"}, {"enable_model_summary": True}),
    ]
    kinds = ["shuffled", "generator", "in_place", "lazy", "own_generator", "min_size", "max_size_cycle", "stream"]
    workers = generator.choice([0, 0, 1, 2])
    return {
        "data": generator.choice(kinds),
        "workers": workers,
        "persistent": bool(workers) and generator.random() < 0.5,
        "batch_norm": generator.random() < 0.5,
        "callbacks": generator.sample(["averaging", "by_steps"], generator.randrange(3)),
        "cumulus": generator.choice([{}, {"every_n_steps": 1}, {"every_n_steps": 3, "keep_epochs": [0, 1]}]),
        "trainer": {name: value for part in generator.sample(trainers, 3) for name, value in part.items()},
    }


@pytest.mark.parametrize("seed", range(int(os.environ.get("RANDOM_CASES", "8"))))
def test_any_mix_of_settings_resumes_exactly_from_any_place(runs, seed):
    generator = random.Random(seed)
    config = draw_config(generator)
    expected = runs.uninterrupted(config)
    places = [f"train {line[1]} {line[2]}" for line in expected if line[0] == "train"]
    places += [f"validation {line[1]} 0" for line in expected if line[0] == "validation"]
    places += [f"epoch_end {line[1]}" for line in expected if line[0] == "epoch_end"]
    statuses = []
    while 0 not in statuses:
        statuses.append(runs.here(config, stop_at=generator.choice(places) if len(statuses) < 4 else None))
    assert set(statuses[:-1]) == {75}
    assert runs.trace() == expected, config


@pytest.mark.parametrize(
    ("place", "batches_seen"),
    [("setup", 0), ("sanity", 0), ("validation 0 0", 6), ("epoch_end 0", 6), ("train 2 5", 18), ("epoch_end 2", 18)],
)
def test_a_signal_outside_a_training_step_stops_before_the_next_one(runs, place, batches_seen):
    expected = runs.uninterrupted({})
    assert runs.here({}, stop_at=place, SIGNAL="SIGUSR1") == 75
    assert len(runs.batches()) == batches_seen
    assert runs.here({}) == 0
    assert runs.trace() == expected


def test_a_long_validation_is_left_and_run_again_with_the_weights_from_before_it(runs):
    config = {"callbacks": ["averaging"]}
    expected = runs.uninterrupted(config)
    assert runs.here(config, stop_at="validation 0 1") == 75
    assert [line[0] for line in runs.trace()] == ["train"] * 6
    assert runs.here(config) == 0
    assert runs.trace() == expected


def test_double_precision_keeps_its_last_bits(runs):
    config = {"trainer": {"precision": "64-true", "max_epochs": 1}}
    assert [runs.here(config, stop_at="train 0 2"), runs.here(config)] == [75, 0]
    assert runs.trace() == runs.uninterrupted(config)


def test_a_signal_during_accumulation_waits_for_the_optimizer_step(runs):
    assert runs.here({"trainer": {"accumulate_grad_batches": 3}}, stop_at="train 0 0") == 75
    assert runs.batches() == [(0, 0), (0, 1), (0, 2)]


@pytest.mark.parametrize("workers", [0, 2])
def test_skipped_samples_are_not_loaded(runs, tmp_path, workers):
    config = {"workers": workers, "scheduler": "one_cycle", "trainer": {"max_epochs": 1}}
    assert runs.here(config, stop_at="train 0 2") == 75
    assert runs.here(config, LOADS=tmp_path / "loads") == 0
    remaining = [index for line in runs.trace()[3:6] for index in line[5][0]]
    assert sorted(map(int, (tmp_path / "loads").read_text().split())) == sorted(remaining)


def test_the_persistent_workers_of_a_replaced_loader_end_with_it(runs, monkeypatch):
    counts = []
    monkeypatch.setattr(toy.Model, "on_train_epoch_end", lambda _: counts.append(len(active_children())))
    gc.disable()
    try:
        assert runs.here({"workers": 1, "persistent": True, "trainer": {"reload_dataloaders_every_n_epochs": 1}}) == 0
    finally:
        gc.enable()
    assert counts[2] <= counts[0]


def test_replaying_a_stream_shows_progress(runs, capsys):
    assert runs.here({"data": "stream"}, stop_at="train 0 2") == 75
    assert runs.here({"data": "stream"}) == 0
    assert "Replaying batches" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("config", "change", "difference"),
    [({"workers": 2}, {"WORKERS": 0}, "from 2 to 0 workers"), ({"data": "late_generator"}, {}, "own random generator")],
)
def test_what_cannot_be_exact_still_sees_each_sample_once_and_says_so_once(runs, caplog, config, change, difference):
    assert runs.here(config, stop_at="train 1 2") == 75
    assert runs.here(config, **change) == 0
    second_epoch = [index for line in runs.trace() if line[:2] == ["train", 1] for index in line[5][0]]
    assert sorted(second_epoch) == list(range(24))
    assert caplog.text.count(difference) == 1


@pytest.mark.parametrize("place", ["sanity", "train 1 2", "validation 1 1"])
def test_a_signal_to_the_whole_group_spares_the_loader_workers(runs, place):
    config = {"workers": 2}
    runs.process(config, stop_at=place, WHOLE_GROUP=1, expect=75)
    assert "Resuming at" in runs.process(config).output
    assert runs.trace() == runs.uninterrupted(config)


@pytest.mark.parametrize(("every", "redone"), [(4, 3), (6, 5)])
def test_after_sigkill_a_run_continues_from_its_last_periodic_checkpoint(runs, every, redone):
    config = {"workers": 2, "persistent": True, "cumulus": {"every_n_steps": every}}
    expected = runs.uninterrupted(config)
    runs.process(config, "killed", stop_at="train 1 5", SIGNAL="SIGKILL", expect=-signal.SIGKILL)
    runs.process(config)
    assert runs.batches() == runs.batches("stock")[11 - redone :]
    assert runs.trace() == expected[-len(runs.trace()) :]
