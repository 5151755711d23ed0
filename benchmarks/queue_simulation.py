"""A cluster on a simulated clock. Every decision is `schedule`'s; only the jobs and the time are pretend."""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Literal

from cumulus_scheduler.backends.registry import Settings
from cumulus_scheduler.jobs.lifecycle import GROWTH_AFTER_OOM
from cumulus_scheduler.placement import Evict, Node, Request, Running, Start, Waiting, schedule
from cumulus_scheduler.placement.records import REMEMBERED

# Assumptions, not measurements.
START_SECONDS = 60.0
"""From a start to the first useful step. A job that was given too little memory fails at this point."""
STOP_SECONDS = 30.0
"""From the signal to the exit, with the checkpoint written."""

_PAST_BATCH = 100

_Event = Literal["arrival", "success", "oom", "stop", "unprotected"]


@dataclass(frozen=True)
class Job:
    submitted_at: float
    priority: int
    work_seconds: float
    needed_bytes: int
    """What it really uses on each GPU."""
    request: Request


@dataclass
class Outcome:
    waited_seconds: list[float]
    """For each job, all of its time in the queue."""
    ooms: int = 0
    evictions: int = 0
    lost_gpu_seconds: float = 0.0
    """Needed memory, in cards, times the time that failed or interrupted attempts spent without progress."""
    finished: set[int] = field(default_factory=set)


def simulate(nodes: Sequence[Node], jobs: Sequence[Job]) -> Outcome:
    """Run jobs, given in order of submission, on cards of one size until nothing more happens."""
    return _Simulation(nodes, jobs).run()


class _Simulation:
    def __init__(self, nodes: Sequence[Node], jobs: Sequence[Job]) -> None:
        self._nodes, self._jobs = nodes, jobs
        self._card_bytes = max(gpu.memory_bytes for node in nodes for gpu in node.gpus)
        self._outcome = Outcome([0.0] * len(jobs))
        self._records = [Waiting(str(at), job.request, job.priority, job.submitted_at) for at, job in enumerate(jobs)]
        self._work_left = [job.work_seconds for job in jobs]
        self._queued_since: dict[int, float] = {}
        self._running: dict[int, Running] = {}
        self._events: list[tuple[float, int, _Event, int]] = []
        self._ticket = count()
        self._ends: dict[int, int] = {}
        """The ticket of the event that ends each running job. Its other endings have been overtaken."""
        self._arrived = 0
        self._now = 0.0

    def run(self) -> Outcome:
        for at, job in enumerate(self._jobs):
            self._after(job.submitted_at, "arrival", at)
        while self._events:
            self._now, ticket, event, at = heapq.heappop(self._events)
            if event == "arrival":
                self._arrived += 1
                self._queued_since[at] = self._now
            elif self._ends.get(at) == ticket:
                self._end(at, event)
            if self._queued_since:
                self._schedule()
        return self._outcome

    def _after(self, seconds: float, event: _Event, at: int) -> int:
        ticket = next(self._ticket)
        heapq.heappush(self._events, (self._now + seconds, ticket, event, at))
        return ticket

    def _schedule(self) -> None:
        # `past` grows in batches, which keeps the prices cached and the simulation quick.
        known = self._arrived - self._arrived % _PAST_BATCH
        past = [job.request for job in self._jobs[max(known - REMEMBERED, 0) : known]]
        waiting = [self._records[at] for at in self._queued_since]
        for decision in schedule(self._nodes, list(self._running.values()), waiting, now=self._now, past=past):
            at = int(decision.job_id)
            if isinstance(decision, Start):
                self._start(at, decision)
            elif isinstance(decision, Evict):
                self._evict(at)
            elif decision.claim != self._records[at].claim:
                self._records[at] = replace(self._records[at], claim=decision.claim)

    def _start(self, at: int, start: Start) -> None:
        record = self._records[at] = replace(self._records[at], claim=())
        self._outcome.waited_seconds[at] += self._now - self._queued_since.pop(at)
        protection = Settings.minimum_run_seconds if record.evictions else 0.0
        self._running[at] = Running(
            record.job_id,
            record.request,
            record.priority,
            start.shares,
            self._now,
            protected_until=self._now + protection,
            submitted_at=record.submitted_at,
        )
        if protection:
            self._after(protection, "unprotected", at)
        if min(start.shares[0].vram_bytes) < self._jobs[at].needed_bytes:
            self._ends[at] = self._after(START_SECONDS, "oom", at)
        else:
            self._ends[at] = self._after(START_SECONDS + self._work_left[at], "success", at)

    def _evict(self, at: int) -> None:
        self._running[at] = replace(self._running[at], stopping=True)
        ran = self._now - self._running[at].started_at
        self._work_left[at] -= max(ran - START_SECONDS, 0)
        self._lose(at, min(ran, START_SECONDS) + STOP_SECONDS)
        self._outcome.evictions += 1
        self._ends[at] = self._after(STOP_SECONDS, "stop", at)

    def _end(self, at: int, event: _Event) -> None:
        had = self._running.pop(at).shares[0].vram_bytes[0]
        del self._ends[at]
        record = self._records[at]
        if event == "success":
            self._outcome.finished.add(at)
            return
        if event == "stop":
            self._records[at] = replace(record, evictions=record.evictions + 1)
        else:
            self._outcome.ooms += 1
            self._lose(at, START_SECONDS)
            if had >= self._card_bytes:
                return
            larger = min(round(had * GROWTH_AFTER_OOM), self._card_bytes)
            self._records[at] = replace(record, request=replace(record.request, vram_bytes=larger))
        self._queued_since[at] = self._now

    def _lose(self, at: int, seconds: float) -> None:
        job = self._jobs[at]
        self._outcome.lost_gpu_seconds += seconds * job.request.gpu_count * job.needed_bytes / self._card_bytes
