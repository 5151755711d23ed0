"""Where jobs run. A backend keeps the queue; everything about one job is in that job's folder."""

from collections.abc import Sequence
from typing import Protocol

from cumulus.home import Home
from cumulus_scheduler.jobs import Job
from cumulus_scheduler.reports import JobReport, NodeReport
from cumulus_scheduler.settings import Settings


class Backend(Protocol):
    """The methods that change jobs take the ids of single jobs or tasks, and skip those that have ended."""

    def check(self, jobs: Sequence[Job]) -> None:
        """Raise InputError if these could never run here. Writes nothing."""

    def preview(self, jobs: Sequence[Job]) -> str:
        """What would happen if they were submitted now. Writes nothing."""

    def enqueue(self, jobs: Sequence[Job]) -> None:
        """Queue all or none. Their folders are written."""

    def reports(self, job_id: str | None = None, *, ended_since: float = 0.0) -> list[JobReport]:
        """That job, that array's tasks, or all jobs, oldest first. Also sees to it that unfinished jobs move on."""

    def poll_seconds(self) -> float:
        """How often one who waits should ask for `reports`."""

    def cancel(self, job_ids: Sequence[str]) -> None: ...

    def hold(self, job_ids: Sequence[str], held: bool) -> None: ...

    def set_priority(self, job_ids: Sequence[str], priority: int) -> None: ...

    def forget(self, job_ids: Sequence[str]) -> None:
        """Drop ended jobs, whose folders are about to be removed."""

    def nodes(self) -> list[NodeReport]: ...

    def drain(self, targets: Sequence[str], drained: bool) -> None: ...


def open_backend(home: Home, settings: Settings) -> Backend:
    if settings.backend == "slurm":
        from cumulus_scheduler.backends.slurm.backend import SlurmBackend

        return SlurmBackend(home, settings)
    from cumulus_scheduler.backends.local.backend import LocalBackend

    return LocalBackend(home, settings)
