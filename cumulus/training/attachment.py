"""Whether Cumulus adds its callback to a trainer that the script built without one."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from cumulus.process.ranks import global_rank
from cumulus.runs.attempt import Attempt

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


def _note(message: str) -> None:
    if global_rank() == 0 and (attempt := Attempt.from_environment()) is not None:
        attempt.events.note(message)
