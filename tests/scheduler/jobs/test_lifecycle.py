import random

from cumulus.units import GIB
from cumulus_scheduler.jobs import lifecycle
from cumulus_scheduler.jobs.attempts import Exit
from cumulus_scheduler.jobs.job import Job
from cumulus_scheduler.jobs.lifecycle import HELD_REASON, JobState
from cumulus_scheduler.jobs.spec import JobSpec
from cumulus_scheduler.placement import Request

REQUEST = Request(vram_bytes=4 * GIB)
FACTS = {"job_id": "0" * 8, "name": "a", "python": "", "fingerprint": "", "sizing": "", "submitted_at": 0}
JOB = Job(spec=JobSpec("a.py", retries=2), request=REQUEST, grace_seconds=1, **FACTS)
KINDS = ("succeeded", "failed", "preempted", "preempted", "lost", "lost", "oom", "over_limit")


def test_any_sequence_of_events_keeps_the_rules():
    endings = set()
    for seed in range(500):
        choose, state, exits = random.Random(seed).choice, JobState(reason="", request=REQUEST), []
        while not state.ended_at:
            before, event = state, choose(["step"] * 12 + ["hold", "release", "release", "evict", "cancel"])
            if event in ("hold", "release"):
                state = lifecycle.on_hold(state, event == "hold", preemptible=True)
            elif event == "evict":
                state = lifecycle.stopping(state, "preempted")
            elif event == "cancel":
                state = lifecycle.cancelled(state, 1).state
            elif state.status == "running":
                exits.append(Exit(choose(KINDS), "why", share_bytes=state.request.vram_bytes))
                state = lifecycle.after_attempt(JOB, state, exits, 24 * GIB, 1).state
                assert (state.status == "succeeded") == (exits[-1].kind == "succeeded")
                assert before.stop != "cancelled" or state.status in ("cancelled", "succeeded")
                assert state.evictions - before.evictions == (
                    state.status == "pending" and exits[-1].kind == "preempted"
                )
            elif not state.held:
                state = lifecycle.started(state, "placed", 1)

            assert (state.reason == HELD_REASON) == (state.held and state.status == "pending")
            assert state.stop is None or state.status == "running"
            assert before.stop != "cancelled" or state.stop == "cancelled" or state.ended_at
            assert before.request.vram_bytes <= state.request.vram_bytes <= 24 * GIB
        assert (state.attempt, state.held) == (len(exits), False)
        assert sum(exit.kind == "failed" for exit in exits) <= 3
        assert lifecycle.cancelled(state, 2).state == lifecycle.on_hold(state, True, preemptible=True) == state
        endings.add(state.status)
    assert endings == {"succeeded", "failed", "cancelled"}
