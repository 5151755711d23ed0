"""A job that leaves as if preempted in every attempt."""

import pytest

from cumulus_scheduler.jobs import lifecycle
from cumulus_scheduler.jobs.attempts import SIGNALLED_FROM_OUTSIDE, Exit
from cumulus_scheduler.jobs.lifecycle import JobState
from cumulus_scheduler.jobs.stalls import count_stalls
from cumulus_scheduler.jobs.timeline import read_timeline

SIGNALS_ITSELF = """
    import os, signal, sys, time
    from cumulus import CumulusJob
    with CumulusJob() as job:
        if (attempt := int(os.environ["CUMULUS_ATTEMPT"])) < 5:
            job.state = {"step": attempt * int(sys.argv[1])}
            os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(60)
"""


@pytest.mark.parametrize(("stride", "pauses"), [(1, []), (0, [2, 4])], ids=["with progress", "without"])
def test_it_waits_longer_each_time_unless_it_gets_further(cluster, stride, pauses):
    moments = read_timeline(cluster.client.folder(cluster.run(SIGNALS_ITSELF, args=[stride])))

    told = [moment for moment in moments if "no progress" in moment.message]
    assert [int(moment.message.split()[-2]) for moment in told] == pauses
    for moment, pause in zip(told, pauses, strict=True):
        start = next(later for later in moments if later.status == "running" and later.time > moment.time)
        assert start.time >= moment.time + pause


def test_it_fails_in_the_end_but_not_for_the_schedulers_own_evictions(cluster):
    folder = cluster.client.folder(cluster.run(""))
    stall, eviction = Exit("preempted", SIGNALLED_FROM_OUTSIDE), Exit("preempted", "Evicted; it saved a checkpoint")
    long = Exit("preempted", SIGNALLED_FROM_OUTSIDE, seconds=3600)

    def after(exits):
        state = JobState(status="running", reason="", request=folder.job().request)
        return lifecycle.after_attempt(folder.job(), state, exits, 0, 1, count_stalls(folder, exits)).state

    assert {after(exits).status for exits in ([stall] * 7, [eviction] * 50, [long] * 50)} == {"pending"}
    assert after([stall] * 8).status == "failed"
    assert "8 times in a row without progress" in after([stall] * 8).reason
