"""Settling an attempt. Its own batch process does, or else the next one, or else the next command on the login node."""

import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

from cumulus.tracking.events import read_events
from cumulus_scheduler.backends.slurm.ledger import Entry, Ledger, Stop
from cumulus_scheduler.lifecycle import CANCELLED_BY_OWNER, HELD_BY_OWNER, Step, next_step
from cumulus_scheduler.supervision.records import AttemptFiles, Exit

VANISHED = Exit("lost", "lost a node or its supervisor")
OUT_OF_RAM = Exit("over_limit", "used more RAM than Slurm gave it. Raise memory_request")

_CAUSES: dict[Stop, str] = {
    "time limit": "reached its time limit",
    "preempted": "preempted by Slurm",
    "requeued": "requeued by Slurm",
    "held": HELD_BY_OWNER,
    "drained": "its node is drained",
}
# When one node's ranks end, the others' fail or are told to stop. The cause is the first of these that any reports.
_BLAME = ("oom", "over_limit", "lost", "failed", "cancelled", "preempted", "succeeded")


def node_files(ledger: Ledger, entry: Entry) -> list[AttemptFiles]:
    return [AttemptFiles(ledger.folder, entry.attempt, rank) for rank in range(entry.request.num_nodes)]


def stop_nodes(nodes: Sequence[AttemptFiles]) -> None:
    """Through the shared filesystem, which works without the controller and on nodes that it has lost."""
    for files in nodes:
        if files.exit() is None and files.stop_request() is None:
            files.leave_stop_request(Exit("preempted", "was told to stop"))


def with_stop(entry: Entry, stop: Stop | None) -> Entry:
    """A cancellation overrides any other cause, and otherwise the first one stands."""
    return replace(entry, stop=stop) if entry.stop is None or stop == "cancelled" else entry


def conclude(ledger: Ledger, entry: Entry, silence: Exit = VANISHED) -> tuple[Exit, Step]:
    """How the running attempt ended, and what follows. `silence` stands for a node that left no record."""
    exit = _attempt_exit(ledger, entry, silence)
    largest = entry.ticket.largest_gpu_bytes if entry.ticket else 0
    return exit, next_step(ledger.folder.job(), entry.request, [*ledger.exits(), exit], largest_gpu_bytes=largest)


def settled(ledger: Ledger, entry: Entry, silence: Exit = VANISHED) -> Entry:
    """The entry that follows the running one. For use in `Ledger.change`, since it writes the job's events."""
    exit, step = conclude(ledger, entry, silence)
    stop_nodes(node_files(ledger, entry))
    entry = replace(entry, exit=exit, stop=None)
    if step.status in ("succeeded", "failed", "cancelled"):
        return ended(ledger, entry, step.status, step.message)
    step.record(ledger.folder.event_log(entry.attempt, writer="slurm"))
    return replace(
        entry,
        status="pending",
        reason=step.message,
        request=step.request,
        evictions=entry.evictions + (step.status == "preempted"),
        ticket=None if needs_new_ticket(entry, step) else entry.ticket,
    )


def needs_new_ticket(entry: Entry, step: Step) -> bool:
    """Slurm requeues a job only on the terms that it had."""
    return entry.is_outdated or step.request != entry.request


def ended(ledger: Ledger, entry: Entry, status: Literal["succeeded", "failed", "cancelled"], message: str) -> Entry:
    ledger.folder.event_log(entry.attempt, writer="slurm").status(status, message)
    return replace(entry, status=status, reason=message, ended_at=time.time())


def _attempt_exit(ledger: Ledger, entry: Entry, silence: Exit) -> Exit:
    nodes = sorted(node_files(ledger, entry), key=_ended_at)
    silence = replace(silence, seconds=time.time() - (entry.started_at or time.time()))
    exit = min((files.exit() or silence for files in nodes), key=lambda each: _BLAME.index(each.kind))
    if exit.kind == "succeeded":
        return exit
    if entry.stop == "cancelled":
        return replace(exit, kind="cancelled", message=CANCELLED_BY_OWNER)
    if silence.kind == "over_limit" and exit.kind == "lost":
        return silence
    # Slurm signals every process at once and kills them soon after, which can look like a death from outside.
    # Its requeueing says nothing of the kind: it also follows a dead node, and those must count towards a crash loop.
    was_stopped = exit.kind == "preempted" or (exit.kind == "lost" and entry.stop != "requeued")
    if entry.stop is None or not was_stopped:
        return exit
    has_saved = _has_saved(ledger, entry.attempt)
    if entry.stop == "time limit" and not has_saved:
        return replace(exit, kind="failed", message="ran into its time limit, and saved no checkpoint to go on from")
    saved = "it saved a checkpoint" if has_saved else "it saved no checkpoint"
    return replace(exit, kind="preempted", message=f"{_CAUSES[entry.stop]}; {saved}")


def _ended_at(files: AttemptFiles) -> float:
    return max((path.stat().st_mtime for path in files.path.glob("exit.json")), default=0.0)


def _has_saved(ledger: Ledger, attempt: int) -> bool:
    events = read_events(ledger.folder, metrics=False)
    notes = (event for event in events if event.kind == "note" and event.attempt == attempt)
    return any(note.fields["message"].startswith("saved") for note in notes)
