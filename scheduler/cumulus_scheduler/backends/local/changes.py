"""Changes to the jobs in a queue, which one machine and a pool's head make alike."""

import sqlite3
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

from cumulus_scheduler.backends.local.queue import Queue, state_of
from cumulus_scheduler.jobs import lifecycle
from cumulus_scheduler.jobs.lifecycle import JobState, Transition
from cumulus_scheduler.placement.records import Share

ARRAY_IS_FULL = "Its array has max_concurrent tasks under way."

RecordEnding = Callable[[str, Transition[JobState]], object]
"""Told of each job that ends while it waits."""


def cancel(queue: Queue, job_ids: Sequence[str], record: RecordEnding) -> None:
    with queue.transaction():
        for row in _unfinished(queue, job_ids):
            transition = lifecycle.cancelled(state_of(row), time.time())
            if transition.state.ended_at:
                record(row["job_id"], transition)
            queue.store(row["job_id"], transition.state)


def hold(queue: Queue, job_ids: Sequence[str], held: bool) -> None:
    with queue.transaction():
        for row in _unfinished(queue, job_ids):
            queue.store(row["job_id"], lifecycle.on_hold(state_of(row), held, preemptible=row["preemptible"]))


def set_priority(queue: Queue, job_ids: Sequence[str], priority: int) -> None:
    with queue.transaction():
        for row in _unfinished(queue, job_ids):
            queue.update(row["job_id"], priority=priority)


def start(queue: Queue, job_id: str, share: Share, reason: str, protection_seconds: float) -> JobState | None:
    """None if it has been held or cancelled since it was placed."""
    with queue.transaction():
        row = queue.row(job_id)
        if row is None or row["status"] != "pending" or row["held"]:
            return None
        now = time.time()
        state = lifecycle.started(state_of(row), reason, now)
        queue.store(job_id, state, share=share, protected_until=now + protection_seconds if state.evictions else 0)
    return state


def evict(queue: Queue, job_id: str, reason: str) -> None:
    with queue.transaction():
        if (row := queue.row(job_id)) is not None:
            queue.store(job_id, lifecycle.stopping(state_of(row), "preempted", reason.rstrip(".")))


def end_attempt(queue: Queue, job_id: str, transition: Transition[JobState], exit_code: int | None) -> None:
    """Call it in the transaction that read the state."""
    if transition.state.ended_at:
        queue.store(job_id, transition.state, exit_code=exit_code)
    else:
        not_before = transition.pause_seconds and time.time() + transition.pause_seconds
        queue.store(job_id, transition.state, share=None, protected_until=not_before)


def explain(queue: Queue, reasons: dict[str, str], earlier: dict[str, str]) -> dict[str, str]:
    """Store why each job waits, where that differs from what the last call returned."""
    changed = defaultdict(list)
    for job_id, reason in reasons.items():
        if reason != earlier.get(job_id):
            changed[reason].append(job_id)
    if changed:
        with queue.transaction():
            for reason, job_ids in changed.items():
                queue.explain(reason, job_ids)
    return reasons


def follow_up(queue: Queue, record: RecordEnding) -> None:
    """Let those go whose predecessors have succeeded, and cancel those of which one has not."""
    if not queue.awaited():
        return
    with queue.transaction():
        before, still = queue.awaited(), {}
        for follower, job_ids in before.items():
            statuses = {job_id: found["status"] if (found := queue.row(job_id)) else None for job_id in job_ids}
            for row in queue.pending_rows(follower):
                if (transition := lifecycle.after_others(state_of(row), statuses, time.time())) is None:
                    break
                if transition.state != state_of(row):
                    queue.store(row["job_id"], transition.state)
                if transition.state.ended_at:
                    record(row["job_id"], transition)
                else:
                    still[follower] = [job_id for job_id in job_ids if statuses[job_id] != "succeeded"]
        if still != before:
            queue.set_awaited(still)


def _unfinished(queue: Queue, job_ids: Sequence[str]) -> Iterator[sqlite3.Row]:
    return (row for job_id in job_ids if (row := queue.row(job_id)) is not None and row["ended_at"] is None)
