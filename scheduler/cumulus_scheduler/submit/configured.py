"""Sizes a command of axolotl, LLaMA-Factory or TRL from the config that it names."""

import hashlib
import os
from dataclasses import dataclass
from pathlib import Path

import cumulus_predictor
from cumulus.errors import CumulusError
from cumulus.storage.home import Home
from cumulus.text.console import printable
from cumulus.tracking.secrets import redacted, secrets_among
from cumulus_predictor.recipes.invocation import parse
from cumulus_predictor.result import Estimate
from cumulus_scheduler.jobs.spec import JobSpec
from cumulus_scheduler.submit.bundling.code import Bundle

_LONGEST_REASON = 400
# Variables with which the tools shard a model, or train it by another engine, whatever the config says.
_STEERING = (
    "ACCELERATE_USE_",
    "ACCELERATE_CONFIG",
    "FSDP_",
    "NPROC_PER_NODE",
    "USE_MCA",
    "USE_KT",
    "USE_RAY",
    "USE_V1",
)


@dataclass(frozen=True)
class Configured:
    """An estimate, or else in one line why there is none."""

    estimate: Estimate | None = None
    failure: str | None = None
    least_bytes: int | None = None
    """No GPU with less can run it. A length in a config is only a cap, so this is below the estimate's minimum."""
    outside_digest: str = ""
    """Of the files that were read and are not in the snapshot, whose digest therefore misses a change to them."""


def from_config(task: JobSpec, bundle: Bundle, home: Home, *, has_setup: bool) -> Configured | None:
    """None for any other job, and for one whose user has said what it needs."""
    command = [*task.command, *task.args]
    is_described = task.vram_gb is not None or task.model_architecture or task.training_config
    if not task.command or not task.gpu_count or is_described or not (invocation := parse(command)):
        return None
    if steering := [name for name in (*task.env, *os.environ) if name.startswith(_STEERING)]:
        return Configured(failure=f"{steering[0]} may change what the config says")
    from cumulus_predictor.recipes.reading import read_command

    runs_here = not (task.worker_image or task.requirements or has_setup)
    try:
        folder = bundle.root / bundle.start
        recipe = read_command(invocation, folder, gpu_count=task.total_gpus, runs_here=runs_here)
        estimate = recipe.widened(cumulus_predictor.estimate(recipe.workload, home=home))
        digest = _digest([file for file in recipe.files if file not in bundle.sources.values()])
    except (CumulusError, OSError) as error:
        # The tool may well accept what Cumulus cannot read, so the job still runs.
        reason = redacted(str(error), secrets_among(task.env.values()))
        return Configured(failure=printable(reason)[:_LONGEST_REASON].rstrip(". "))
    return Configured(estimate, None, recipe.least_bytes(estimate), digest)


def _digest(files: list[Path]) -> str:
    return "".join(hashlib.sha256(file.read_bytes()).hexdigest() for file in files)
