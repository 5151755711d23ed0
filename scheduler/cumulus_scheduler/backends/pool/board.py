"""What the head keeps ready for each member to fetch."""

from dataclasses import dataclass, field

from cumulus_scheduler.jobs.reports import JobReport, MemberReport, NodeReport

JOBS, POOL, HISTORY = "jobs", "pool", "history.jsonl"
"""Files in the member's folder. Beside them is a shelf for each job, named by its id."""
TIMELINE = "pool"
"""The writer of the head's own events."""


@dataclass(frozen=True, kw_only=True)
class JobsBoard:
    """Of one member, and for nobody else to see."""

    jobs: list[JobReport] = field(default_factory=list)
    receipts: dict[str, str | None] = field(default_factory=dict)
    """For each of their latest letters, why it was refused, if it was."""


@dataclass(frozen=True, kw_only=True)
class PoolBoard:
    nodes: list[NodeReport] = field(default_factory=list)
    members: list[MemberReport] = field(default_factory=list)
    running_images: list[str] = field(default_factory=list)
    """The nodes that have a container runtime."""
    history_bytes: int = 0
