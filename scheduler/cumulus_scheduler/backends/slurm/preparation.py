"""What the login node does for a job, because compute nodes are often offline and homes have quotas."""

import hashlib
import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from cumulus.errors import InputError
from cumulus.process.background import outside_job
from cumulus.storage.files import expand_home
from cumulus.storage.home import Home
from cumulus.storage.locks import ProcessLock
from cumulus_scheduler.backends.slurm.ledger import LoginPlan
from cumulus_scheduler.backends.slurm.options import SlurmSettings
from cumulus_scheduler.environments.images import APPTAINERS
from cumulus_scheduler.environments.tools import run_tool
from cumulus_scheduler.jobs.attempts import AttemptFiles, Launch
from cumulus_scheduler.jobs.folder import JobFolder
from cumulus_scheduler.jobs.job import Job
from cumulus_scheduler.supervision.commands import Command
from cumulus_scheduler.supervision.containers import ContainerWorker, Worker

# The other SLURM_ variables describe an allocation that the submitter is in.
_CLIENT_VARIABLES = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT")


def plan_for(home: Home, settings: SlurmSettings) -> LoginPlan:
    environment = {
        name: value
        for name, value in outside_job().items()
        if name in _CLIENT_VARIABLES or not name.startswith(("SLURM_", "SLURMD_", "CUDA_VISIBLE_DEVICES"))
    }
    ours = SlurmSettings.among(vars(settings))
    return LoginPlan(settings=ours, environment={**environment, "CUMULUS_HOME": str(home.root)})


def move_to_scratch(home: Home, settings: SlurmSettings) -> None:
    """Make the home's job folders and its cache links into `slurm_scratch`. A folder that is in use stays."""
    for link, target in _scratch_links(home, settings):
        with suppress(OSError):  # `check_scratch` says what is wrong, and old jobs can be seen meanwhile.
            target.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            target.mkdir(mode=0o700, exist_ok=True)
            if home.create() and link.is_dir() and not link.is_symlink():
                link.rmdir()
            link.symlink_to(target)


def check_scratch(home: Home, settings: SlurmSettings) -> None:
    for link, target in _scratch_links(home, settings)[:1]:
        if not os.access(target, os.W_OK):
            raise InputError("slurm_scratch", settings.slurm_scratch, "cannot be written", "Choose a folder that can.")
        if link.resolve() != target.resolve():
            problem = f"is not where the earlier jobs are, which is {link.resolve()}"
            fix = f"Once they have ended, move their folders to {target} and remove {link}."
            raise InputError("slurm_scratch", settings.slurm_scratch, problem, fix)


def prepare(home: Home, folder: JobFolder, job: Job, plan: LoginPlan) -> LoginPlan:
    """Fetch the image and install the requirements. What the tools print goes to standard error."""
    if job.container_runtime in APPTAINERS and "://" in (job.spec.worker_image or ""):
        plan = replace(plan, image=str(_fetch_image(home, job)))
    if not job.spec.requirements:
        return plan
    job = replace(as_prepared(job, plan), simulated=True)  # A login node has no GPU to give a container.
    worker = ContainerWorker(folder, job, Launch(attempt=0)) if job.spec.worker_image else Worker(job)
    # The client may have been given another home than the environment's. Only a container mounts it by that name.
    cache = home.cache if job.spec.worker_image else home.cache.resolve()
    worker.cache = cache / worker.cache.relative_to(Home.locate().cache)
    result = AttemptFiles(folder, 0).path / "python.txt"
    for needed in (result.parent, folder.artifacts):
        needed.mkdir(parents=True, exist_ok=True)
    with worker:
        command = worker.wrap(
            Command(worker.installer(job.spec.requirements, result), folder.environment()), result.parent
        )
        run_tool(command.argv, result.parent, command.environment, "The job's requirements could not be installed:")
    # In a container the supervisor looks the environment up again, and finds it in the cache.
    return plan if job.spec.worker_image else replace(plan, python=result.read_text().strip())


def as_prepared(job: Job, plan: LoginPlan) -> Job:
    if plan.python:
        job = replace(job, python=plan.python, spec=replace(job.spec, requirements=[]))
    return replace(job, spec=replace(job.spec, worker_image=plan.image)) if plan.image else job


def _scratch_links(home: Home, settings: SlurmSettings) -> list[tuple[Path, Path]]:
    if not settings.slurm_scratch:
        return []
    scratch = expand_home(os.path.expandvars(settings.slurm_scratch))
    if "$" in str(scratch) or not scratch.is_absolute():
        raise InputError("slurm_scratch", settings.slurm_scratch, "names a variable that is not set", "Write it out.")
    return [(link, scratch / link.name) for link in (home.jobs, home.cache)]


def _fetch_image(home: Home, job: Job) -> Path:
    source = str(job.spec.worker_image)
    image = home.cache.resolve() / "images" / f"{hashlib.sha256(source.encode()).hexdigest()[:20]}.sif"
    with ProcessLock(image.with_suffix(".lock")):
        if not image.exists():
            partial = image.with_suffix(".partial")
            argv = [str(job.container_runtime), "build", "--force", str(partial), source]
            run_tool(argv, Path.cwd(), os.environ, f"The image {source} could not be fetched:")
            partial.replace(image)
    return image
