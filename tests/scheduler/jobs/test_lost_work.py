"""What `status` says of a job that restarted with nothing to resume from."""

from dataclasses import asdict

import pytest

from cumulus_scheduler.jobs.lost_work import read_lost_work
from cumulus_scheduler.jobs.timeline import read_timeline

RESTARTING = """
    import os, signal
    from cumulus.training import attachment

    attempt = int(os.environ["CUMULUS_ATTEMPT"])
    {}
    if attempt < 3:
        os.kill(os.getpid(), signal.SIGKILL)
"""
SAVES_FROM = """
    from cumulus import CumulusJob
    with CumulusJob() as job:
        if attempt >= {}:
            job.state = dict(epoch=attempt)
"""
WAYS_TO_KEEP_IT = ("CumulusCallback", "CumulusTrainerCallback", "CumulusJob().epochs")


def lost_by(cluster, lines="", **options):
    return cluster.client.get_job(cluster.run(RESTARTING.format(lines), **options)).lost_work


def test_an_evicted_script_is_told_how_long_it_ran_for_nothing_and_what_would_have_kept_that(cluster):
    victim = cluster.occupy(priority=2)
    urgent = cluster.occupy(priority=8)
    assert cluster.client.get_job(victim).lost_work is None
    cluster.dismiss(urgent, victim)

    lost = cluster.client.get_job(victim).lost_work
    _, started, evicted, *_ = [moment for moment in read_timeline(cluster.client.folder(victim)) if moment.status]
    assert (lost.attempts, lost.seconds) == ([1], evicted.time - started.time)
    assert "restarted once" in lost.summary
    assert "unless the script resumed from files of its own" in lost.summary
    assert all(way in lost.remedy for way in WAYS_TO_KEEP_IT)
    assert f"lost work  {lost.summary}\n           {lost.remedy}\n" in cluster.command("status", victim).stdout
    assert cluster.json("status", victim)["lost_work"] == asdict(lost)
    assert [job["lost_work"] for job in cluster.json("jobs")] == [asdict(lost), None]
    assert "lost work" not in cluster.command("status", urgent).stdout


def test_the_time_is_that_of_the_attempts_without_the_waits_between_them(cluster, monkeypatch):
    folder = cluster.client.folder(cluster.run("pass"))
    for log in folder.events.iterdir():
        log.unlink()
    story = [(1, "running", 0), (1, "preempted", 3000), (1, "pending", 3001), (2, "running", 9000)]
    for attempt, status, now in [*story, (2, "pending", 10_500), (3, "running", 20_000), (3, "failed", 30_000)]:
        with monkeypatch.context() as clock:
            clock.setattr("time.time", lambda now=now: now)
            folder.event_log(attempt).status(status, "")

    lost = read_lost_work(folder)

    assert (lost.attempts, lost.seconds) == ([1, 2], 4500)
    assert "restarted 2 times" in lost.summary
    assert "up to 1h 15m of work" in lost.summary


def test_only_the_attempts_before_the_first_checkpoint_count(cluster):
    assert lost_by(cluster, SAVES_FROM.format(1)) is None

    lost = lost_by(cluster, SAVES_FROM.format(2))
    assert lost.attempts == [1]
    assert "attempt 1 ended before the first checkpoint" in lost.remedy


@pytest.mark.parametrize(
    ("lines", "options", "words"),
    [
        ("", {"attach": False}, "attaching was turned off (--no-attach)"),
        ("", {"preemptible": False}, "the job is not preemptible"),
        ("attachment.announce('a Trainer')", {}, "attempt 2 ended before the first checkpoint"),
        (
            "attachment.decline('a Trainer', 'too old: 1.0.')",
            {},
            "Cumulus could not attach to a Trainer, whose callback would have kept it: too old: 1.0.",
        ),
    ],
)
def test_it_says_why_no_callback_kept_the_work(cluster, lines, options, words):
    lost = lost_by(cluster, lines, **options)

    assert lost.attempts == [1, 2]
    assert words in lost.remedy


def test_a_checkpoint_that_could_not_be_restored_has_kept_nothing(cluster):
    lines = """
    from cumulus.runs.attempt import Attempt
    if attempt == 1:
        Attempt.from_environment().events.saved("step 1")
    elif attempt == 2:
        attachment.detach_for_good(KeyError("weight"))
    try:
        attachment.check_not_detached()
    except Exception as error:
        attachment.decline("a Trainer", str(error))
    """
    lost = lost_by(cluster, lines)

    assert lost.attempts == [1, 2]
    assert "KeyError: 'weight'" in lost.remedy


def test_a_script_that_was_seen_to_resume_by_itself_has_lost_nothing(cluster):
    lines = """
    from cumulus.runs.attempt import Attempt
    if attempt > 1:
        Attempt.from_environment().events.note("the script resumed by itself at step 4")
    """
    assert lost_by(cluster, lines) is None


def test_a_service_has_no_work_to_lose(cluster):
    assert lost_by(cluster, service_port=0) is None


def test_an_array_points_to_the_tasks_that_lost_work(cluster):
    job_id = cluster.run(RESTARTING.format("attempt += 2 * (os.environ['CUMULUS_TASK_INDEX'] == '0')"), array=2)

    said = cluster.command("status", job_id).stdout
    assert f"1 of 2 tasks restarted with no checkpoint. `cumulus status {job_id}_1`" in said
    assert [bool(task["lost_work"]) for task in cluster.json("status", job_id)["tasks"]] == [False, True]
