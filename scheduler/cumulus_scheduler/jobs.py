"""A submitted job as it is stored, and the layout of its folder."""

import re
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from cumulus.errors import CumulusError, InputError
from cumulus.files import read_as, write_record
from cumulus.home import Home
from cumulus.run_folder import RunFolder
from cumulus.tracking.events import EventLog
from cumulus_scheduler.placement.records import Request
from cumulus_scheduler.spec import JobSpec

T = TypeVar("T")

FORMAT_VERSION = 1
FOLDER_DAMAGE = (CumulusError, PermissionError, NotADirectoryError, IsADirectoryError, FileExistsError)
"""These come of one job's folder and do not pass, as a full disk does. They must not hold up the other jobs."""
_JOB_ID = re.compile(r"[0-9a-f]{8}(_\d{1,5})?")


class UnknownJobError(InputError):
    @classmethod
    def of(cls, job_id: object) -> "UnknownJobError":
        return cls("job", job_id, "does not exist", "`cumulus jobs --all` lists the ids.")


@dataclass(frozen=True, kw_only=True)
class Job:
    """Written once, at submit. What changes afterwards is the backend's to keep."""

    job_id: str
    name: str
    spec: JobSpec
    """With `script` relative to the code snapshot, `requirements` complete, and `env` emptied."""
    submitted_at: float
    python: str
    fingerprint: str
    request: Request
    sizing: str
    """How the GPU memory in `request` was arrived at."""
    estimate: dict[str, Any] | None = None
    workload: dict[str, Any] | None = None
    grace_seconds: float
    simulated: bool = False
    env_names: list[str] = field(default_factory=list)
    """The variables that were given in `env` or swept, and not just inherited."""
    container_runtime: str | None = None
    container_options: list[str] = field(default_factory=list)
    array_id: str | None = None
    task_index: int = 0
    sweep_point: dict[str, str] = field(default_factory=dict)

    @property
    def storage_url(self) -> str | None:
        return self.spec.storage and f"{self.spec.storage.rstrip('/')}/{self.job_id}"


def request_from_dict(values: Mapping[str, Any]) -> Request:
    return Request(**{**values, "gpu_models": tuple(values["gpu_models"])})


def _job(spec: dict[str, Any], request: dict[str, Any], **others: Any) -> Job:
    return Job(spec=JobSpec(**spec), request=request_from_dict(request), **others)


class JobFolder(RunFolder):
    @classmethod
    def of(cls, home: Home, job_id: str) -> "JobFolder":
        if not isinstance(job_id, str) or not _JOB_ID.fullmatch(job_id):
            raise UnknownJobError.of(job_id)
        return cls(home.jobs / job_id)

    @classmethod
    def all(cls, home: Home) -> list["JobFolder"]:
        return [cls(path) for path in sorted(home.jobs.glob("*")) if _JOB_ID.fullmatch(path.name)]

    def is_abandoned(self, before: float) -> bool:
        """Whether its submit began before that time and never ended. Another backend's waiting job is not."""
        is_unfinished = self.submitting.exists() or not self.code.exists()
        return is_unfinished and not self.attempt(1).exists() and self.path.stat().st_mtime < before

    @property
    def submitting(self) -> Path:
        """Exists until a backend has the job, or all of its array."""
        return self.code.with_name("submitting")

    @property
    def code(self) -> Path:
        """The snapshot taken at submit, never changed. The tasks of an array share the first one's."""
        array_id, is_task, _ = self.run_id.partition("_")
        return (self.path.with_name(f"{array_id}_0") if is_task else self.path) / "code"

    @property
    def work(self) -> Path:
        """The script's working folder: a copy of the code at first, and kept across attempts."""
        return self.path / "work"

    def log(self, rank: int = 0) -> Path:
        return self.logs / f"rank-{rank}.log"

    def event_log(self, attempt: int = 0, writer: str = "scheduler", *, strict: bool = False) -> EventLog:
        return EventLog(self, attempt=attempt, writer=writer, strict=strict)

    def save(self, job: Job, environment: Mapping[str, str]) -> None:
        write_record(self.path / "environment.json", {"variables": dict(environment)}, FORMAT_VERSION)
        # `rehearse` has done its work, and a daemon that an earlier release started could not read it.
        spec = {name: value for name, value in vars(job.spec).items() if name != "rehearse"}
        record = {**vars(job), "spec": spec, "request": asdict(job.request)}
        write_record(self.path / "job.json", record, FORMAT_VERSION)

    def job(self) -> Job:
        return self._read("job.json", _job)

    def environment(self) -> dict[str, str]:
        """The submitter's variables, with `env` on top. This file is the one that holds the job's secrets."""
        return self._read("environment.json", lambda variables: dict(variables))

    def _read(self, name: str, build: Callable[..., T]) -> T:
        if (record := read_as(build, self.path / name, FORMAT_VERSION)) is None:
            raise CumulusError(f"{self.path / name} is missing. Submit the job again.")
        return record
