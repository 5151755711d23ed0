"""The layout of a head's folder."""

import shutil
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

from cumulus.errors import CumulusError
from cumulus.storage.home import Home
from cumulus.storage.run_folder import RunFolder
from cumulus.tracking.events import EventLog
from cumulus_scheduler.backends.pool.board import TIMELINE
from cumulus_scheduler.backends.pool.order import Order
from cumulus_scheduler.backends.pool.packs import Shelf, read_compressed, unpack, write_compressed
from cumulus_scheduler.backends.pool.roles import Role, identity
from cumulus_scheduler.jobs.folder import JobFolder


class Store:
    """A member can reach their own folder under `members`, and nothing else."""

    def __init__(self, head: Role) -> None:
        self._path, self.home = head.path, Home(head.path)
        self._owners = {order.parent.name: order.parent.parent.name for order in self._path.glob("orders/*/*/order")}

    def member_folder(self, member: str) -> Path:
        return self._path / "members" / identity("member", member)

    def spooled(self, letter: int) -> Path:
        """Where HTCondor puts the files of the job with that id."""
        return self._path / "spool" / str(letter % 10_000) / "0" / f"cluster{letter}.proc0.subproc0"

    def owner(self, job_id: str) -> str | None:
        return self._owners.get(_group(job_id))

    def add(self, member: str, job_id: str, order: Order, code: Shelf) -> None:
        folder = self._path / "orders" / member / _group(job_id)
        Shelf(folder).take(code)
        write_compressed(folder / "order", vars(order))
        self._owners[_group(job_id)] = member

    def order(self, job_id: str) -> Order:
        """Of that job or task alone."""
        return _read_order(self._order_folder(job_id) / "order").task(int(job_id.partition("_")[2] or 0))

    def shelf(self, job_id: str) -> Shelf:
        """All that its attempts have sent. It starts with the code."""
        shelf = Shelf(self._shelf_path(job_id))
        if "work" not in shelf.parts():
            shelf.take(Shelf(self._order_folder(job_id)))
        return shelf

    def timeline(self, job_id: str, attempt: int) -> EventLog:
        return EventLog(RunFolder(self._shelf_path(job_id)), attempt=attempt, writer=TIMELINE, strict=True)

    def folder(self, job_id: str) -> JobFolder:
        """For how its attempts ended, and its events."""
        return JobFolder.of(self.home, job_id)

    def unpack_events(self, job_id: str) -> None:
        """Into its `folder`. They come from a worker, and only plain files are taken."""
        shelf, folder = self.shelf(job_id), self.folder(job_id)
        folder.events.mkdir(exist_ok=True)
        files = {name: entry for name, entry in shelf.index("events").items() if name.count("/") == 1 and entry.pieces}
        unpack({name: entry for name, entry in files.items() if entry.link is None}, {}, shelf, folder.path)

    def stage(self, job_id: str, attempt: int) -> Path:
        """For what goes to the worker."""
        return self.folder(job_id).attempt(attempt) / "stage"

    def clear_stage(self, job_id: str, attempt: int) -> None:
        """The folder stays. Without it HTCondor fails to end the attempt, and waits for hours to try again."""
        for path in self.stage(job_id, attempt).glob("*"):
            if path.is_dir():
                shutil.rmtree(path, ignore_errors=True)
            else:
                path.unlink()

    def forget(self, job_ids: Sequence[str]) -> None:
        """All tasks of an array go together."""
        for job_id in job_ids:
            for path in (self._shelf_path(job_id), self.folder(job_id).path, self._order_folder(job_id)):
                shutil.rmtree(path, ignore_errors=True)
        for job_id in job_ids:
            self._owners.pop(_group(job_id), None)

    def _shelf_path(self, job_id: str) -> Path:
        return self.member_folder(self._known_owner(job_id)) / job_id

    def _order_folder(self, job_id: str) -> Path:
        return self._path / "orders" / self._known_owner(job_id) / _group(job_id)

    def _known_owner(self, job_id: str) -> str:
        if (member := self.owner(job_id)) is None:
            raise CumulusError("its files are gone from the pool's head")
        return member


def _group(job_id: str) -> str:
    return job_id.partition("_")[0]


@lru_cache(maxsize=16)
def _read_order(path: Path) -> Order:
    if not (fields := read_compressed(path)):
        raise CumulusError(f"{path} is missing.")
    return Order(**fields)
