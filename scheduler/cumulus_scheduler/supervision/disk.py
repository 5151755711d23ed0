"""A full disk, which leaves a script no room to say that it died of one."""

import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from cumulus.storage.home import Home
from cumulus.units import MIB
from cumulus_scheduler.jobs.attempts import Exit
from cumulus_scheduler.jobs.spare import Spare, is_lack_of_room

_LAST_BYTES = MIB
_DYING_SECONDS = 15.0
"""How long a script may take from its failed write to its exit."""


class Disk:
    """The one that holds a job's folder."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._was_full_at = -float("inf")

    def look(self) -> bool:
        """Whether it is full."""
        with suppress(OSError):
            usage = shutil.disk_usage(self._folder)
            if usage.free < _LAST_BYTES < usage.total:  # Some network filesystems report no sizes at all.
                self._was_full_at = time.monotonic()
                return True
        return False

    def explain(self, exit: Exit) -> Exit:
        """A failure on a full disk is not the script's own, so the job runs again once there is room."""
        self.look()
        if exit.kind == "failed" and time.monotonic() - self._was_full_at < _DYING_SECONDS:
            return replace(exit, kind="lost", message=f"{exit.message} (its disk was full)")
        return exit

    def insist(self, write: Callable[[], None]) -> None:
        """Wait for room. An attempt whose end went unrecorded would be run again, even if it had succeeded."""
        while True:
            try:
                return write()
            except OSError as error:
                if not is_lack_of_room(error):
                    raise
                if not Spare(Home(self._folder.parents[1])).give_up():
                    time.sleep(1)
