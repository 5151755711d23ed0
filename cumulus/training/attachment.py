"""Whether Cumulus adds its callback to a trainer that the script built without one."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager

from cumulus.errors import CumulusError
from cumulus.process.ranks import global_rank
from cumulus.runs.attempt import Attempt
from cumulus.storage.files import read_record, write_record

FORMAT_VERSION = 1
_RECORD = "detached.json"
_LONGEST_CAUSE = 300

logger = logging.getLogger("cumulus")
_keepers: list[object] = []


def is_wanted() -> bool:
    """Only in a preemptible job, and not while the script keeps its own state."""
    return os.environ.get("CUMULUS_ATTACH") == "1" and Attempt.from_environment() is not None and not _keepers


@contextmanager
def left_to(keeper: object) -> Iterator[None]:
    """In this block `keeper` has the signals and the saving, and nothing attaches."""
    _keepers.append(keeper)
    try:
        yield
    finally:
        _keepers.remove(keeper)


def announce(trainer_name: str) -> None:
    _note(f"attached to {trainer_name}, which now saves on eviction and resumes by itself")


def decline(trainer_name: str, reason: str) -> None:
    _note(f"could not attach to {trainer_name}, so an eviction loses what it has not saved itself: {reason}")


def detach_for_good(error: Exception) -> None:
    """A checkpoint is half restored, and only a new process is rid of that. So ask for another attempt."""
    logger.error("The job starts again, and goes on without Cumulus's checkpoints.", exc_info=error)
    attempt, cause = _attempt(), " ".join(str(error).split())[:_LONGEST_CAUSE]
    reason = f"its checkpoint could not be restored ({type(error).__name__}: {cause})"
    write_record(attempt.folder.path / _RECORD, {"reason": reason}, FORMAT_VERSION)
    attempt.record_outcome("preempted")


def check_not_detached() -> None:
    if record := read_record(_attempt().folder.path / _RECORD, FORMAT_VERSION):
        raise CumulusError(record["reason"])


def _note(message: str) -> None:
    if global_rank() == 0:
        _attempt().events.note(message)


def _attempt() -> Attempt:
    attempt = Attempt.from_environment()
    assert attempt is not None
    return attempt
