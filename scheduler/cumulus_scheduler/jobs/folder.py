"""The layout of a job's folder."""

import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Literal, TypeVar

from cumulus.errors import CumulusError, InputError
from cumulus.storage.files import read_as, write_record
from cumulus.storage.home import Home
from cumulus.storage.run_folder import RunFolder
from cumulus.tracking.events import EventLog
from cumulus_scheduler.jobs.job import FORMAT_VERSION, Job

T = TypeVar("T")
Part = Literal["events", "logs", "artifacts", "work", "checkpoints"]
"""What grows in a job's folder while it runs."""

PARTS: tuple[Part, ...] = ("events", "logs", "artifacts", "work")
"""Its results."""
_ENVIRONMENT_VERSION = 1
FOLDER_DAMAGE = (CumulusError, PermissionError, NotADirectoryError, IsADirectoryError, FileExistsError)
"""These come of one job's folder and do not pass, as a full disk does. They must not hold up the other jobs."""
_JOB_ID = re.compile(r"[0-9a-f]{8}(_\d{1,5})?")


class UnknownJobError(InputError):
    @classmethod
    def of(cls, job_id: object) -> "UnknownJobError":
        return cls("job", job_id, "does not exist", "`cumulus jobs --all` lists the ids.")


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
        return self.first.path / "code"

    @property
    def first(self) -> "JobFolder":
        """That of its array's first task, or else this one."""
        array_id, is_task, _ = self.run_id.partition("_")
        return JobFolder(self.path.with_name(f"{array_id}_0")) if is_task else self

    @property
    def record(self) -> Path:
        """Written last."""
        return self.path / "job.json"

    @property
    def work(self) -> Path:
        """A copy of the code at first, in which the job runs, and kept across attempts."""
        return self.path / "work"

    def log(self, rank: int = 0) -> Path:
        return self.logs / f"rank-{rank}.log"

    def event_log(self, attempt: int = 0, writer: str = "scheduler", *, strict: bool = False) -> EventLog:
        return EventLog(self, attempt=attempt, writer=writer, strict=strict)

    def save(self, job: Job, environment: Mapping[str, str]) -> None:
        write_record(self.path / "environment.json", {"variables": dict(environment)}, _ENVIRONMENT_VERSION)
        write_record(self.record, *job.to_record())

    def job(self) -> Job:
        return self._read(self.record.name, Job.from_record, FORMAT_VERSION)

    def environment(self) -> dict[str, str]:
        """The submitter's variables, with `env` on top. This file is the one that holds the job's secrets."""
        return self._read("environment.json", lambda variables: dict(variables), _ENVIRONMENT_VERSION)

    def _read(self, name: str, build: Callable[..., T], version: int) -> T:
        if (record := read_as(build, self.path / name, version)) is None:
            raise CumulusError(f"{self.path / name} is missing. Submit the job again.")
        return record
