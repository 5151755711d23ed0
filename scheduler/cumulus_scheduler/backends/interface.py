"""What a backend is to the client."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Literal

from cumulus.storage.home import Home
from cumulus_scheduler.jobs.folder import JobFolder, Part
from cumulus_scheduler.jobs.job import Job
from cumulus_scheduler.jobs.reports import JobReport, MemberReport, NodeReport
from cumulus_scheduler.options import OptionSet

Feature = Literal["several nodes", "services", "daemon"]


class Backend(ABC):
    """The methods that change jobs take the ids of single jobs or tasks, and skip those that have ended."""

    title: ClassVar[str]
    """As in "Several nodes need Slurm"."""
    supports: ClassVar[frozenset[Feature]] = frozenset()
    options: ClassVar[type[OptionSet]] = OptionSet
    """Its own options for a job, which it finds in `Job.backend_options`."""
    sees_our_files: ClassVar[bool] = True
    """Whether jobs find this machine's programs and paths. If not, those are looked for where a job starts."""

    def __init__(self, home: Home) -> None:
        self._home = home

    def fetch(self, job_id: str, parts: Sequence[Part]) -> JobFolder:
        """The job's folder on this machine, with those parts as they are now. Override it if jobs write elsewhere."""
        return JobFolder.of(self._home, job_id)

    def setup_lines(self, options: Mapping[str, Any]) -> list[str]:
        """The shell lines that run before a job with these options, and so before its rehearsal."""
        return []

    def members(self) -> list[MemberReport]:
        """Everybody's use, where several people have one queue of ours."""
        return []

    @abstractmethod
    def describe(self) -> str:
        """Its present state in a few words, for `cumulus doctor`."""

    @abstractmethod
    def check(self, jobs: Sequence[Job]) -> None:
        """Raise InputError if these could never run here. Writes nothing."""

    @abstractmethod
    def preview(self, jobs: Sequence[Job]) -> str:
        """What would happen if they were submitted now. Writes nothing."""

    @abstractmethod
    def enqueue(self, jobs: Sequence[Job]) -> None:
        """Queue all or none. The first one's folder is written, and `jobs.arrays` writes the others on demand."""

    @abstractmethod
    def reports(self, job_id: str | None = None, *, ended_since: float = 0.0) -> list[JobReport]:
        """That job, that array's tasks, or all jobs, oldest first. Also sees to it that unfinished jobs move on."""

    @abstractmethod
    def poll_seconds(self) -> float:
        """How often one who waits should ask for `reports`."""

    @abstractmethod
    def cancel(self, job_ids: Sequence[str]) -> None: ...

    @abstractmethod
    def hold(self, job_ids: Sequence[str], held: bool) -> None: ...

    @abstractmethod
    def set_priority(self, job_ids: Sequence[str], priority: int) -> None: ...

    @abstractmethod
    def forget(self, job_ids: Sequence[str]) -> None:
        """Drop all that is kept of these ended jobs. Their folders on this machine are gone already."""

    @abstractmethod
    def nodes(self) -> list[NodeReport]: ...

    @abstractmethod
    def drain(self, targets: Sequence[str], drained: bool) -> None: ...
