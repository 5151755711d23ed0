"""The command line and the variables of each rank."""

import os
import socket
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import psutil

from cumulus.runs.attempt import Attempt
from cumulus.vram import STARTUP_FOLDER
from cumulus_scheduler.jobs.attempts import Launch
from cumulus_scheduler.jobs.folder import JobFolder
from cumulus_scheduler.jobs.job import Job
from cumulus_scheduler.supervision.devices import DEVICE_ORDER, UncertainGpuError, as_numbers

# A job submitted from inside a distributed run must not take itself for one of that run's ranks.
_RANK_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "GROUP_RANK", "NODE_RANK", "MLFLOW_RUN_ID")


@dataclass(frozen=True)
class Command:
    argv: list[str]
    environment: dict[str, str]
    rank: int = 0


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
        if name not in _RANK_VARIABLES and not name.startswith("TORCHELASTIC_")
    }
    environment.setdefault("PYTHONUNBUFFERED", "1")
    attempt = attempt_of(folder, job, launch)
    environment.update(
        attempt.to_environment(),
        CUMULUS_TASK_INDEX=str(job.task_index),
        CUMULUS_GPUS=",".join(launch.gpu_ids),
        CUDA_VISIBLE_DEVICES="" if job.simulated else ",".join(_visible_devices(attempt, launch, environment)),
        PWD=str(folder.work),
        PYTHONPATH=os.pathsep.join(filter(None, [str(STARTUP_FOLDER), environment.get("PYTHONPATH")])),
    )
    if environment["CUDA_VISIBLE_DEVICES"]:
        environment["CUDA_DEVICE_ORDER"] = DEVICE_ORDER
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


def rank_commands(job: Job, launch: Launch, python: str, environment: dict[str, str]) -> list[Command]:
    # "./" keeps a script whose name starts with a dash from being read as an option.
    argv = [python, f"./{job.spec.script}", *job.spec.args]
    count = job.spec.ranks_per_node
    if count * launch.num_nodes == 1:
        return [Command(argv, environment)]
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
        Command(argv, {**shared, "RANK": str(first + local), "LOCAL_RANK": str(local)}, first + local)
        for local in range(count)
    ]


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
