"""Keeping each member's boards up to date."""

import shutil
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import asdict
from pathlib import Path

from cumulus.storage.files import replacing
from cumulus_scheduler.backends.local.queue import Queue
from cumulus_scheduler.backends.pool.board import HISTORY, JOBS, POOL, JobsBoard, PoolBoard
from cumulus_scheduler.backends.pool.head.machines import Workstation
from cumulus_scheduler.backends.pool.head.store import Store
from cumulus_scheduler.backends.pool.packs import write_compressed
from cumulus_scheduler.jobs.reports import JobReport, MemberReport
from cumulus_scheduler.placement.records import Running


class Publisher:
    def __init__(self, queue: Queue, store: Store, history: Path) -> None:
        self._queue, self._store, self._history = queue, store, history
        self._changes = -1
        self._reports: dict[str | None, list[JobReport]] = {}
        self._written: dict[Path, object] = {}

    def publish(self, members: Collection[str], workers: Mapping[str, Workstation]) -> None:
        if self._changes != (changes := self._queue.changes):
            self._changes, self._reports = changes, defaultdict(list)
            for report in self._queue.reports():
                self._reports[self._store.owner(report.job_id)].append(report)
        running, receipts = self._queue.running(), self._queue.fact("receipts")
        on_node: dict[str, list[Running]] = defaultdict(list)
        for job in running:
            on_node[job.shares[0].node].append(job)
        pool = PoolBoard(
            nodes=[worker.report(on_node[name]) for name, worker in workers.items()],
            members=[self._use(member) for member in members],
            running_images=[name for name, worker in workers.items() if worker.offer.runs_images],
            history_bytes=self._history.stat().st_size if self._history.exists() else 0,
        )
        for member in members:
            folder = self._store.member_folder(member)
            if pool.history_bytes and self._is_new(folder / HISTORY, pool.history_bytes):
                with self._history.open("rb") as source, replacing(folder / HISTORY) as target:
                    shutil.copyfileobj(source, target)
                self._written[folder / HISTORY] = pool.history_bytes
            own = {letter: refusal for sender, letter, refusal in receipts if sender == member}
            jobs = JobsBoard(jobs=self._reports[member], receipts=own)
            if self._is_new(folder / POOL, pool):
                write_compressed(folder / POOL, asdict(pool))
                self._written[folder / POOL] = pool
            if self._is_new(folder / JOBS, jobs):
                write_compressed(folder / JOBS, {**vars(jobs), "jobs": list(map(vars, jobs.jobs))})
                self._written[folder / JOBS] = jobs

    def _is_new(self, path: Path, content: object) -> bool:
        return self._written.get(path) != content

    def _use(self, member: str) -> MemberReport:
        running = [report for report in self._reports[member] if report.status == "running"]
        return MemberReport(
            name=member,
            running=len(running),
            waiting=sum(report.status == "pending" for report in self._reports[member]),
            vram_bytes=sum((report.vram_bytes or 0) * len(report.gpus) for report in running),
        )
