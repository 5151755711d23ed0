"""The client's side of the local backend."""

import time
from collections.abc import Callable, Sequence
from functools import partial, wraps
from typing import Any, Concatenate, ParamSpec, TypeVar

from cumulus.errors import CumulusError, InputError, suggest
from cumulus.storage.home import Home
from cumulus_scheduler import placement
from cumulus_scheduler.backends.interface import Backend
from cumulus_scheduler.backends.local import changes
from cumulus_scheduler.backends.local.admission import check_jobs, check_variables
from cumulus_scheduler.backends.local.control import DAEMON_VERSION, DaemonControl
from cumulus_scheduler.backends.local.machine import Machine
from cumulus_scheduler.backends.local.options import LocalSettings
from cumulus_scheduler.backends.local.queue import Queue
from cumulus_scheduler.backends.local.stops import record_ending, send_stops
from cumulus_scheduler.jobs.arrays import write_task
from cumulus_scheduler.jobs.folder import JobFolder, Part
from cumulus_scheduler.jobs.job import Job
from cumulus_scheduler.jobs.reports import GpuReport, JobReport, NodeReport
from cumulus_scheduler.jobs.spare import Spare
from cumulus_scheduler.placement import Evict, Start, Waiting

P = ParamSpec("P")
R = TypeVar("R")


def _even_on_a_full_disk(method: Callable[Concatenate[Any, P], R]) -> Callable[Concatenate[Any, P], R]:
    @wraps(method)
    def insisting(backend: Any, /, *arguments: P.args, **options: P.kwargs) -> R:
        return Spare(backend._home).insist(lambda: method(backend, *arguments, **options))

    return insisting


class LocalBackend(Backend):
    """Opens the queue for each call, so one client can serve many threads."""

    title = "one machine"
    supports = frozenset({"services", "daemon"})

    def __init__(self, home: Home, settings: LocalSettings) -> None:
        super().__init__(home)
        self._settings, self._daemon = settings, DaemonControl(home)

    def fetch(self, job_id: str, parts: Sequence[Part]) -> JobFolder:
        if write_task(folder := JobFolder.of(self._home, job_id)):
            with Queue(self._home) as queue:
                row = queue.row(job_id)
            if row is not None and row["ended_at"]:
                folder.event_log().append("status", status=row["status"], message=row["reason"], time=row["ended_at"])
        return folder

    def describe(self) -> str:
        pid = self._daemon.pid()
        return "not running; it starts with the first job" if pid is None else f"running, as process {pid}"

    def check(self, jobs: Sequence[Job]) -> None:
        check_jobs(jobs, Machine(self._home, self._settings, self._settings.simulated_gpus), self._settings)

    def preview(self, jobs: Sequence[Job]) -> str:
        job, now = jobs[0], time.time()
        if job.spec.after:
            return f"It would wait for job {job.spec.after[0]}."
        with Queue(self._home) as queue:
            machine = Machine(self._home, self._settings, self._settings.simulated_gpus)
            waiting = [*queue.waiting()[0], Waiting(job.job_id, job.request, job.spec.priority, now)]
            nodes = [machine.node(machine.gpus(), queue.fact("drained"), shared=True)]
            decisions = placement.schedule(nodes, queue.running(), waiting, now=now, past=queue.past_requests())
        if victims := [item.job_id for item in decisions if isinstance(item, Evict) and item.for_job_id == job.job_id]:
            return f"It would evict {', '.join(victims)}, and then start."
        decision = next(item for item in decisions if item.job_id == job.job_id)
        return f"It would {'start now' if isinstance(decision, Start) else 'wait'}. {decision.reason}"

    def enqueue(self, jobs: Sequence[Job]) -> None:
        with Queue(self._home) as queue:
            pid, needed = self._daemon.start(), DAEMON_VERSION if len(jobs) > 1 else jobs[0].to_record()[1]
            its_pid, its_version = queue.fact("daemon") or (None, 1)
            if needed > (its_version if its_pid == pid else 1):  # It has been running since before an upgrade.
                self._daemon.stop()
                self._daemon.start()
            check_variables(self._settings, dict(queue.fact("settings")))
            with queue.transaction():
                current = self._simulated_gpus(queue)
                if current != self._settings.simulated_gpus and jobs[0].request.gpu_count:
                    kind = f"simulated GPUs ({','.join(f'{size:g}' for size in current)})" if current else "real GPUs"
                    raise CumulusError(
                        f"Unfinished jobs in {self._home.root} use {kind}, and CUMULUS_SIMULATED_GPUS now says "
                        "otherwise. Set it to match, let them finish, or use another CUMULUS_HOME."
                    )
                queue.set_fact("simulated_gpus", current)
                queue.add(jobs)
        self._daemon.wake()

    @_even_on_a_full_disk
    def reports(self, job_id: str | None = None, *, ended_since: float = 0.0) -> list[JobReport]:
        with Queue(self._home) as queue:
            reports = queue.reports(job_id, ended_since=ended_since)
        if not all(report.status.is_final for report in reports):
            self._daemon.start()
        return reports

    def poll_seconds(self) -> float:
        return 0.1

    @_even_on_a_full_disk
    def cancel(self, job_ids: Sequence[str]) -> None:
        with Queue(self._home) as queue:
            changes.cancel(queue, job_ids, partial(record_ending, self._home))
            send_stops(self._home, queue)
        self._nudge()

    @_even_on_a_full_disk
    def hold(self, job_ids: Sequence[str], held: bool) -> None:
        with Queue(self._home) as queue:
            changes.hold(queue, job_ids, held)
        self._nudge()

    def set_priority(self, job_ids: Sequence[str], priority: int) -> None:
        with Queue(self._home) as queue:
            changes.set_priority(queue, job_ids, priority)
        self._nudge()

    @_even_on_a_full_disk
    def forget(self, job_ids: Sequence[str]) -> None:
        with Queue(self._home) as queue, queue.transaction():
            queue.remove(job_ids)

    def nodes(self) -> list[NodeReport]:
        with Queue(self._home) as queue:
            machine = Machine(self._home, self._settings, self._simulated_gpus(queue))
            running, drained = queue.running(), queue.fact("drained")
        gpus = []
        for gpu in machine.gpus():
            shares = {
                job.job_id: share.vram_bytes[share.gpu_ids.index(gpu.id)]
                for job in running
                for share in job.shares
                if gpu.id in share.gpu_ids
            }
            owner_is_back = self._settings.yield_to_owner and gpu.has_outsider
            report = GpuReport(
                id=gpu.id,
                index=gpu.index,
                model=gpu.model,
                memory_bytes=gpu.memory_bytes,
                reserved_bytes=sum(shares.values()),
                foreign_bytes=gpu.foreign_bytes,
                used_bytes=gpu.used_bytes,
                unavailable="drained" if gpu.id in drained else "in use by its owner" if owner_is_back else None,
                job_ids=list(shares),
                is_exclusive=gpu.is_exclusive,
            )
            gpus.append(report)
        return [
            NodeReport(
                name=machine.name,
                cpus=machine.cpus,
                ram_bytes=machine.ram_bytes,
                gpus=gpus,
                simulated=bool(machine.simulated_gpus),
                left_out=[str(gpu) for gpu in machine.left_out],
            )
        ]

    def drain(self, targets: Sequence[str], drained: bool) -> None:
        (node,) = self.nodes()
        names = {node.name: [gpu.id for gpu in node.gpus]}
        names.update({name: [gpu.id] for gpu in node.gpus for name in (gpu.id, str(gpu.index))})
        for target in targets:
            if target not in names:
                raise InputError("GPU or node", target, "is not here", suggest(target, names))
        chosen = {gpu_id for target in targets or [node.name] for gpu_id in names[target]}
        with Queue(self._home) as queue, queue.transaction():
            before = set(queue.fact("drained"))
            queue.set_fact("drained", sorted(before | chosen if drained else before - chosen))
        self._nudge()

    def _simulated_gpus(self, queue: Queue) -> list[float]:
        """The queue remembers them, so its jobs do not depend on which shell happens to restart the daemon."""
        return queue.fact("simulated_gpus") if queue.has_unfinished_gpu_jobs() else self._settings.simulated_gpus

    def _nudge(self) -> None:
        self._daemon.start()
        self._daemon.wake()
