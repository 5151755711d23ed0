"""Sending the head what a running attempt writes, soon after it is written."""

import logging
import tempfile
import threading
import time
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from pathlib import Path

from cumulus_scheduler.backends.pool import packs, post
from cumulus_scheduler.backends.pool.condor import CondorError, Head, RefusedError
from cumulus_scheduler.jobs.attempts import Exit
from cumulus_scheduler.jobs.folder import JobFolder

_PAUSE_SECONDS = 2.0
_CALM_SECONDS, _LONGEST_WAIT_FOR_CALM_SECONDS = 1.0, 15.0
"""A script's own files may be half written, which a checkpoint's manifest or a log's last line would show."""
_ASKING_SECONDS = 30.0

logger = logging.getLogger("cumulus")


class Sender:
    def __init__(
        self, head: Head, folder: JobFolder, attempt: int, condor_id: int, sent: dict[str, packs.Index]
    ) -> None:
        self._head, self._folder, self._attempt, self._condor_id, self._sent = head, folder, attempt, condor_id, sent
        self._number, self._asked_at = 0, time.monotonic()
        self._stirring_since: dict[str, float] = {}
        self.is_given_up = False
        """Whether the head has gone on without this attempt."""

    def follow(self, stop: threading.Event) -> None:
        pause = 0.5
        while not (stop.wait(pause) or self.is_given_up):
            self._try(lambda: self._send(self._due()))
            pause = _PAUSE_SECONDS

    def finish(self, exit: Exit) -> None:
        """It keeps trying, since the head may be down. HTCondor ends this process if that takes too long."""
        while not (self.is_given_up or self._try(lambda: self._send(self._changed(), exit))):
            time.sleep(_PAUSE_SECONDS)

    def _try(self, action: Callable[[], None]) -> bool:
        try:
            if time.monotonic() - self._asked_at > _ASKING_SECONDS:
                self.is_given_up = not self._head.jobs(
                    f"ClusterId == {self._condor_id} && JobStatus == 2", ["ClusterId"]
                )
                self._asked_at = time.monotonic()
            action()
        except (CondorError, OSError) as error:
            logger.warning("%s could not send to the head: %s", self._folder.run_id, error)
            self._asked_at, self.is_given_up = -_ASKING_SECONDS, isinstance(error, RefusedError)
            return False
        return True

    def _changed(self) -> dict[str, packs.Listing]:
        listings = {part: packs.list_part(self._folder.path, part) for part in packs.PARTS}
        return {part: listing for part, listing in listings.items() if packs.differs(listing, self._sent[part])}

    def _due(self) -> dict[str, packs.Listing]:
        changed, now = self._changed(), time.monotonic()
        stirring = [part for part in ("work", "artifacts") if not packs.is_calm(changed.get(part, {}), _CALM_SECONDS)]
        self._stirring_since = {part: self._stirring_since.get(part, now) for part in stirring}
        for part, since in list(self._stirring_since.items()):
            # A checkpoint must not be newer than the files that the script expects beside it.
            if "checkpoints" in changed or now - since > _LONGEST_WAIT_FOR_CALM_SECONDS:
                del self._stirring_since[part]
            else:
                del changed[part]
        return changed

    def _send(self, changed: dict[str, packs.Listing], exit: Exit | None = None) -> None:
        if not (changed or exit):
            return
        root, indexes = self._folder.path, {}
        with tempfile.TemporaryDirectory(dir=root.parent) as letter:
            shelf = packs.Shelf(Path(letter)).create()
            for part in changed:
                indexes[part] = packs.pack(root, partial(packs.list_part, root, part), self._sent[part], shelf)
                shelf.write_index(part, indexes[part])
            self._number += 1
            fields = {"job_id": self._folder.run_id, "attempt": self._attempt, "number": self._number}
            try:
                post.send(self._head, shelf.path, "results", **fields, exit=exit and asdict(exit))
            except CondorError:
                # It may have arrived, and then the head has dropped what it replaced. Only what is in both is sure.
                for part, index in indexes.items():
                    self._sent[part] = packs.common(self._sent[part], index)
                raise
        self._sent.update(indexes)
