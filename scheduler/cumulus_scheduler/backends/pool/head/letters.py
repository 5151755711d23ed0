"""Doing what members ask. A letter may be read again after a crash, so each of these is safe to repeat."""

import time
from contextlib import suppress
from dataclasses import replace

from cumulus.errors import CumulusError, InputError, suggest
from cumulus_scheduler.backends.local import changes
from cumulus_scheduler.backends.local.queue import Queue
from cumulus_scheduler.backends.pool.head.machines import Machines
from cumulus_scheduler.backends.pool.head.store import Store
from cumulus_scheduler.backends.pool.offer import check_amounts, checker
from cumulus_scheduler.backends.pool.order import Order
from cumulus_scheduler.backends.pool.packs import Shelf
from cumulus_scheduler.jobs.folder import FOLDER_DAMAGE, UnknownJobError
from cumulus_scheduler.jobs.job import Job, as_dict
from cumulus_scheduler.jobs.lifecycle import JobState, Transition
from cumulus_scheduler.jobs.spec import JobSpec
from cumulus_scheduler.placement.records import Request

KINDS = ("submit", "cancel", "hold", "set_priority", "forget", "drain", "greet")


class Letters:
    """Each public method is a kind of letter. It is given the sender, the letter's files and its fields."""

    def __init__(self, queue: Queue, store: Store, machines: Machines, keeper: str) -> None:
        self._queue, self._store, self._machines, self._keeper = queue, store, machines, keeper

    def submit(self, member: str, files: Shelf, order: dict[str, object]) -> None:
        given, now = checker(Order)(order), time.time()
        jobs = [_checked(given.job(index), now) for index in range(len(given.jobs))]
        first = jobs[0]
        ids = [f"{first.array_id}_{index}" for index in range(len(jobs))] if first.array_id else [first.job_id]
        self._store.folder(first.job_id)
        if [job.job_id for job in jobs] != ids or self._store.owner(first.job_id) not in (None, member):
            raise InputError("job", first.job_id, "is taken", "Submit it again.")
        self._own(member, [job_id for job_id in first.spec.after if self._store.owner(job_id)])
        if self._queue.row(first.job_id) is None:
            self._store.add(member, first.job_id, given, files)
            with self._queue.transaction():
                self._queue.add(jobs)

    def cancel(self, member: str, _: Shelf, job_ids: list[str]) -> None:
        changes.cancel(self._queue, self._own(member, job_ids), self.record_ending)

    def hold(self, member: str, _: Shelf, job_ids: list[str], held: bool) -> None:
        changes.hold(self._queue, self._own(member, job_ids), bool(held))

    def set_priority(self, member: str, _: Shelf, job_ids: list[str], priority: int) -> None:
        checked = JobSpec.validated({"script": "", "priority": priority}, "option").priority
        changes.set_priority(self._queue, self._own(member, job_ids), checked)

    def forget(self, member: str, _: Shelf, job_ids: list[str]) -> None:
        own = [job_id for job_id in job_ids if self._store.owner(job_id) == member]
        with self._queue.transaction():
            self._queue.remove(own)
        self._store.forget([job_id for job_id in own if not self._queue.reports(job_id.partition("_")[0])])

    def drain(self, member: str, _: Shelf, targets: list[str], drained: bool) -> None:
        if member != self._keeper:
            raise CumulusError("Only the pool's head may drain workers. On your own one, run `cumulus pool pause`.")
        names = self._machines.workers
        for target in targets:
            if target not in names:
                raise InputError("worker", target, "is not in the pool", suggest(target, names))
        before, chosen = set(self._queue.fact("drained")), set(targets or names)
        self._queue.set_fact("drained", sorted(before | chosen if drained else before - chosen))

    def greet(self, member: str, _: Shelf) -> None:
        """Its receipt tells one who joins that all works."""

    def record_ending(self, job_id: str, transition: Transition[JobState]) -> None:
        """Of a job that was waiting. If it never ran, its owner's machine records that."""
        if transition.state.attempt:
            with suppress(*FOLDER_DAMAGE):
                transition.recorded(self._store.timeline(job_id, transition.state.attempt))

    def _own(self, member: str, job_ids: list[str]) -> list[str]:
        for job_id in job_ids:
            if self._store.owner(job_id) != member:
                raise UnknownJobError.of(job_id)
        return job_ids


def _checked(job: Job, now: float) -> Job:
    """What the queue keeps of it. The time is the head's, since a laptop's clock may be wrong."""
    spec = job.spec
    kept = {name: getattr(spec, name) for name in ("priority", "preemptible", "max_concurrent", "after", "retries")}
    request = checker(Request)({**as_dict(job.request), "num_nodes": 1})
    checked = checker(JobSpec)({**kept, "gpu_count": request.gpu_count})
    check_amounts(
        request.vram_bytes, request.minimum_vram_bytes, request.sm_percent, request.cpu_milli, request.ram_bytes
    )
    return replace(
        job,
        name=str(job.name),
        spec=replace(spec, **{name: getattr(checked, name) for name in kept}),
        request=request,
        simulated=False,
        submitted_at=now,
    )
