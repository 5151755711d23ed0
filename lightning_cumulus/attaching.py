"""Looking after a fit that has no callback. The script never asked for it, so nothing here may end its job."""

import logging

from cumulus.errors import CumulusError
from cumulus.integrations.lightning import TRAINER
from cumulus.runs.attempt import Attempt
from cumulus.storage.files import read_record, write_record
from cumulus.training import attachment

FORMAT_VERSION = 1
_RECORD = "lightning-detached.json"
_LONGEST_CAUSE = 300

logger = logging.getLogger("cumulus")


def check_not_detached() -> None:
    if record := read_record(_attempt().folder.path / _RECORD, FORMAT_VERSION):
        raise CumulusError(record["reason"])


def announce() -> None:
    attachment.announce(TRAINER)


def decline(error: Exception) -> None:
    attachment.decline(TRAINER, str(error) or repr(error))


def detach_for_good(error: Exception) -> None:
    """A checkpoint is half restored, and only a new process is rid of that. So ask for another attempt."""
    logger.error("The job starts again, and goes on without Cumulus's checkpoints.", exc_info=error)
    attempt, cause = _attempt(), " ".join(str(error).split())[:_LONGEST_CAUSE]
    reason = f"its checkpoint could not be restored ({type(error).__name__}: {cause})"
    write_record(attempt.folder.path / _RECORD, {"reason": reason}, FORMAT_VERSION)
    attempt.record_outcome("preempted")


def _attempt() -> Attempt:
    attempt = Attempt.from_environment()
    assert attempt is not None
    return attempt
