"""The work that a job did again because it restarted with nothing to resume from, and what would have kept it."""

from collections.abc import Sequence

from cumulus.tracking.events import Event, read_events
from cumulus.units import format_duration
from cumulus_scheduler.jobs.folder import JobFolder
from cumulus_scheduler.jobs.reports import LostWork
from cumulus_scheduler.jobs.spec import JobSpec

# Notes are known by their words, since a job's image may hold another release than the one that reads them.
_RESUMED = ("resumed ", "the script resumed by itself")
_ATTACHED = "attached to "
_DECLINED = "could not attach to "
_UNUSABLE = "its checkpoint could not be restored"

_BY_HAND = (
    "CumulusCallback for Lightning, CumulusTrainerCallback for transformers, "
    "or `CumulusJob().epochs` for a hand-written loop"
)


def read_lost_work(folder: JobFolder) -> LostWork | None:
    """None for a service, and if each restart had a checkpoint. The steps since a checkpoint do not count."""
    if (spec := folder.job().spec).service_port is not None:
        return None
    events = list(read_events(folder, metrics=False))
    first_kept = _first_kept_attempt(events)
    lost = {number: seconds for number, seconds in _restarted_attempts(events).items() if number < first_kept}
    if not lost:
        return None
    seconds, times = sum(lost.values()), "once" if len(lost) == 1 else f"{len(lost)} times"
    return LostWork(
        attempts=sorted(lost),
        seconds=seconds,
        summary=f"It restarted {times} with no checkpoint that Cumulus could resume from. That lost up to "
        f"{format_duration(max(seconds, 1))} of work, unless the script resumed from files of its own.",
        remedy=_remedy(spec, events, max(lost)),
    )


def _restarted_attempts(events: Sequence[Event]) -> dict[int, float]:
    """The seconds of each that another followed. After a reboot they run until the scheduler noticed."""
    starts: dict[int, float] = {}
    ends: dict[int, float] = {}
    for event in events:
        if event.kind == "status":
            (starts if event.fields["status"] == "running" else ends).setdefault(event.attempt, event.time)
    last = max(starts, default=0)
    return {number: max(0.0, ends.get(number, start) - start) for number, start in starts.items() if number < last}


def _first_kept_attempt(events: Sequence[Event]) -> float:
    if any(_UNUSABLE in note.fields["message"] for note in _notes(events, _DECLINED)):
        return float("inf")
    saved = [event.attempt for event in events if event.kind == "saved"]
    # A process can be killed between committing a checkpoint and saying so.
    resumed_from = [note.attempt - 1 for note in _notes(events, _RESUMED) if note.attempt > 1]
    return min([*saved, *resumed_from], default=float("inf"))


def _remedy(spec: JobSpec, events: Sequence[Event], last_lost: int) -> str:
    if declined := _notes(events, _DECLINED):
        what, _, reason = declined[-1].fields["message"].partition(": ")
        return f"Cumulus {what.partition(', so ')[0]}, whose callback would have kept it: {reason.rstrip('.')}."
    has_fit = any(event.fit and not event.is_by_script for event in events)
    if has_fit or _notes(events, _ATTACHED) or any(event.kind == "saved" for event in events):
        return (
            f"Cumulus looks after its training, but attempt {last_lost} ended before the first checkpoint. "
            "If training had begun by then, save more often, or raise grace_seconds for evictions."
        )
    if spec.attach and spec.preemptible:
        return f"To keep it, use {_BY_HAND}."
    why = "attaching was turned off (--no-attach)" if spec.preemptible else "the job is not preemptible"
    return f"No callback was added for it, since {why}. To keep it, use {_BY_HAND}."


def _notes(events: Sequence[Event], beginning: str | tuple[str, ...]) -> list[Event]:
    return [event for event in events if event.kind == "note" and event.fields["message"].startswith(beginning)]
