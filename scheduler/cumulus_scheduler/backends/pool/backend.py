"""The member's side of the pool."""

import logging
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from cumulus.errors import CumulusError, InputError
from cumulus.process.background import start_detached
from cumulus.storage.home import Home
from cumulus.storage.locks import ProcessLock
from cumulus.tracking import outbox
from cumulus.units import format_duration
from cumulus_scheduler import placement
from cumulus_scheduler.backends.interface import Backend
from cumulus_scheduler.backends.pool import packs
from cumulus_scheduler.backends.pool.admission import check_size, check_travel
from cumulus_scheduler.backends.pool.condor import CondorError
from cumulus_scheduler.backends.pool.line import HeadLine, UnansweredError
from cumulus_scheduler.backends.pool.offer import as_node
from cumulus_scheduler.backends.pool.options import PoolSettings
from cumulus_scheduler.backends.pool.order import Order
from cumulus_scheduler.backends.pool.roles import Role
from cumulus_scheduler.jobs.arrays import write_task
from cumulus_scheduler.jobs.folder import JobFolder, Part
from cumulus_scheduler.jobs.job import Job
from cumulus_scheduler.jobs.reports import JobReport, MemberReport, NodeReport

_FRESH_SECONDS = 0.3
_NEWS_SECONDS = 2.5
"""A worker that has just joined is on the board after this long."""
TRACKED: tuple[Part, ...] = ("events", "logs", "artifacts")
"""What MLflow is sent, and so what comes back without being asked for."""

logger = logging.getLogger("cumulus")


def courier_lock(member: Role) -> ProcessLock:
    return ProcessLock(member.path / "courier.lock")


class PoolBackend(Backend):
    """While the head cannot be reached, it shows what it last saw, and says so."""

    title = "a pool"
    sees_our_files = False

    def __init__(self, home: Home, settings: PoolSettings) -> None:
        super().__init__(home)
        self._member, self._has_warned = Role(home, "member"), False

    @cached_property
    def _line(self) -> HeadLine:
        return HeadLine(self._member)

    def describe(self) -> str:
        self._line.refresh()
        return f"the pool at {self._line.terms.address}, with {len(self._line.pool().nodes)} workers"

    def check(self, jobs: Sequence[Job]) -> None:
        check_travel(jobs[0].spec)
        self._line.refresh()
        try:
            check_size(jobs, self._line.pool())
        except InputError:
            time.sleep(_NEWS_SECONDS)
            self._line.refresh()
            check_size(jobs, self._line.pool())

    def preview(self, jobs: Sequence[Job]) -> str:
        job, now = jobs[0], time.time()
        if job.spec.after:
            return f"It would wait for job {job.spec.after[0]}."
        board = self._line.pool()
        free = [
            as_node(
                replace(
                    node, gpus=[replace(gpu, foreign_bytes=gpu.foreign_bytes + gpu.reserved_bytes) for gpu in node.gpus]
                )
            )
            for node in board.nodes
            if not job.spec.worker_image or node.name in board.running_images
        ]
        waiting = [placement.Waiting(job.job_id, job.request, job.spec.priority, now)]
        if free and isinstance(decision := placement.schedule(free, [], waiting, now=now)[0], placement.Start):
            return f"It would start now, unless another job has the next turn. {decision.reason}"
        return "It would wait for room, or for its fair share of the pool."

    def enqueue(self, jobs: Sequence[Job]) -> None:
        first = JobFolder.of(self._home, jobs[0].job_id)
        with self._line.scratch() as letter:
            shelf = packs.Shelf(letter)
            code = packs.pack(first.path, lambda: packs.list_folders(first.path, ["code"]), {}, shelf)
            shelf.write_index("work", {f"work{name.removeprefix('code')}": entry for name, entry in code.items()})
            try:
                self._line.ask("submit", letter, order=vars(Order.of(jobs, first)))
            except UnansweredError as error:
                logger.warning("%s", error)
        self._call_courier()

    def reports(self, job_id: str | None = None, *, ended_since: float = 0.0) -> list[JobReport]:
        self._look()
        reports = self._line.jobs().jobs
        if job_id:
            reports = [report for report in reports if job_id in (report.job_id, report.array_id)]
        else:
            reports = [report for report in reports if (report.ended_at or ended_since) >= ended_since]
        if any(map(self.is_under_way, reports)):
            self._call_courier()
        return reports

    def is_under_way(self, report: JobReport) -> bool:
        """Whether more is to come of it, for MLflow. A job that another home submitted is that home's to ship."""
        folder = JobFolder.of(self._home, report.job_id)
        has_news = report.attempt or not report.status.is_final or folder.record.exists()
        return bool(has_news and _lacking(folder, TRACKED)) and folder.first.record.exists()

    def fetch(self, job_id: str, parts: Sequence[Part]) -> JobFolder:
        write_task(folder := JobFolder.of(self._home, job_id))
        if (lacking := _lacking(folder, parts)) and folder.record.exists():
            self._look()
            if report := next((report for report in self._line.jobs().jobs if report.job_id == job_id), None):
                try:
                    self.bring(report, lacking)
                except CondorError as error:
                    if report.status.is_final:  # Its results would seem to be all.
                        raise
                    self._warn(error)
        return folder

    def bring(self, report: JobReport, parts: Sequence[Part]) -> None:
        write_task(folder := JobFolder.of(self._home, report.job_id))
        if report.attempt:
            wanted = [*parts, "records"] if "events" in parts else parts
            self._line.fetch(folder, [part for part in packs.PARTS if part in wanted])
        if report.status.is_final:
            with ProcessLock(folder.path / "pool" / "ending.lock"):
                if not report.attempt and _lacking(folder, ["events"]) and "events" in parts:
                    folder.event_log().append(
                        "status", status=report.status.value, message=report.reason, time=report.ended_at
                    )
                for part in parts:
                    (folder.path / "pool" / f"{part}.whole").touch()
        if not _lacking(folder, TRACKED) or (not report.status.is_final and set(parts) >= set(TRACKED)):
            outbox.request(self._home, folder)

    def learn(self) -> None:
        self._line.learn()

    def poll_seconds(self) -> float:
        return 1.0

    def cancel(self, job_ids: Sequence[str]) -> None:
        self._line.ask("cancel", job_ids=list(job_ids))

    def hold(self, job_ids: Sequence[str], held: bool) -> None:
        self._line.ask("hold", job_ids=list(job_ids), held=held)

    def set_priority(self, job_ids: Sequence[str], priority: int) -> None:
        self._line.ask("set_priority", job_ids=list(job_ids), priority=priority)

    def forget(self, job_ids: Sequence[str]) -> None:
        self._line.ask("forget", job_ids=list(job_ids))

    def nodes(self) -> list[NodeReport]:
        self._look()
        return self._line.pool().nodes

    def members(self) -> list[MemberReport]:
        self._look()
        return self._line.pool().members

    def drain(self, targets: Sequence[str], drained: bool) -> None:
        self._line.ask("drain", targets=list(targets), drained=drained)

    def _look(self) -> None:
        if self._line.age_seconds() > _FRESH_SECONDS:
            try:
                self._line.refresh()
                self._has_warned = False
            except CondorError as error:
                self._warn(error)

    def _warn(self, error: CumulusError) -> None:
        if not self._has_warned:
            logger.warning("%s Until then, this is as it was %s ago.", error, format_duration(self._line.age_seconds()))
        self._has_warned = True

    def _call_courier(self) -> None:
        with ProcessLock(self._member.path / "starting.lock"):
            mark = self._member.path / "courier.started"
            is_starting = mark.exists() and 0 <= time.time() - mark.stat().st_mtime < 5
            if not (is_starting or courier_lock(self._member).is_held()):
                mark.touch()
                start_detached(f"{__package__}.courier", home=self._home, log=self._member.path / "courier.log")


def _lacking(folder: JobFolder, parts: Sequence[Part]) -> list[Part]:
    """Those that have not been fetched since the job ended."""
    return [part for part in parts if not (folder.path / "pool" / f"{part}.whole").exists()]
