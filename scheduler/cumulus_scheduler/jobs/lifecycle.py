"""The state machine of a job. Each change is a pure function, and a backend only stores what it returns.

pending -> running -> succeeded | failed | cancelled
   ^----------'  evicted, lost, out of memory, or to be retried
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Generic, Literal, NamedTuple, TypeVar

from cumulus.tracking.events import EventLog, Status
from cumulus.units import format_size
from cumulus_scheduler.jobs.attempts import Exit
from cumulus_scheduler.jobs.job import Job
from cumulus_scheduler.placement.records import Request

MOST_OUT_OF_MEMORY_RETRIES = 3
MOST_LOSSES_IN_A_ROW = 10
MOST_STALLS_IN_A_ROW = 8
GROWTH_AFTER_OOM = 1.5
LONG_ATTEMPT_SECONDS = 600
_DISK_FULL = "No space left on device"
CANCELLED_BY_OWNER = "cancelled by its owner"
HELD_BY_OWNER = "held by its owner"
HELD_REASON = "Held. `cumulus release` lets it run."

Stop = Literal["cancelled", "time limit", "preempted", "requeued", "held", "drained"]
Ending = Literal["succeeded", "failed", "cancelled"]


@dataclass(frozen=True, kw_only=True)
class JobState:
    """What changes about a job. A backend may derive from this, to keep its own facts beside."""

    status: Literal["pending", "running", Ending] = "pending"
    reason: str
    request: Request
    attempt: int = 0
    evictions: int = 0
    held: bool = False
    stop: Stop | None = None
    """Why the running attempt is being ended."""
    started_at: float | None = None
    ended_at: float | None = None


S = TypeVar("S", bound=JobState)


@dataclass(frozen=True)
class Transition(Generic[S]):
    state: S
    events: tuple[tuple[Status, str], ...] = ()
    pause_seconds: float = 0.0
    """Before the next attempt. Slurm makes a longer pause of its own."""

    def recorded(self, log: EventLog) -> S:
        """Call it before the state is stored: an event may then be written twice, but is never missing."""
        for status, message in self.events:
            log.status(status, message)
        return self.state


class _Step(NamedTuple):
    status: Literal["pending", "preempted", Ending]
    """The first two both put the job back in the queue, and the second counts as an eviction."""
    message: str
    request: Request


def started(state: S, reason: str, now: float) -> S:
    return replace(state, status="running", reason=reason, attempt=state.attempt + 1, started_at=now)


def stopping(state: S, stop: Stop | None, reason: str | None = None) -> S:
    """A cancellation overrides any other cause, and otherwise the first one stands."""
    if state.status != "running" or not (state.stop is None or stop == "cancelled"):
        return state
    return replace(state, stop=stop, reason=reason or state.reason)


def ended(state: S, status: Ending, message: str, now: float) -> Transition[S]:
    after = replace(state, status=status, reason=message, ended_at=now, stop=None, held=False)
    return Transition(after, ((status, message),))


def cancelled(state: S, now: float) -> Transition[S]:
    if state.status == "pending":
        return ended(state, "cancelled", CANCELLED_BY_OWNER, now)
    return Transition(stopping(state, "cancelled", CANCELLED_BY_OWNER))


def on_hold(state: S, held: bool, *, preemptible: bool) -> S:
    if state.status == "pending" and held != state.held:
        return replace(state, held=held, reason=HELD_REASON if held else "Released.")
    if state.status == "running":
        state = replace(state, held=held)
    return stopping(state, "held", HELD_BY_OWNER) if held and preemptible else state


def after_attempt(
    job: Job, state: S, exits: Sequence[Exit], largest_gpu_bytes: int, now: float, stalls: int = 0
) -> Transition[S]:
    """`exits` are those of all attempts so far, and `largest_gpu_bytes` the most that the job could be given.

    `stalls` is from `count_stalls`.
    """
    if state.stop == "cancelled" and exits[-1].kind != "succeeded":
        return ended(state, "cancelled", CANCELLED_BY_OWNER, now)
    status, message, request = _next_step(job, state.request, exits, largest_gpu_bytes)
    if status in ("succeeded", "failed", "cancelled"):
        return ended(state, status, message, now)
    if stalls >= MOST_STALLS_IN_A_ROW:
        advice = "Something other than the scheduler signals it, or the script signals itself"
        return ended(state, "failed", f"was preempted {stalls} times in a row without progress. {advice}", now)
    if pause := 2 ** (stalls - 1) if stalls > 1 else 0:
        message += f"; it made no progress in {stalls} attempts, so it waits {pause} s"
    is_eviction = status == "preempted"
    after = replace(
        state,
        status="pending",
        reason=HELD_REASON if state.held else message,
        request=request,
        evictions=state.evictions + is_eviction,
        stop=None,
    )
    if is_eviction:
        return Transition(after, ((status, message), ("pending", "requeued")), pause)
    return Transition(after, ((status, message),), pause)


def after_others(state: S, statuses: Mapping[str, str | None], now: float) -> Transition[S] | None:
    """For a job that waits for those, of which None has been deleted. None once it need wait no more."""
    for job_id, status in statuses.items():
        if status not in ("pending", "running", "succeeded"):
            return ended(state, "cancelled", f"job {job_id}, which it came after, is {status or 'gone'}", now)
    if not (awaited := [job_id for job_id, status in statuses.items() if status != "succeeded"]):
        return None
    more = f" and {len(awaited) - 1} more" if len(awaited) > 1 else ""
    return Transition(state if state.held else replace(state, reason=f"Waits for job {awaited[0]}{more} to succeed."))


def after_damage(state: S, message: str, now: float) -> Transition[S]:
    """For an attempt that cannot be observed, since the job's folder is damaged."""
    if state.stop == "cancelled":
        return ended(state, "cancelled", CANCELLED_BY_OWNER, now)
    return ended(state, "failed", message, now)


def _next_step(job: Job, request: Request, exits: Sequence[Exit], largest_gpu_bytes: int) -> _Step:
    last = exits[-1]
    count = sum(exit.kind == last.kind for exit in exits)
    if last.kind in ("succeeded", "cancelled"):
        return _Step(last.kind, last.message, request)
    if last.kind == "preempted":
        return _Step("preempted", last.message, request)
    if last.kind == "oom":
        return _after_out_of_memory(last, count, request, largest_gpu_bytes)
    if last.kind == "lost":
        recent = exits[-MOST_LOSSES_IN_A_ROW:]
        if sum(exit.kind == "lost" and exit.seconds < LONG_ATTEMPT_SECONDS for exit in recent) < MOST_LOSSES_IN_A_ROW:
            return _Step("pending", f"{last.message}; requeued", request)
        return _Step("failed", f"{last.message}, {MOST_LOSSES_IN_A_ROW} times in a row", request)
    # A disk can be full for too short a time for the supervisor to see it. One that stays full must not mean a loop.
    if ran_out_of_room := [exit for exit in exits if exit.kind == "failed" and _DISK_FULL in exit.message]:
        if ran_out_of_room[0] is last:
            return _Step("pending", f"{last.message}; requeued once", request)
        count -= 1
    if last.kind == "failed" and count <= job.spec.retries:
        return _Step("pending", f"{last.message}; retry {count} of {job.spec.retries}", request)
    return _Step("failed", last.message, request)


def _after_out_of_memory(last: Exit, count: int, request: Request, largest_gpu_bytes: int) -> _Step:
    had = last.share_bytes
    if had is None or had >= largest_gpu_bytes or count > MOST_OUT_OF_MEMORY_RETRIES:
        advice = "`cumulus predict` with --gpu shows which changes would make it fit"
        return _Step("failed", f"{last.message}, and cannot be given more. {advice}", request)
    wanted = round(max(had, last.used_bytes or 0) * GROWTH_AFTER_OOM)
    if count == MOST_OUT_OF_MEMORY_RETRIES:
        wanted = largest_gpu_bytes  # The last try should settle whether it can run at all.
    wanted = min(wanted, largest_gpu_bytes)
    larger = replace(request, vram_bytes=wanted, minimum_vram_bytes=had + 1)
    return _Step("pending", f"{last.message}; requeued with {format_size(wanted)}", larger)
