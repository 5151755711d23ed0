"""What is said at submit on one machine: why a job can never run, and what the user asked for to no effect."""

import logging
import os
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import replace

from cumulus.errors import InputError
from cumulus_scheduler import placement
from cumulus_scheduler.backends.local.machine import Machine
from cumulus_scheduler.backends.local.options import LocalSettings
from cumulus_scheduler.jobs.job import Job
from cumulus_scheduler.jobs.settings import variable_for
from cumulus_scheduler.placement import Node

logger = logging.getLogger("cumulus")


def check_jobs(jobs: Sequence[Job], machine: Machine, settings: LocalSettings) -> None:
    node = machine.node(machine.gpus())
    left_out = " ".join(map(str, machine.left_out))
    for job in {job.request: job for job in jobs}.values():
        if job.request.gpu_count and not node.gpus:
            cause = machine.driver_problem or left_out or "Check allowed_gpus."
            problem = f"cannot be met: there is no GPU to use. {cause}"
            fix = "Set CUMULUS_SIMULATED_GPUS=24 to try Cumulus on the CPU, or gpu_count=0 for a CPU job."
            if shutil.which("sbatch"):
                fix += " To submit through Slurm, set CUMULUS_BACKEND=slurm."
            raise InputError("gpu_count", job.request.gpu_count, problem.rstrip("."), fix)
        if not node.could_host(job.request):
            raise _refusal(node, job, left_out if job.request.gpu_count else "")

    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    is_users_choice = visible and not (settings.allowed_gpus or os.environ.get("INSIDE_CUMULUS_JOB"))
    if is_users_choice and jobs[0].spec.gpu_count and len(str(visible).split(",")) < len(node.gpus):
        logger.warning("CUDA_VISIBLE_DEVICES does not keep jobs off the other GPUs. The setting allowed_gpus does.")


def check_variables(settings: LocalSettings, daemons: Mapping[str, object]) -> None:
    """A daemon keeps the variables that it started with, so one that is set later must not seem to hold."""
    for name, value in daemons.items():
        if (text := os.environ.get(variable_for(name))) and getattr(settings, name) != value:
            problem = f"does not reach the scheduler, which is running with {name} = {value!r}"
            fix = "Run `cumulus scheduler stop`, which leaves jobs running, and submit again."
            raise InputError(variable_for(name), text, problem, fix)


def _refusal(node: Node, job: Job, left_out: str) -> InputError:
    reason = f"{placement.refusal([node], job.request)} {left_out}".rstrip(". ")
    if node.could_host(replace(job.request, vram_bytes=None, minimum_vram_bytes=None)):
        fix = "Ask for less, or see with `cumulus predict --gpu` what would make it fit."
        return InputError("job", job.name, f"can never run here: it asks for {job.sizing}. {reason}", fix)
    return InputError("job", job.name, f"can never run here. {reason}", "`cumulus nodes` shows what there is.")
