"""What the client tells of jobs and machines."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import Enum

SIMULATED_NOTICE = "GPUs are simulated: jobs run on the CPU, and no GPU memory is measured."


class JobStatus(str, Enum):
    PENDING = "pending"
    RUNNING = "running"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    CANCELLED = "cancelled"

    def __str__(self) -> str:
        return self.value

    @property
    def is_final(self) -> bool:
        return self not in (JobStatus.PENDING, JobStatus.RUNNING)

    @classmethod
    def overall(cls, tasks: Iterable["JobStatus"]) -> "JobStatus":
        """An array is unfinished while any task is, and has succeeded only if all have."""
        present = set(tasks)
        return next(
            (status for status in (cls.RUNNING, cls.PENDING, cls.FAILED, cls.CANCELLED) if status in present),
            cls.SUCCEEDED,
        )


@dataclass(frozen=True, kw_only=True)
class LostWork:
    """The attempts after which a job restarted with nothing to resume from."""

    attempts: list[int]
    seconds: float
    """How long they took. The loss is smaller if the script resumes from files of its own."""
    summary: str
    remedy: str
    """What would have kept the work."""


@dataclass(frozen=True, kw_only=True)
class JobReport:
    """Times are seconds since the epoch."""

    job_id: str
    name: str
    status: JobStatus
    reason: str
    """Why it waits, where it runs or how it ended."""
    priority: int
    submitted_at: float
    started_at: float | None = None
    """Of the latest attempt."""
    ended_at: float | None = None
    attempt: int = 0
    evictions: int = 0
    held: bool = False
    exit_code: int | None = None
    nodes: list[str] = field(default_factory=list)
    gpus: list[str] = field(default_factory=list)
    vram_bytes: int | None = None
    """Reserved on each GPU, or asked for while it waits. None stands for whole GPUs."""
    simulated: bool = False
    array_id: str | None = None
    lost_work: LostWork | None = None


@dataclass(frozen=True, kw_only=True)
class MemberReport:
    """One person's use of a pool."""

    name: str
    running: int = 0
    waiting: int = 0
    vram_bytes: int = 0
    """Reserved by those that run, on all GPUs together."""


@dataclass(frozen=True, kw_only=True)
class GpuReport:
    id: str
    index: int
    model: str
    memory_bytes: int | None
    reserved_bytes: int = 0
    """By this user's jobs."""
    foreign_bytes: int = 0
    """Used or reserved by others."""
    used_bytes: int | None = None
    """By anyone, as the driver reports it. None where that cannot be read."""
    unavailable: str | None = None
    """Why no job may start here."""
    job_ids: list[str] = field(default_factory=list)
    is_exclusive: bool = False
    """Whether it admits one process at a time, so that any job takes all of it."""


@dataclass(frozen=True, kw_only=True)
class NodeReport:
    name: str
    cpus: int
    ram_bytes: int
    gpus: list[GpuReport]
    simulated: bool = False
    left_out: list[str] = field(default_factory=list)
    """For each further GPU, which no job can have, the reason and the fix."""
