"""A new job's folder, and what MLflow is first told of the job."""

import re
import shlex
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from cumulus.tracking.destination import Destination
from cumulus.tracking.events import read_events
from cumulus.tracking.naming import run_name, settings_in
from cumulus.tracking.progress import mark_as_new
from cumulus.tracking.source import GIT_PREFIX, source_tags
from cumulus.units import GIB
from cumulus_scheduler.jobs.folder import JobFolder
from cumulus_scheduler.jobs.job import Job

SIMULATED_TAGS = {"cumulus.simulated": "ran on the CPU; no VRAM was measured"}
_ASSIGNED = re.compile(r"\b([A-Z][A-Z0-9_]*=)\S+")
"""A shell line may set a secret."""


def write_folder(folder: JobFolder, job: Job, environment: Mapping[str, str], git: Mapping[str, str]) -> None:
    env = {name: environment[name] for name in job.env_names if name not in job.sweep_point}
    _announce(job, folder, environment, env, git)
    folder.save(job, environment)


def _announce(
    job: Job, folder: JobFolder, environment: Mapping[str, str], env: Mapping[str, str], git: Mapping[str, str]
) -> None:
    """`env` is the part of the job's `environment` that the user gave, whose values are secrets."""
    destination = Destination.from_environment(environment, name=job.name, hide=env.values())
    command = _ASSIGNED.sub(r"\1...", shlex.join(job.spec.command))
    destination = replace(destination, name=_name(job, command, destination))
    destination.in_given_run(environment, is_nested=job.array_id is not None).save_once(folder)
    mark_as_new(folder)

    events = folder.event_log(strict=True)
    message = f"submitted at priority {job.spec.priority}; asks for {job.sizing}"
    events.append("status", status="pending", message=message, time=job.submitted_at)
    params = _params(job, command) | ({"job.env_names": ", ".join(sorted(env))} if env else {})
    events.params({name: destination.redact_param(name, str(value)) for name, value in params.items()})
    tags = {"cumulus.sizing": job.sizing, **source_tags(str(job.spec.script or destination.redact(command))), **git}
    if job.simulated:
        tags |= SIMULATED_TAGS
    if job.array_id:
        tags["cumulus.array"] = job.array_id
    events.tags(tags)
    if job.estimate:
        gib = {name: job.estimate[f"{name}_bytes"] / GIB for name in ("allocated", "reserved", "device", "required")}
        events.metrics({f"vram/predicted_{name}_gib": round(size, 3) for name, size in gib.items()})


def announced_git(folder: JobFolder) -> dict[str, str]:
    """For a job that runs the same snapshot again."""
    events = read_events(folder, metrics=False)
    tags: dict[str, str] = next((event.fields["values"] for event in events if event.kind == "tags"), {})
    return {name: value for name, value in tags.items() if name.startswith(GIT_PREFIX)}


def _name(job: Job, command: str, destination: Destination) -> str:
    """A name that the user chose is kept, with what a sweep has set."""
    swept = [f"{name.strip('-+=')}={value}" for name, value in job.sweep_point.items()]
    if job.spec.name:
        return f"{job.name} {settings_in(map(destination.redact, swept))}".rstrip()
    arguments = [*swept, _ASSIGNED.sub("", command), *job.spec.args]
    title = re.sub(r"\[\d+\]$", "", job.name)  # A task's id has its index too.
    return run_name(title, job.job_id, settings_in(map(destination.redact, arguments)))


def _params(job: Job, command: str) -> dict[str, object]:
    options: dict[str, Any] = vars(job.spec) | job.backend_options | {"command": command or None}
    chosen = {name: value for name, value in options.items() if value not in (None, [], {})}
    for group in ("model_architecture", "training_config"):
        chosen.update({f"{group}.{name}": value for name, value in chosen.pop(group, {}).items()})
    swept = {f"sweep.{name.strip('-+=')}": value for name, value in job.sweep_point.items()}
    return {**{f"job.{name}": value for name, value in chosen.items()}, **swept}
