"""How much a job asks the scheduler for."""

import hashlib
import json
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import cumulus_predictor
from cumulus.storage.home import Home
from cumulus.units import GIB, format_size
from cumulus_predictor.experience import arguments
from cumulus_scheduler.jobs.job import Job
from cumulus_scheduler.jobs.spec import JobSpec
from cumulus_scheduler.placement.records import Request

if TYPE_CHECKING:
    from cumulus_predictor import Estimate
    from cumulus_scheduler.submit.configured import Configured
    from cumulus_scheduler.submit.rehearser import Rehearser


@dataclass(frozen=True)
class Sizing:
    request: Request
    explanation: str
    estimate: dict[str, Any] | None = None
    workload: dict[str, Any] | None = None
    script: tuple[str, dict[str, int]] | None = None
    """What it shares with submissions at other batch sizes and lengths, and its own sizes."""


def fingerprint(spec: JobSpec, code_digest: str) -> str:
    """Equal for submissions that can be expected to use the same memory."""
    hints = [spec.workload_type, spec.model_architecture, spec.training_config]
    software = [code_digest, spec.requirements, spec.worker_image]
    parts = [software, spec.command or str(spec.script), spec.args, spec.env, spec.total_gpus, hints]
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()[:32]


def size_job(
    spec: JobSpec,
    fingerprint: str,
    home: Home,
    rehearser: "Rehearser | None" = None,
    configured: "Configured | None" = None,
    code_digest: str | None = None,
) -> Sizing:
    """By the first of: the user's figure, the job's measured peak, a rehearsal, its hints or its config, the runs of
    its script at other sizes, whole GPUs.
    """
    workload = prior = failure = None
    source = "its hints"
    if spec.gpu_count and (spec.model_architecture or spec.training_config):
        workload = cumulus_predictor.workload_from_hints(
            spec.model_architecture, spec.training_config, workload_type=spec.workload_type, gpu_count=spec.total_gpus
        )
        prior = cumulus_predictor.estimate(workload, home=home)
    elif configured:
        source, prior = "its config", configured.estimate
    if rehearser is not None and (outcome := rehearser.size(spec, fingerprint)) is not None:
        source = "a rehearsal"
        prior, failure = (None, outcome) if isinstance(outcome, str) else (outcome, None)
    repeat = (
        cumulus_predictor.estimate_repeat(fingerprint, prior, home=home) if spec.gpu_count and not failure else None
    )
    script = _script(spec, code_digest) if code_digest and spec.gpu_count and not configured else None
    if script and not (repeat or prior or failure) and spec.vram_gb is None:
        source, prior = "its script's runs with other arguments", _from_other_runs(home, *script)
    best = repeat or prior
    vram_bytes = minimum_bytes = None
    if not spec.gpu_count:
        explanation = "no GPU"
    elif spec.vram_gb is not None:
        vram_bytes = max(1, round(spec.vram_gb * GIB))
        explanation = f"{format_size(vram_bytes)}, as vram_gb says"
    elif best is not None:
        vram_bytes, minimum_bytes = best.required_bytes, best.minimum_bytes
        explanation = f"{format_size(vram_bytes)}, from {'its earlier runs' if best is not prior else source}"
        if configured and best is configured.estimate:
            minimum_bytes = configured.least_bytes
    elif failure:
        explanation = f"whole GPUs, since it could not be rehearsed: {failure}"
    elif configured:
        explanation = f"whole GPUs, since its config does not size it: {configured.failure}"
    else:
        explanation = "whole GPUs, since it has no hints and has not been measured (--rehearse would size it)"
    request = Request(
        gpu_count=spec.gpu_count,
        vram_bytes=vram_bytes,
        minimum_vram_bytes=minimum_bytes,
        sm_percent=spec.sm_percent or 0,
        cpu_milli=round((spec.cpus or 0) * 1000),
        ram_bytes=spec.ram_request_bytes,
        gpu_models=spec.gpu_models,
        num_nodes=spec.num_nodes,
    )
    estimate = best.to_dict() if best else None
    return Sizing(request, explanation, estimate, workload.to_dict() if workload else None, script)


def _script(spec: JobSpec, code_digest: str) -> tuple[str, dict[str, int]] | None:
    command = [spec.command] if isinstance(spec.command, str) else spec.command
    rest, sizes = arguments.split([*command, *spec.args])
    shared = json.dumps([rest, fingerprint(replace(spec, args=[], command=command[:1]), code_digest)])
    return (hashlib.sha256(shared.encode()).hexdigest()[:32], sizes) if sizes else None


def _from_other_runs(home: Home, key: str, sizes: dict[str, int]) -> "Estimate | None":
    from cumulus_predictor.experience.scripts import ScriptHistory

    script = ScriptHistory(home, key)
    estimate = script.estimate(sizes)
    return estimate if estimate and script.has_room_for(estimate) else None


def remember(home: Home, sizings: Iterable[tuple[str, Sizing]]) -> None:
    """Note the sizes behind each fingerprint, so that what it measures can size its script's other runs."""
    if not (noted := [(key, sizing.script) for key, sizing in sizings if sizing.script]):
        return
    from cumulus_predictor.experience.scripts import ScriptHistory

    scripts = {name: ScriptHistory(home, name) for _, (name, _) in noted}
    with suppress(OSError):  # Without the notes, those only get whole GPUs.
        for key, (name, sizes) in noted:
            scripts[name].remember(key, sizes)


def resized(job: Job, home: Home) -> Job:
    """With what its earlier runs have measured since."""
    if job.spec.vram_gb is not None or not cumulus_predictor.estimate_repeat(job.fingerprint, home=home):
        return job
    sizing = size_job(job.spec, job.fingerprint, home)
    return replace(job, request=sizing.request, sizing=sizing.explanation, estimate=sizing.estimate)
