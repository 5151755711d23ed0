"""Observing how an attempt ended. Its batch process does, or the next one, or the next command on the login node."""

import time
from collections.abc import Sequence
from dataclasses import replace

from cumulus.tracking.events import has_saved
from cumulus_scheduler.backends.slurm.ledger import Entry, Ledger
from cumulus_scheduler.jobs import lifecycle
from cumulus_scheduler.jobs.attempts import AttemptFiles, Exit
from cumulus_scheduler.jobs.lifecycle import HELD_BY_OWNER, Ending, Stop, Transition
from cumulus_scheduler.jobs.stalls import count_stalls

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


def conclude(ledger: Ledger, entry: Entry, silence: Exit = VANISHED) -> Transition[Entry]:
    """What follows the running attempt. `silence` stands for a node that left no record. It writes nothing."""
    exit = _attempt_exit(ledger, entry, silence)
    largest, exits = entry.ticket.largest_gpu_bytes if entry.ticket else 0, [*ledger.exits(), exit]
    job, stalls = ledger.folder.job(), count_stalls(ledger.folder, exits)
    after = lifecycle.after_attempt(job, replace(entry, exit=exit), exits, largest, time.time(), stalls)
    # Slurm requeues a job only on the terms that it had.
    if not after.state.ended_at and (entry.is_outdated or after.state.request != entry.request):
        return replace(after, state=replace(after.state, ticket=None))
    return after


def settled(ledger: Ledger, entry: Entry, silence: Exit = VANISHED) -> Entry:
    """The entry that follows the running one. For use in `Ledger.change`, since it writes the job's events."""
    transition = conclude(ledger, entry, silence)
    stop_nodes(node_files(ledger, entry))
    return ledger.recorded(transition)


def ended(ledger: Ledger, entry: Entry, status: Ending, message: str) -> Entry:
    return ledger.recorded(lifecycle.ended(entry, status, message, time.time()))


def _attempt_exit(ledger: Ledger, entry: Entry, silence: Exit) -> Exit:
    nodes = sorted(node_files(ledger, entry), key=_ended_at)
    silence = replace(silence, seconds=time.time() - (entry.started_at or time.time()))
    exit = min((files.exit() or silence for files in nodes), key=lambda each: _BLAME.index(each.kind))
    if silence.kind == "over_limit" and exit.kind == "lost":
        return silence
    # Slurm signals every process at once and kills them soon after, which can look like a death from outside.
    # Its requeueing says nothing of the kind: it also follows a dead node, and those must count towards a crash loop.
    was_stopped = exit.kind == "preempted" or (exit.kind == "lost" and entry.stop != "requeued")
    if entry.stop not in _CAUSES or not was_stopped:
        return exit
    is_saved = has_saved(ledger.folder, entry.attempt)
    if entry.stop == "time limit" and not is_saved:
        return replace(exit, kind="failed", message="ran into its time limit, and saved no checkpoint to go on from")
    saved = "it saved a checkpoint" if is_saved else "it saved no checkpoint"
    return replace(exit, kind="preempted", message=f"{_CAUSES[entry.stop]}; {saved}")


def _ended_at(files: AttemptFiles) -> float:
    return max((path.stat().st_mtime for path in files.path.glob("exit.json")), default=0.0)
