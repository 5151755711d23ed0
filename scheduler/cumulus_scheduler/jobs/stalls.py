"""Attempts that say they were preempted, though no scheduler stopped them, and that get no further than the last."""

from collections.abc import Sequence

from cumulus.tracking.events import read_events
from cumulus_scheduler.jobs.attempts import SIGNALLED_FROM_OUTSIDE, Exit
from cumulus_scheduler.jobs.folder import JobFolder
from cumulus_scheduler.jobs.lifecycle import LONG_ATTEMPT_SECONDS


def count_stalls(folder: JobFolder, exits: Sequence[Exit]) -> int:
    """How many of the latest were such, in a row."""
    count = 0
    for exit in reversed(exits):
        if exit.message != SIGNALLED_FROM_OUTSIDE or exit.seconds >= LONG_ATTEMPT_SECONDS:
            break
        count += 1
    return count and min(count, len(exits) - _last_to_progress(folder))


def _last_to_progress(folder: JobFolder) -> int:
    attempt, place = 0, None
    for event in read_events(folder, metrics=False):
        if event.kind == "saved" and place != (place := (event.fields["message"], event.fields.get("checksum"))):
            attempt = event.attempt
    return attempt
