"""A standalone run whose fit has finished while its script goes on, and may yet crash or be killed."""

from pathlib import Path

from cumulus.storage.files import read_record, write_record
from cumulus.storage.run_folder import RunFolder
from cumulus.tracking.events import EventLog
from cumulus.tracking.outbox import follower_lock

FORMAT_VERSION = 1


def expect_exit(folder: RunFolder, attempt: int) -> None:
    """Call it while holding the run's `follower_lock`, and `note_exit` before letting go of that."""
    write_record(_mark(folder), {"attempt": attempt}, FORMAT_VERSION)


def note_exit(folder: RunFolder) -> bool:
    """Returns whether the exit was still expected."""
    was_expected = _mark(folder).exists()
    _mark(folder).unlink(missing_ok=True)
    return was_expected


def was_killed(folder: RunFolder) -> bool:
    # In this order, since a script that exits removes the mark and then lets go.
    return _mark(folder).exists() and not follower_lock(folder).is_held() and _mark(folder).exists()


def record_kill(folder: RunFolder) -> None:
    """A killed script cannot say so itself."""
    if was_killed(folder) and (record := read_record(_mark(folder), FORMAT_VERSION)):
        log = EventLog(folder, attempt=record["attempt"], strict=True)
        log.status("cancelled", "the script was killed after its training had finished")
        note_exit(folder)


def _mark(folder: RunFolder) -> Path:
    return folder.path / "script-running.json"
