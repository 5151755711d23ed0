"""A member's line to the head: asking it to do something, and fetching what it has."""

import logging
import shutil
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from cumulus.errors import CumulusError
from cumulus.profiles.history import History
from cumulus.storage.files import read_record, replacing, write_record
from cumulus.storage.locks import ProcessLock
from cumulus_predictor.learning.refitting import refit_in_background
from cumulus_scheduler.backends.pool import packs, post
from cumulus_scheduler.backends.pool.board import HISTORY, JOBS, POOL, TIMELINE, JobsBoard, PoolBoard
from cumulus_scheduler.backends.pool.condor import CondorError, Head, RefusedError
from cumulus_scheduler.backends.pool.offer import checker
from cumulus_scheduler.backends.pool.roles import FORMAT_VERSION, Role
from cumulus_scheduler.jobs.folder import JobFolder

_PATIENCE_SECONDS = 120
_TRIES = 5

logger = logging.getLogger("cumulus")


class UnansweredError(CumulusError):
    """The head has the letter, and will act on it."""


class HeadLine:
    def __init__(self, member: Role) -> None:
        self._member, self.terms = member, member.terms()
        self._head = Head(self.terms.host, self.terms.port, member.tokens)

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(dir=self._member.path, prefix="post-") as folder:
            try:
                yield Path(folder)
            except RefusedError:
                fix = "Its invitation may be revoked: ask for a new one, then run `cumulus pool leave` and `join`."
                raise CumulusError(f"The pool's head does not let {self.terms.name} in. {fix}") from None

    def ask(self, kind: str, files: Path | None = None, **fields: Any) -> None:
        """Returns once the head has done it, and the boards show that."""
        with self.scratch() as empty:
            letter_id = post.send(self._head, files or empty, kind, **fields)
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while time.monotonic() < deadline:
            time.sleep(0.1)
            try:
                self.refresh()
            except CondorError:  # A newcomer has no boards yet, or the head is restarting.
                continue
            if letter_id in (receipts := self.jobs().receipts):
                if receipts[letter_id]:
                    raise CumulusError(receipts[letter_id])
                return
        raise UnansweredError(
            f"The pool's head has the request, but has not acted on it in {_PATIENCE_SECONDS} s. It will once its "
            "placer runs again: see `cumulus pool status` there."
        )

    def refresh(self) -> None:
        """One at a time, or an older board could replace a newer one."""
        with self.scratch() as folder, ProcessLock(self._member.path / "boards.lock"):
            post.receive(self._head, [JOBS, POOL], folder)
            for name in (JOBS, POOL):
                (folder / name).replace(self._member.path / name)

    def age_seconds(self) -> float:
        """Since the last `refresh` in this home."""
        board = self._member.path / JOBS
        return abs(time.time() - board.stat().st_ctime) if board.exists() else float("inf")

    def jobs(self) -> JobsBoard:
        return checker(JobsBoard)(packs.read_compressed(self._member.path / JOBS))

    def pool(self) -> PoolBoard:
        return checker(PoolBoard)(packs.read_compressed(self._member.path / POOL))

    def learn(self) -> None:
        """Add the profiles that the pool has measured since the last call. One that was removed here stays so."""
        mark, home = self._member.path / "learned.json", self._member.home
        taken = (read_record(mark, FORMAT_VERSION) or {"bytes": 0})["bytes"]
        if self.pool().history_bytes in (0, taken) or Role(home, "head").is_taken:
            return
        with self.scratch() as folder:
            post.receive(self._head, [HISTORY], folder)
            lines = (folder / HISTORY).read_bytes().rpartition(b"\n")[0] + b"\n"
            (folder / HISTORY).write_bytes(lines[taken if taken <= len(lines) else 0 :])
            if History(home.history).add(History(folder / HISTORY).profiles()):
                refit_in_background(home)
        write_record(mark, {"bytes": len(lines)}, FORMAT_VERSION)

    def fetch(self, folder: JobFolder, parts: Sequence[str]) -> None:
        """Of a job that has started. A blob may be replaced between the reading of its index and its own."""
        kept = packs.Shelf(folder.path / "pool")
        with self.scratch() as scratch, ExitStack() as locks:
            for part in parts:
                locks.enter_context(ProcessLock(kept.path / f"{part}.lock"))
            for tries_left in reversed(range(_TRIES)):
                try:
                    self._fetch(folder, parts, kept, packs.Shelf(scratch).create())
                    return
                except CondorError as error:
                    if type(error) is not CondorError or not tries_left:
                        raise

    def _fetch(self, folder: JobFolder, parts: Sequence[str], kept: packs.Shelf, arrived: packs.Shelf) -> None:
        """`arrived` has the blobs of earlier tries, so each is shorter than the last."""
        job_id, timeline = folder.run_id, f"{TIMELINE}.jsonl"
        post.receive(self._head, [f"{job_id}/events/{timeline}", f"{job_id}/indexes"], arrived.path)
        changes = {part: (arrived.index(part), packs.still_there(kept.index(part), folder.path)) for part in parts}
        blobs = arrived.lacks(piece for index, known in changes.values() for piece in packs.pieces_of(index, known))
        post.receive(self._head, [f"{job_id}/blobs/{blob}" for blob in blobs], arrived.blobs)
        for part, (index, known) in changes.items():
            if index != known:
                packs.unpack(index, known, arrived, folder.path)
                kept.write_index(part, index)
        if "events" in parts:
            with (arrived.path / timeline).open("rb") as source, replacing(folder.events / timeline) as target:
                shutil.copyfileobj(source, target)
