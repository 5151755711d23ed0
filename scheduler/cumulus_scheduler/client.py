"""`CumulusClient`: submitting jobs and following them from Python."""

import inspect
import os
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar, overload

from cumulus.errors import InputError
from cumulus.storage.files import expand_home
from cumulus.storage.home import Home
from cumulus_scheduler.backends.registry import JobOptions, Settings, open_backend
from cumulus_scheduler.jobs.folder import FOLDER_DAMAGE, PARTS, JobFolder, Part, UnknownJobError
from cumulus_scheduler.jobs.lost_work import read_lost_work
from cumulus_scheduler.jobs.reports import JobReport, JobStatus, MemberReport, NodeReport
from cumulus_scheduler.jobs.results import Results, result_path
from cumulus_scheduler.jobs.spec import JobSpec
from cumulus_scheduler.submit.submission import Submission

P = ParamSpec("P")
R = TypeVar("R")


@dataclass(frozen=True)
class SubmittedJob:
    job_id: str
    """For an array, this stands for all its tasks."""
    task_ids: list[str]
    sizing: str
    estimate: dict[str, Any] | None
    simulated: bool


@dataclass(frozen=True)
class DryRun:
    files: list[str]
    size_bytes: int
    left_out: dict[str, str]
    """Files that were found but not taken, each with the reason."""
    tasks: int
    sizing: str
    estimate: dict[str, Any] | None
    placement: str
    simulated: bool


def _takes(model: Callable[P, object]) -> Callable[[Callable[..., R]], Callable[Concatenate[Any, P], R]]:
    """Show editors, type checkers and `help` the arguments of `model`, which are declared only there."""

    def decorate(method: Callable[..., R]) -> Callable[Concatenate[Any, P], R]:
        own = inspect.signature(method)
        parameters = [own.parameters["self"], *inspect.signature(model).parameters.values()]
        method.__signature__ = own.replace(parameters=parameters)  # type: ignore[attr-defined]
        return method

    return decorate


def _deadline(timeout: float | None) -> float:
    if timeout is not None and not (isinstance(timeout, int | float) and timeout >= 0):
        raise InputError("timeout", timeout, "is not a duration", "Give seconds, or None to wait for ever.")
    return time.monotonic() + (float("inf") if timeout is None else timeout)


class CumulusClient:
    """Talks to the backend that the settings select. An array's id stands for all its tasks."""

    def __init__(self, *, home: "str | os.PathLike[str] | None" = None) -> None:
        self.home = Home(expand_home(home).absolute()) if home else Home.locate()
        self.settings = Settings.load(self.home)
        self._backend = open_backend(self.home, self.settings)

    @property
    def poll_seconds(self) -> float:
        """How often it is polite to ask this backend about jobs."""
        return self._backend.poll_seconds()

    @property
    def api_key(self) -> str:
        """What the gateway asks of requests to jobs submitted from here: CUMULUS_API_KEY, or else the home's key."""
        from cumulus_scheduler.gateway.keys import api_key

        return api_key(self.home, os.environ)

    @_takes(JobOptions)
    def submit(self, script: object = None, **options: object) -> SubmittedJob:
        """Snapshot the code, size the job and queue it. Bad input raises InputError and queues nothing."""
        return self._enqueue(self._prepare(script, options))

    def rerun(self, job_id: str) -> SubmittedJob:
        """Queue a job or an array again from its start, with the code, options and variables that it had."""
        folders = [self.folder(report.job_id, parts=()) for report in self._tasks(job_id)]
        return self._enqueue(Submission.repeating(folders, self.home, self._backend))

    @_takes(JobOptions)
    def dry_run(self, script: object = None, **options: object) -> DryRun:
        """What `submit` would take along, ask for and do."""
        submission = self._prepare(script, options)
        first, bundle = submission.jobs[0], submission.bundle
        return DryRun(
            files=[str(file) for file in bundle.files],
            size_bytes=bundle.size_bytes,
            left_out={**bundle.left_out, **{str(name): "is used where it is" for name in bundle.links}},
            tasks=len(submission.jobs),
            sizing=first.sizing,
            estimate=first.estimate,
            placement=self._backend.preview(submission.jobs),
            simulated=first.simulated,
        )

    def get_status(self, job_id: str) -> JobStatus:
        return JobStatus.overall(report.status for report in self._tasks(job_id))

    def get_job(self, job_id: str) -> JobReport:
        """All that the queue knows of one job or task."""
        first, *others = self._tasks(job_id)
        if others:
            fix = f"Name one task, from {first.job_id} to {others[-1].job_id}."
            raise InputError("job", job_id, "is an array", fix)
        return self._with_lost_work(first)

    def list_jobs(
        self, job_id: str | None = None, *, ended_since: float = 0.0, lost_work: bool = True
    ) -> list[JobReport]:
        """Oldest first: all jobs but those that ended before `ended_since`, or else the tasks of one.

        `lost_work=False` leaves that field out, and so reads no timeline of a job that has restarted.
        """
        reports = self._backend.reports(ended_since=ended_since) if job_id is None else self._tasks(job_id)
        return list(map(self._with_lost_work, reports)) if lost_work else reports

    def wait_for_completion(self, job_id: str, timeout: float | None = None) -> JobStatus:
        """The final status. Raises TimeoutError after `timeout` seconds, and the job goes on."""
        deadline = _deadline(timeout)
        while not (status := self.get_status(job_id)).is_final:
            if (left := deadline - time.monotonic()) <= 0:
                raise TimeoutError(f"Job {job_id} is still {status} after {timeout:g} s.")
            time.sleep(min(left, self.poll_seconds))
        return status

    def wait_for_tunnel(self, job_id: str, timeout: float | None = None) -> str | None:
        """The job's URL, once it listens on its `service_port`. None if the job or `timeout` seconds end first."""
        from cumulus_scheduler.gateway.tunnels import tunnel_url

        deadline = _deadline(timeout)
        while True:
            has_ended = self.get_job(job_id).status.is_final
            url = tunnel_url(self.home, self.settings, self.folder(job_id, parts=()))
            if url or has_ended or (left := deadline - time.monotonic()) <= 0:
                return url
            time.sleep(min(left, self.poll_seconds))

    @overload
    def get_results(self, job_id: str, file: None = None) -> Results: ...

    @overload
    def get_results(self, job_id: str, file: "str | os.PathLike[str]") -> Path: ...

    def get_results(self, job_id: str, file: "str | os.PathLike[str] | None" = None) -> Results | Path:
        """The job's output and files so far, or the local path of one file."""
        report = self.get_job(job_id)
        folder = self.folder(report.job_id)
        return Results.read(folder, report.status) if file is None else result_path(folder, file)

    def cancel(self, job_id: str, *, wait: bool = True) -> JobStatus:
        """A running job is signalled, and killed after its grace time. One that has ended stays as it is."""
        self._backend.cancel([report.job_id for report in self._tasks(job_id)])
        return self.wait_for_completion(job_id) if wait else self.get_status(job_id)

    def hold(self, job_id: str) -> None:
        """Keep a job from starting. A running one is evicted first, unless it is not preemptible."""
        self._backend.hold(self._unfinished_ids(job_id), True)

    def release(self, job_id: str) -> None:
        self._backend.hold(self._unfinished_ids(job_id), False)

    def set_priority(self, job_id: str, priority: int) -> None:
        checked = JobSpec.validated({"script": "", "priority": priority}, "option").priority
        self._backend.set_priority(self._unfinished_ids(job_id), checked)

    def clean(self, older_than: str | float = "30d", *, dry_run: bool = False, force: bool = False) -> list[str]:
        """Delete the folders of jobs that ended that long ago, and return their ids. An array goes only as a whole.

        What MLflow lacks of them is sent first. If that fails the job stays, with a warning. `force` skips this.
        MLflow, the profile history and `storage` keep what they have.
        """
        from cumulus_scheduler.backends.cleanup import clean, cutoff_for

        return clean(self.home, self._backend, cutoff_for(older_than), dry_run=dry_run, force=force)

    def list_nodes(self) -> list[NodeReport]:
        return self._backend.nodes()

    def list_members(self) -> list[MemberReport]:
        """In a pool, what each member runs and waits for. Elsewhere it is empty."""
        return self._backend.members()

    def drain(self, *targets: str) -> None:
        """Evict the jobs of these GPUs or nodes, or of all, and start no more there."""
        self._backend.drain([str(target) for target in targets], True)

    def undrain(self, *targets: str) -> None:
        self._backend.drain([str(target) for target in targets], False)

    def folder(self, job_id: str, *, parts: Sequence[Part] = PARTS) -> JobFolder:
        """The job's folder on this machine. Where jobs write elsewhere, only `parts` are brought up to date."""
        return self._backend.fetch(job_id, parts)

    def _enqueue(self, submission: Submission) -> SubmittedJob:
        with submission.written(self.home):
            self._backend.enqueue(submission.jobs)
        first = submission.jobs[0]
        task_ids = [job.job_id for job in submission.jobs]
        return SubmittedJob(submission.job_id, task_ids, first.sizing, first.estimate, first.simulated)

    def _prepare(self, script: object, options: dict[str, object]) -> Submission:
        given = JobOptions.validated({"script": script, **options}, "option")
        return Submission.prepare(given, self.home, self.settings, self._backend)

    def _tasks(self, job_id: str) -> list[JobReport]:
        """Unlike `list_jobs`, this does not take None for all jobs."""
        if not (reports := self._backend.reports(JobFolder.of(self.home, job_id).run_id)):
            raise UnknownJobError.of(job_id)
        return reports

    def _with_lost_work(self, report: JobReport) -> JobReport:
        if report.attempt > 1:
            with suppress(FileNotFoundError, *FOLDER_DAMAGE):  # The queue's word on such a job is still wanted.
                return replace(report, lost_work=read_lost_work(self.folder(report.job_id, parts=["events"])))
        return report

    def _unfinished_ids(self, job_id: str) -> list[str]:
        if not (job_ids := [report.job_id for report in self._tasks(job_id) if not report.status.is_final]):
            raise InputError("job", job_id, "has ended", "Submit it again to run it again.")
        return job_ids
