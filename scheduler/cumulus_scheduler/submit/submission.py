"""From a spec to job folders: everything that can be refused is, before anything is written."""

import os
import shutil
import sys
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from cumulus.errors import InputError
from cumulus.process.background import outside_job
from cumulus.storage.files import expand_home
from cumulus.storage.home import Home
from cumulus.tracking.source import git_tags
from cumulus.units import parse_size
from cumulus_scheduler.backends.interface import Backend
from cumulus_scheduler.backends.registry import JobOptions, admit
from cumulus_scheduler.environments.images import choose_runtime, resolve_mounts
from cumulus_scheduler.environments.requirements import read_requirements
from cumulus_scheduler.jobs.announcement import announced_git, write_folder
from cumulus_scheduler.jobs.arrays import list_tasks
from cumulus_scheduler.jobs.folder import JobFolder, UnknownJobError
from cumulus_scheduler.jobs.job import Job
from cumulus_scheduler.jobs.settings import SharedSettings
from cumulus_scheduler.jobs.spec import CONTROL_CHARACTER, swept_variables
from cumulus_scheduler.submit.bundling.code import Bundle, stored_bundle
from cumulus_scheduler.submit.configured import from_config
from cumulus_scheduler.submit.program import check_program, name_of, take_along
from cumulus_scheduler.submit.sizing import Sizing, fingerprint, remember, resized, size_job


@dataclass(frozen=True)
class Submission:
    """One job, or the tasks of one array."""

    job_id: str
    jobs: list[Job]
    bundle: Bundle
    env: dict[str, str]
    inherited: dict[str, str]
    git: dict[str, str]
    """The state of the project's repository, as MLflow's tags."""
    sizings: dict[str, Sizing] = field(default_factory=dict)

    @classmethod
    def prepare(cls, options: JobOptions, home: Home, settings: SharedSettings, backend: Backend) -> "Submission":
        spec, backend_options = admit(options, backend)
        is_here, runtime, image = backend.sees_our_files, None, spec.worker_image
        if is_here:
            runtime, image = choose_runtime(image, settings.container_runtime)
        spec, bundle = take_along(spec, parse_size("code_size_limit", settings.code_size_limit))
        setup = backend.setup_lines(backend_options)
        beside = (bundle.root / bundle.start / (bundle.script or "command")).parent
        mounts = [*(spec.data if image else ()), *spec.mounts]
        spec = replace(
            spec,
            after=_unfinished(spec.after, home, backend),
            requirements=read_requirements(spec.requirements, _find_requirements(spec.requirements_file, beside)),
            requirements_file=None,
            worker_image=image,
            mounts=resolve_mounts(mounts) if is_here else mounts,
            storage=_storage_url(spec.storage or settings.storage),
            model_architecture=_plain(spec.model_architecture),
            training_config=_plain(spec.training_config),
        )
        if spec.command and is_here and not (image or setup or spec.requirements):
            check_program(spec, bundle)
        name = spec.name or CONTROL_CHARACTER.sub("?", name_of(spec))
        job_id, code_digest, now = uuid.uuid4().hex[:8], bundle.digest(), time.time()
        rehearser = None
        if (settings.rehearse if spec.rehearse is None else spec.rehearse) and spec.gpu_count and spec.vram_gb is None:
            from cumulus_scheduler.submit.rehearser import Rehearser

            rehearser = Rehearser(bundle, home, settings, backend, setup)
        sizings: dict[str, Sizing] = {}
        fingerprints: dict[str, str] = {}
        jobs = []
        for index, (task, point) in enumerate(spec.tasks()):
            if (key := fingerprint(task, code_digest)) not in sizings:
                configured = from_config(task, bundle, home, has_setup=bool(setup))
                fingerprints[key] = fingerprint(task, code_digest + configured.outside_digest) if configured else key
                sizings[key] = size_job(task, fingerprints[key], home, rehearser, configured, code_digest)
            job = Job(
                job_id=f"{job_id}_{index}" if spec.is_array else job_id,
                name=f"{name}[{index}]" if spec.is_array else name,
                spec=replace(task, env={}),
                backend_options=backend_options,
                start_folder=str(bundle.start),
                project_root=str(bundle.root) if bundle.is_project else None,
                submitted_at=now,
                python=sys.executable,
                fingerprint=fingerprints[key],
                request=sizings[key].request,
                sizing=sizings[key].explanation,
                estimate=sizings[key].estimate,
                workload=sizings[key].workload,
                grace_seconds=settings.grace_seconds,
                simulated=bool(is_here and settings.simulated_gpus and spec.gpu_count),
                array_id=job_id if spec.is_array else None,
                task_index=index,
                env_names=sorted(task.env),
                container_runtime=runtime,
                container_options=settings.container_options if runtime else [],
                sweep_point=point,
            )
            jobs.append(job)
        backend.check(jobs)
        return cls(job_id, jobs, bundle, spec.env, outside_job(), git_tags(beside, bundle.sources.values()), sizings)

    @classmethod
    def repeating(cls, folders: list[JobFolder], home: Home, backend: Backend) -> "Submission":
        """Those jobs again from their start, with the code, the options and the variables that they had."""
        job_id, now, is_array, jobs = uuid.uuid4().hex[:8], time.time(), len(folders) > 1, []
        after = _unfinished([other for other in folders[0].job().spec.after if backend.reports(other)], home, backend)
        for index, earlier in enumerate(folder.job() for folder in folders):
            job = replace(
                earlier,
                job_id=f"{job_id}_{index}" if is_array else job_id,
                array_id=job_id if is_array else None,
                spec=replace(earlier.spec, after=after),
                submitted_at=now,
            )
            jobs.append(resized(job, home))
        backend.check(jobs)
        environment = folders[0].environment()
        given = {name: environment[name] for name in jobs[0].env_names if name not in jobs[0].sweep_point}
        return cls(job_id, jobs, stored_bundle(folders[0].code), given, environment, announced_git(folders[0]))

    @contextmanager
    def written(self, home: Home) -> Iterator[None]:
        """Write the first job's folder. It is removed again if the block, which queues the jobs, fails."""
        first, folder = self.jobs[0], JobFolder.of(home.create(), self.jobs[0].job_id)
        folder.path.mkdir(mode=0o700, parents=True)
        environment = {**self.inherited, "CUMULUS_HOME": str(home.root), **self.env}
        try:
            folder.submitting.touch()
            remember(home, self.sizings.items())
            self.bundle.copy_to(folder.code)
            write_folder(folder, first, environment | swept_variables(first.sweep_point), self.git)
            if len(self.jobs) > 1:
                list_tasks(folder, self.jobs)
            yield
        except Exception:
            # Not after Ctrl-C, which may come when the jobs are already queued. `cumulus clean` removes strays.
            for job in self.jobs:
                shutil.rmtree(JobFolder.of(home, job.job_id).path, ignore_errors=True)
            raise
        folder.submitting.unlink(missing_ok=True)


def _unfinished(job_ids: list[str], home: Home, backend: Backend) -> list[str]:
    """The jobs and tasks among these that have yet to succeed."""
    awaited = []
    for job_id in job_ids:
        if not (reports := backend.reports(JobFolder.of(home, job_id).run_id)):
            raise UnknownJobError.of(job_id)
        for report in reports:
            if report.status in ("failed", "cancelled"):
                raise InputError(
                    "after",
                    report.job_id,
                    f"has ended as {report.status}",
                    "Rerun it, and submit this one after the new job.",
                )
            awaited += [] if report.status.is_final else [report.job_id]
    return list(dict.fromkeys(awaited))


def _find_requirements(file: str | Path | None, folder: Path) -> Path | None:
    """Beside the script, as with all of a job's paths, or else where the user is."""
    if file is None:
        return None
    beside = folder / expand_home(file)
    return beside if beside.exists() else expand_home(file).absolute()


def _storage_url(storage: str | None) -> str | None:
    if not storage:
        return None
    from cumulus.storage.locations import Location

    location = Location.parse("storage", storage)
    if (path := location.local_path) is None:
        return storage
    nearest = next(folder for folder in (path, *path.parents) if os.access(folder, os.F_OK))
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise InputError("storage", storage, f"cannot be written, because of {nearest}", "Choose a folder that can.")
    return location.address


def _plain(hints: dict[str, object]) -> dict[str, object]:
    """Hints are stored as JSON, and people pass such things as `torch.bfloat16`."""
    storable = (str, int, float, list, dict, type(None))
    return {name: value if isinstance(value, storable) else str(value) for name, value in hints.items()}
