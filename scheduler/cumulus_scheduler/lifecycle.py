"""What becomes of a job when an attempt ends. Every backend decides it here."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from cumulus.tracking.events import EventLog, Status
from cumulus.units import format_size
from cumulus_scheduler.jobs import Job
from cumulus_scheduler.placement.records import Request
from cumulus_scheduler.supervision.records import Exit

MOST_OUT_OF_MEMORY_RETRIES = 3
MOST_LOSSES_IN_A_ROW = 10
GROWTH_AFTER_OOM = 1.5
_LONG_ATTEMPT_SECONDS = 600
_DISK_FULL = "No space left on device"

CANCELLED_BY_OWNER = "cancelled by its owner"
HELD_BY_OWNER = "held by its owner"
HELD_REASON = "Held. `cumulus release` lets it run."


@dataclass(frozen=True)
class Step:
    status: Status
    """ "preempted" and "pending" both put the job back in the queue; the first counts as an eviction."""
    message: str
    request: Request

    @property
    def requeues(self) -> bool:
        return self.status in ("pending", "preempted")

    def record(self, events: EventLog) -> None:
        events.status(self.status, self.message)
        if self.status == "preempted":
            events.status("pending", "requeued")


def next_step(job: Job, request: Request, exits: Sequence[Exit], *, largest_gpu_bytes: int) -> Step:
    """`exits` are those of all attempts so far, and `request` is what the last one asked for."""
    last = exits[-1]
    count = sum(exit.kind == last.kind for exit in exits)
    if last.kind in ("succeeded", "cancelled"):
        return Step(last.kind, last.message, request)
    if last.kind == "preempted":
        return Step("preempted", last.message, request)
    if last.kind == "oom":
        return _after_out_of_memory(last, count, request, largest_gpu_bytes)
    if last.kind == "lost":
        recent = exits[-MOST_LOSSES_IN_A_ROW:]
        if sum(exit.kind == "lost" and exit.seconds < _LONG_ATTEMPT_SECONDS for exit in recent) < MOST_LOSSES_IN_A_ROW:
            return Step("pending", f"{last.message}; requeued", request)
        return Step("failed", f"{last.message}, {MOST_LOSSES_IN_A_ROW} times in a row", request)
    # A disk can be full for too short a time for the supervisor to see it. One that stays full must not mean a loop.
    if ran_out_of_room := [exit for exit in exits if exit.kind == "failed" and _DISK_FULL in exit.message]:
        if ran_out_of_room[0] is last:
            return Step("pending", f"{last.message}; requeued once", request)
        count -= 1
    if last.kind == "failed" and count <= job.spec.retries:
        return Step("pending", f"{last.message}; retry {count} of {job.spec.retries}", request)
    return Step("failed", last.message, request)


def _after_out_of_memory(last: Exit, count: int, request: Request, largest_gpu_bytes: int) -> Step:
    had = last.share_bytes
    if had is None or had >= largest_gpu_bytes or count > MOST_OUT_OF_MEMORY_RETRIES:
        advice = "`cumulus predict` with --gpu shows which changes would make it fit"
        return Step("failed", f"{last.message}, and cannot be given more. {advice}", request)
    wanted = round(max(had, last.used_bytes or 0) * GROWTH_AFTER_OOM)
    if count == MOST_OUT_OF_MEMORY_RETRIES:
        wanted = largest_gpu_bytes  # The last try should settle whether it can run at all.
    wanted = min(wanted, largest_gpu_bytes)
    larger = replace(request, vram_bytes=wanted, minimum_vram_bytes=had + 1)
    return Step("pending", f"{last.message}; requeued with {format_size(wanted)}", larger)
