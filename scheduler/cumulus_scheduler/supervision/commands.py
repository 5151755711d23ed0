"""The command line and the variables of each rank."""

import math
import os
import socket
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import psutil

from cumulus.runs.attempt import Attempt
from cumulus.storage.home import Home
from cumulus.vram import STARTUP_FOLDER
from cumulus_scheduler.jobs.attempts import Launch
from cumulus_scheduler.jobs.folder import JobFolder
from cumulus_scheduler.jobs.job import Job
from cumulus_scheduler.jobs.spec import JobSpec
from cumulus_scheduler.supervision.devices import DEVICE_ORDER, UncertainGpuError, as_numbers

# A job submitted from inside a distributed run must not take itself for one of that run's ranks.
_RANK_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "GROUP_RANK", "NODE_RANK", "MLFLOW_RUN_ID")


@dataclass(frozen=True)
class Command:
    argv: list[str]
    environment: dict[str, str]
    rank: int = 0
    interpreter: str | None = None
    """The job's Python, where that may not be the first word."""

    @property
    def python(self) -> str:
        return self.interpreter or self.argv[0]


def attempt_of(folder: JobFolder, job: Job, launch: Launch) -> Attempt:
    limit, estimate = launch.share_bytes if launch.is_capped else None, job.estimate
    return Attempt(
        folder=folder,
        number=launch.attempt,
        checkpoint_url=f"{job.storage_url}/checkpoints" if job.storage_url else str(folder.checkpoints),
        grace_seconds=job.grace_seconds,
        vram_limit_bytes=limit,
        promised_reserved_bytes=estimate["reserved_bytes"]
        if limit and estimate and estimate["device_bytes"] <= limit
        else None,
        fingerprint=job.fingerprint,
    )


def job_environment(folder: JobFolder, job: Job, launch: Launch) -> dict[str, str]:
    """What all of an attempt's processes on this node have."""
    environment = {
        name: value
        for name, value in folder.environment().items()
        if name not in _RANK_VARIABLES
        and not name.startswith(("TORCHELASTIC_", "PET_", "CUMULUS_IS_COMMAND", "CUMULUS_SNAPSHOT_OF"))
    }
    environment.setdefault("PYTHONUNBUFFERED", "1")
    attempt = attempt_of(folder, job, launch)
    environment.update(
        attempt.to_environment(),
        CUMULUS_ATTACH="1" if job.spec.preemptible and job.spec.attach else "",
        CUMULUS_SUPERVISOR=str(os.getpid()),
        CUMULUS_TASK_INDEX=str(job.task_index),
        CUMULUS_GPUS=",".join(launch.gpu_ids),
        CUDA_VISIBLE_DEVICES="" if job.simulated else ",".join(_visible_devices(attempt, launch, environment)),
        PWD=str(folder.work / job.start_folder),
        PYTHONPATH=_joined(STARTUP_FOLDER, environment.get("PYTHONPATH")),
    )
    if environment["CUDA_VISIBLE_DEVICES"]:
        environment["CUDA_DEVICE_ORDER"] = DEVICE_ORDER
    if job.project_root:
        environment["CUMULUS_SNAPSHOT_OF"] = job.project_root
    if job.spec.sm_percent:
        environment["CUDA_MPS_ACTIVE_THREAD_PERCENTAGE"] = str(job.spec.sm_percent)
    return environment


def _visible_devices(attempt: Attempt, launch: Launch, environment: Mapping[str, str]) -> list[str]:
    """Numbers, since some programs take nothing else. But a UUID is better than a number that may be another GPU's."""
    try:
        numbers = as_numbers(launch.gpu_ids)
        if numbers == launch.gpu_ids or not is_mps_running(environment):
            return numbers
        doubt = "MPS is running, and may number the GPUs in its own way."
    except UncertainGpuError as error:
        doubt = str(error)
    attempt.events.note(f"CUDA_VISIBLE_DEVICES has UUIDs, because numbers could mean other GPUs. {doubt}")
    return launch.gpu_ids


def search_paths(spec: JobSpec, python: str, environment: Mapping[str, str]) -> dict[str, str]:
    """So that whatever a command starts finds the programs and the packages of the job's Python."""
    prefix, paths = Path(python).parent.parent, {}
    # A console script of the submitter's names the submitter's Python, which lacks the job's requirements.
    if spec.command and prefix.resolve().is_relative_to(Home.locate().cache.resolve()):
        paths["PYTHONPATH"] = _joined(environment.get("PYTHONPATH"), *prefix.glob("lib/*/site-packages"))
    if spec.command and not spec.worker_image:
        paths["PATH"] = _joined(Path(python).parent, Path(sys.executable).parent, *os.get_exec_path(environment))
    return paths


def launcher_variables(gpu_count: int, launch: Launch) -> dict[str, str]:
    """What a command needs to start its own ranks. torchrun takes the defaults of its flags from PET_*."""
    meeting = {
        "MASTER_ADDR": launch.master_address,
        "MASTER_PORT": str(launch.master_port or free_port()),
        "NODE_RANK": str(launch.node_rank),
    }
    shape = {"NNODES": str(launch.num_nodes), "NPROC_PER_NODE": str(max(1, gpu_count))}
    return {**meeting, **{f"PET_{name}": value for name, value in (meeting | shape).items()}}


def rank_commands(job: Job, launch: Launch, python: str, environment: dict[str, str]) -> list[Command]:
    argv, environment = job.spec.argv(python), environment | search_paths(job.spec, python, environment)
    if job.spec.command:
        told = launcher_variables(job.spec.gpu_count, launch) if job.spec.starts_own_ranks else {}
        if not told and job.spec.total_gpus <= 1 and launch.num_nodes == 1:
            told = {"PET_MASTER_PORT": str(free_port())}  # A Python program may run a launcher all the same.
        told["CUMULUS_IS_COMMAND"] = "1"
        environment = {"TORCH_ELASTIC_SHUTDOWN_TIMEOUT": str(math.ceil(job.grace_seconds)), **environment, **told}
    if job.spec.starts_own_ranks:
        return [Command(argv, environment, launch.node_rank, python)]
    count = job.spec.ranks_per_node
    if count * launch.num_nodes == 1:
        return [Command(argv, environment, 0, python)]
    shared = {
        "OMP_NUM_THREADS": "1",
        **environment,
        "MASTER_ADDR": launch.master_address,
        "MASTER_PORT": str(launch.master_port or free_port()),
        "WORLD_SIZE": str(count * launch.num_nodes),
        "LOCAL_WORLD_SIZE": str(count),
        "GROUP_RANK": str(launch.node_rank),
        "NODE_RANK": str(launch.node_rank),
        "TORCHELASTIC_RUN_ID": job.job_id,
        "TORCHELASTIC_RESTART_COUNT": str(launch.attempt - 1),
    }
    first = launch.node_rank * count
    return [
        Command(argv, {**shared, "RANK": str(first + local), "LOCAL_RANK": str(local)}, first + local, python)
        for local in range(count)
    ]


def _joined(*entries: Path | str | None) -> str:
    return os.pathsep.join(dict.fromkeys(str(entry) for entry in entries if entry))


def mps_folder(environment: Mapping[str, str]) -> Path:
    return Path(environment.get("CUDA_MPS_PIPE_DIRECTORY", "/tmp/nvidia-mps"))


def is_mps_running(environment: Mapping[str, str]) -> bool:
    """Without its daemon, CUDA ignores the MPS variables and says nothing."""
    pid_file = mps_folder(environment) / "nvidia-cuda-mps-control.pid"
    try:
        return psutil.pid_exists(int(pid_file.read_text()))
    except (OSError, ValueError):
        return False


def free_port(wanted: int = 0) -> int:
    """Any port that is free now, or the `wanted` one. Raises OSError if that is not."""
    with socket.create_server(("127.0.0.1", wanted)) as probe:
        return int(probe.getsockname()[1])
