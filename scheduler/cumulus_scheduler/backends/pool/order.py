"""What travels of a submission, beside its code."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from cumulus.tracking.destination import Destination
from cumulus.tracking.mlflow_store import is_served
from cumulus_scheduler.backends.pool.packs import read_compressed
from cumulus_scheduler.jobs.folder import JobFolder
from cumulus_scheduler.jobs.job import Job

ASSIGNMENT = "assignment"
"""The file in which a worker gets one job's order, with the terms of its attempt."""
TOLD_TO_LEAVE = "was told to leave its worker"
"""For an eviction that the head began, and of which it then gives the cause in place of this."""


@dataclass(frozen=True, kw_only=True)
class Order:
    """One job, or the tasks of one array."""

    jobs: list[dict[str, Any]]
    environment: dict[str, str] = field(repr=False)
    """Only the variables that were given with `env`."""
    destination: dict[str, Any] = field(repr=False)
    """Without MLflow's credentials, since it is the submitter's machine that ships the run."""
    data: list[str] = field(default_factory=list)
    """The paths that it expects on the worker."""

    @classmethod
    def of(cls, jobs: Sequence[Job], first: JobFolder) -> "Order":
        environment, destination = first.environment(), Destination.load(first)
        assert destination is not None
        uri = destination.uri if is_served(destination.uri or "") else None
        return cls(
            jobs=[job.to_record()[0] for job in jobs],
            environment={name: environment[name] for name in jobs[0].env_names},
            destination=vars(replace(destination, uri=uri, access={})),
            data=jobs[0].spec.data,
        )

    def job(self, index: int = 0) -> Job:
        return Job.from_record(**self.jobs[index])

    def task(self, index: int) -> "Order":
        return replace(self, jobs=[self.jobs[index]])


def assigned_job(assignment: Path) -> str:
    return Order(**read_compressed(assignment)["order"]).job().job_id


def evicted_by(worker: str, why: str) -> str:
    return f"Evicted: {worker} {why}"
