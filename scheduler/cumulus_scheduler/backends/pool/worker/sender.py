"""Sending the head what a running attempt writes, soon after it is written."""

import logging
import tempfile
import threading
import time
from contextlib import suppress
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

from cumulus_scheduler.backends.pool import packs, post
from cumulus_scheduler.backends.pool.condor import CondorError, Head
from cumulus_scheduler.jobs.attempts import Exit
from cumulus_scheduler.jobs.folder import JobFolder

_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 2.0, 30.0
_ASKING_SECONDS = 30.0
_LAST_TRIES = 10

logger = logging.getLogger("cumulus")


class Sender:
    def __init__(
        self, head: Head, folder: JobFolder, attempt: int, secret: str, condor_id: int, sent: dict[str, packs.Index]
    ) -> None:
        self._head, self._folder, self._condor_id, self._sent = head, folder, condor_id, sent
        self._heading = {"job_id": folder.run_id, "attempt": attempt, "secret": secret}
        self._events = folder.event_log(attempt, "worker")
        self._number, self._asked_at = 0, time.monotonic()
        self._problems: dict[str, str] = {}
        self.is_given_up = False
        """Whether the head has gone on without this attempt."""

    def follow(self, stop: threading.Event) -> None:
        pause = 0.5
        while not (stop.wait(pause) or self.is_given_up):
            began = time.thread_time()
            with suppress(CondorError, OSError):
                self._ask_and_send(None)
            # A file that has grown is read again from its start, so large ones are looked at less often.
            pause = min(max(_PAUSE_SECONDS, 4 * (time.thread_time() - began)), _LONGEST_PAUSE_SECONDS)

    def finish(self, exit: Exit) -> None:
        """It waits for a head that is down, until HTCondor ends this process. A full disk here it does not wait for."""
        tries_left = _LAST_TRIES
        while tries_left and not self.is_given_up:
            try:
                self._ask_and_send(exit)
                return
            except (CondorError, OSError) as error:
                tries_left -= isinstance(error, OSError)
                time.sleep(_PAUSE_SECONDS)

    def _ask_and_send(self, exit: Exit | None) -> None:
        try:
            if time.monotonic() - self._asked_at > _ASKING_SECONDS:
                self.is_given_up = not self._head.jobs(
                    f"ClusterId == {self._condor_id} && JobStatus != 3", ["ClusterId"]
                )
                self._asked_at = time.monotonic()
            with tempfile.TemporaryDirectory(dir=self._folder.path.parent) as letter:
                self._send(packs.Shelf(Path(letter)).create(), exit)
        except (CondorError, OSError) as error:
            if self._asked_at > 0:
                logger.warning("%s could not send to the head: %s", self._folder.run_id, error)
            self._asked_at = -_ASKING_SECONDS
            raise

    def _send(self, letter: packs.Shelf, exit: Exit | None) -> None:
        """Checkpoints are packed first, so that the files beside one are at least as new as it is."""
        indexes = {part: self._packed(part, letter) for part in packs.PARTS}
        # The last letter names all that the head should have, so that it can tell if an earlier one was lost.
        if not (due := {part: index for part, index in indexes.items() if exit or index != self._sent[part]}):
            return
        for part, index in due.items():
            letter.write_index(part, index)
        letter.keep_only(map(packs.blobs_of, due.values()))
        if exit and exit.kind in ("succeeded", "preempted") and self._problems:
            exit = replace(exit, kind="failed", message=f"{exit.message}, but {next(iter(self._problems.values()))}")
        self._number += 1
        try:
            post.send(
                self._head, letter.path, "results", **self._heading, number=self._number, exit=exit and asdict(exit)
            )
        except CondorError:
            # It may have arrived, and then the head has dropped what it replaced. Only what is in both is sure.
            self._sent.update({part: packs.common(self._sent[part], index) for part, index in due.items()})
            raise
        self._sent.update(due)

    def _packed(self, part: str, letter: packs.Shelf) -> packs.Index:
        """As it was last sent, if it cannot be read or there is no room for a copy. The other parts still go."""
        root, sent = self._folder.path, self._sent[part]
        try:
            look = partial(packs.list_part, root, part)
            index = packs.pack(root, look, sent, letter) if packs.differs(look(), sent) else sent
        except OSError as error:
            if part not in self._problems:
                self._problems[part] = f"its {part} could not be sent to the head: {error}"
                self._events.note(self._problems[part])
            if any(entry.is_in_doubt for entry in sent.values()):
                raise
            return sent
        self._problems.pop(part, None)
        return index
