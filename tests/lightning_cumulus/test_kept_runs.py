"""What standalone runs leave in the home, and what may be deleted of it."""

import time

import toy

from cumulus.runs.standalone.kept import delete_spent, kept_runs

SHORT = {"trainer": {"max_epochs": 1}}


def states(home):
    return [run.state for run in kept_runs(home)]


def test_only_checkpoints_that_nobody_can_still_want_are_deleted(runs, home):
    assert kept_runs(home) == delete_spent(home, saved_before=time.time()) == []
    assert runs.here(SHORT, "given up", stop_at="train 0 2") == 75
    assert runs.here({**SHORT, "cumulus": {"keep_epochs": [0]}}, "pinned", CUMULUS_RESUME=0) == 0
    assert runs.here({**SHORT, "seed": 1}, stop_at="train 0 2") == 75
    before = kept_runs(home)
    assert [(run.script, run.state) for run in before] == [
        ("toy", "replaced"),
        ("toy", "finished"),
        ("toy", "resumable"),
    ]

    assert delete_spent(home, saved_before=before[0].saved_at - 1) == []
    assert delete_spent(home, saved_before=time.time(), dry_run=True) == before[:2]
    assert kept_runs(home) == before
    assert delete_spent(home, saved_before=time.time()) == before[:2]

    pinned, resumable = kept_runs(home)
    assert 0 < pinned.size_bytes == before[1].size_bytes - before[1].spent_bytes
    assert (pinned.spent_bytes, resumable) == (0, before[2])
    assert runs.here({**SHORT, "seed": 1}) == 0
    assert runs.batches() == [(0, batch) for batch in range(6)]


def test_a_finished_fit_is_needed_until_its_script_has_ended(runs, home, monkeypatch):
    seen = []
    monkeypatch.setattr(toy.Model, "on_train_end", lambda _: seen.append(states(home)))

    def script():
        toy.pl.seed_everything(1)  # It has no file of its own, so its place cannot show which fit is which.
        toy.make_trainer(SHORT).fit(toy.Model(), toy.Data({}))
        toy.make_trainer({"trainer": {"max_epochs": 2}}).fit(toy.Model(), toy.Data({}))

    assert runs.execute(script, stop_at="train 1 1") == 75
    assert states(home) == ["resumable", "resumable"]
    assert runs.execute(script) == 0
    assert (seen[-1], states(home)) == (["resumable", "running"], ["finished", "finished"])


def test_a_run_that_a_later_release_wrote_is_left_alone(runs, home, caplog):
    assert runs.here(SHORT) == 0
    (record,) = home.checkpoints.glob("*/1/run.json")
    record.write_text('{"format_version": 2}')
    assert delete_spent(home, saved_before=time.time()) == []
    assert "has format version 2" in caplog.text
    assert runs.stores()[0].latest()
