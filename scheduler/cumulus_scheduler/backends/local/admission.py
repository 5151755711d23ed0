"""What is said at submit on one machine: why a job can never run, and what the user asked for to no effect."""

import logging
import os
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import fields, replace

from cumulus.errors import InputError
from cumulus_scheduler import placement
from cumulus_scheduler.backends.local.machine import Machine
from cumulus_scheduler.jobs import Job
from cumulus_scheduler.placement import Node, Request
from cumulus_scheduler.settings import Settings, variable_for
from cumulus_scheduler.slurm_options import SlurmOptions

logger = logging.getLogger("cumulus")


def check_jobs(jobs: Sequence[Job], machine: Machine, settings: Settings) -> None:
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
        if not _could_run(node, job.request):
            raise _refusal(node, job, left_out if job.request.gpu_count else "")

    spec, unset = jobs[0].spec, SlurmOptions()
    if given := [item.name for item in fields(unset) if getattr(spec, item.name) != getattr(unset, item.name)]:
        logger.warning("Passing over %s: the backend is local. For Slurm, set CUMULUS_BACKEND=slurm.", ", ".join(given))
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    is_users_choice = visible and not (settings.allowed_gpus or os.environ.get("INSIDE_CUMULUS_JOB"))
    if is_users_choice and spec.gpu_count and len(str(visible).split(",")) < len(node.gpus):
        logger.warning("CUDA_VISIBLE_DEVICES does not keep jobs off the other GPUs. The setting allowed_gpus does.")


def check_variables(settings: Settings, daemons: Mapping[str, object]) -> None:
    """A daemon keeps the variables that it started with, so one that is set later must not seem to hold."""
    for name, value in daemons.items():
        if (text := os.environ.get(variable_for(name))) and getattr(settings, name) != value:
            problem = f"does not reach the scheduler, which is running with {name} = {value!r}"
            fix = "Run `cumulus scheduler stop`, which leaves jobs running, and submit again."
            raise InputError(variable_for(name), text, problem, fix)


def _could_run(node: Node, request: Request) -> bool:
    """Unlike `placement.refusal`, this does not load NumPy."""
    return request.num_nodes == 1 and node.could_host(request)


def _refusal(node: Node, job: Job, left_out: str) -> InputError:
    reason = f"{placement.refusal([node], job.request)} {left_out}".rstrip(". ")
    if _could_run(node, replace(job.request, vram_bytes=None, minimum_vram_bytes=None)):
        fix = "Ask for less, or see with `cumulus predict --gpu` what would make it fit."
        return InputError("job", job.name, f"can never run here: it asks for {job.sizing}. {reason}", fix)
    fix = "Several nodes need Slurm." if job.request.num_nodes > 1 else "`cumulus nodes` shows what there is."
    return InputError("job", job.name, f"can never run here. {reason}", fix)
