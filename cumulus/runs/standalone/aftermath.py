"""What a script does after its last fit, such as testing and exporting. If that crashes, the run has not succeeded."""

import multiprocessing
import os
import sys
from contextlib import suppress

from cumulus.process import exits
from cumulus.runs.attempt import Attempt
from cumulus.storage.locks import ProcessLock
from cumulus.tracking.ending import expect_exit, note_exit


class Aftermath:
    """It follows the run that finished last, until the next begins or the process ends."""

    def __init__(self) -> None:
        self._watched: tuple[Attempt, ProcessLock] | None = None
        self._is_installed = False
        os.register_at_fork(after_in_child=lambda: setattr(self, "_watched", None))

    def watch(self, attempt: Attempt, following: ProcessLock) -> None:
        """It takes over the lock that keeps the shipper following the run."""
        self.end()
        self._watched = attempt, following
        # A notebook's errors and a worker's end say nothing about a fit that is over.
        if "ipykernel" in sys.modules or hasattr(sys, "ps1") or multiprocessing.parent_process() is not None:
            self._watched = None
            following.release()
            return
        with suppress(OSError):
            expect_exit(attempt.folder, attempt.number)
        exits.forget_caught_exit()
        if not self._is_installed:
            self._is_installed = True
            exits.at_exit(self.end)

    def end(self, failure: str | None = None) -> None:
        if self._watched is None:
            return
        (attempt, following), self._watched = self._watched, None
        if attempt.folder.path.exists():
            was_expected = note_exit(attempt.folder)
            if failure:
                attempt.events.status("failed", f"the script {failure} after its training had finished")
            elif not was_expected:  # A machine that cannot see our lock has taken us for killed.
                attempt.events.status("succeeded", "finished")
        following.release()


aftermath = Aftermath()
