"""A run with one fit is one MLflow run, and with several it has a child for each."""

import pytest

from cumulus.tracking.destination import Destination
from cumulus.tracking.events import EventLog
from cumulus.tracking.fits import TrackedFit
from cumulus.tracking.shipper import ship
from mlflow_runs import artifact_text, curve, family, runs


def train(log, number, steps):
    fit = log.of_fit(f"fit-{number}", "Net")
    fit.params({"rate": number})
    for step in steps:
        fit.metrics({"loss": number + step / 10}, step)
    return fit


def points(number, count):
    return [(step, number + step / 10) for step in range(count)]


@pytest.mark.parametrize("shipping", ["at the end", "as it goes", "forgetting its progress"])
def test_each_of_several_fits_is_a_child_with_its_own_curve(home, folder, shipping):
    def pause():
        if shipping != "at the end":
            ship(home, folder)
        if shipping == "forgetting its progress":
            folder.shipped.unlink()

    log = EventLog(folder, attempt=1)
    log.params({"job.priority": 3})
    log.tags({"mlflow.source.git.commit": "abc"})
    log.status("running", "started")
    train(log, 1, range(4)).ended("succeeded")
    pause()
    train(log, 2, range(3))
    pause()
    log = EventLog(folder, attempt=2)
    train(log, 1, []).ended("succeeded")
    train(log, 2, range(1, 5)).ended("succeeded")
    train(log, 3, range(2))
    folder.logs.mkdir()
    (folder.logs / "rank-0.log").write_text("oops")
    log.status("failed", "crashed")
    ship(home, folder)

    client, parent, children = family(home)
    assert [curve(client, child, "loss") for child in children] == [points(1, 4), points(2, 5), points(3, 2)]
    assert [(child.info.run_name, child.info.status) for child in children] == [
        ("Net abc123.1", "FINISHED"),
        ("Net abc123.2", "FINISHED"),
        ("Net abc123.3", "FAILED"),
    ]
    assert [child.data.params for child in children] == [{"job.priority": "3", "rate": rate} for rate in "123"]
    assert {run.data.tags["mlflow.source.git.commit"] for run in (parent, *children)} == {"abc"}
    assert (parent.info.run_name, parent.info.status) == ("digits", "FAILED")
    assert (parent.data.metrics, parent.data.params) == ({}, {"job.priority": "3"})
    assert parent.data.tags["mlflow.note.content"].count("started") == 1
    assert artifact_text(parent, "logs/rank-0.log") == "oops"


def test_a_child_that_the_user_deleted_does_not_hold_up_the_others(home, folder):
    log = EventLog(folder)
    fits = [train(log, number, [0]) for number in (1, 2)]
    ship(home, folder)
    client, _, children = family(home)
    client.delete_run(children[0].info.run_id)

    for fit in fits:
        fit.metrics({"accuracy": 1}, 1)
    log.status("succeeded", "finished")
    ship(home, folder)

    _, parent, (child,) = family(home)
    assert (parent.info.status, child.data.metrics["accuracy"]) == ("FINISHED", 1)


def test_a_given_run_stays_the_parent(home, folder):
    client, _ = runs(home)
    given = client.create_run("0").info.run_id
    folder.destination.unlink()
    Destination(name="digits", run_id=given).save_once(folder)
    for number in (1, 2):
        train(EventLog(folder), number, range(2))
        ship(home, folder)

    _, parent, children = family(home)
    assert parent.info.run_id == given
    assert [curve(client, child, "loss") for child in children] == [points(1, 2), points(2, 2)]


def test_a_fit_that_was_killed_after_its_first_step_has_that_step_once(home, folder):
    EventLog(folder, attempt=1).of_fit("fit-1", "Net").metrics({"loss": 1.05}, 0)
    train(EventLog(folder, attempt=2), 1, range(3))
    ship(home, folder)

    client, (run,) = runs(home)
    assert [step for step, _ in curve(client, run, "loss")] == [0, 1, 2]


def test_what_a_callback_and_the_script_both_log_arrives_once(home, folder):
    script = EventLog(folder).of_script(TrackedFit("fit-1", "Net", ""))
    script.params({"rate": "1.0"})
    for step in range(3):
        script.metrics({"loss": 1 + step / 10}, step)
    train(EventLog(folder), 1, range(5))
    script.metrics({"loss": 1.3}, 3)
    ship(home, folder)

    client, (run,) = runs(home)
    assert curve(client, run, "loss") == points(1, 5)
    assert "changed.rate" not in run.data.tags
