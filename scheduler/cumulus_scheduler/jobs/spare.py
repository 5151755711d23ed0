"""Room that is set aside on the home's disk, so that jobs can still be ended and deleted once it is full."""

import errno
import os
import sqlite3
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from cumulus.errors import CumulusError
from cumulus.storage.home import Home
from cumulus.units import MIB

SPARE_BYTES = 8 * MIB
_PIECE_BYTES = MIB // 4

T = TypeVar("T")


class NoRoomError(CumulusError):
    """The queue cannot be written, though it is intact."""


def is_lack_of_room(error: BaseException) -> bool:
    if isinstance(error, sqlite3.OperationalError):  # It has no code for a quota, or for its own side files.
        return any(words in str(error) for words in ("disk is full", "disk I/O error", "unable to open database"))
    return isinstance(error, NoRoomError) or getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT)


class Spare:
    """It is given up piece by piece, since a job that is still writing takes whatever is free."""

    def __init__(self, home: Home) -> None:
        self._path = home.scheduler / "spare"

    def refill(self) -> bool:
        """Returns whether it is whole. It takes the room back only if as much again is free."""
        if (size := self._size()) == SPARE_BYTES:
            return True
        try:
            with self._path.open("ab") as file:
                try:
                    os.posix_fallocate(file.fileno(), 0, 2 * SPARE_BYTES)
                    size = SPARE_BYTES
                finally:
                    file.truncate(size)
        except OSError as error:
            return not is_lack_of_room(error)
        return True

    def give_up(self, *, for_user: bool = False) -> bool:
        """Returns whether there was any left. Half is kept for the user's own commands."""
        if (size := self._size() - _PIECE_BYTES) < (0 if for_user else SPARE_BYTES // 2):
            return False
        with suppress(OSError):
            os.truncate(self._path, size)
            return True
        return False

    def insist(self, action: Callable[[], T]) -> T:
        """For a user's command. `action` may run several times."""
        while True:
            try:
                return action()
            except (OSError, sqlite3.OperationalError, NoRoomError) as error:
                if not (is_lack_of_room(error) and self.give_up(for_user=True)):
                    raise

    def _size(self) -> int:
        return self._path.stat().st_size if self._path.exists() else 0
