"""Every line of public_surface.txt is a promise to users: lines may be added, and never changed or removed.

Run this file to print the present surface.
"""

import dataclasses
import enum
import importlib
import inspect
from pathlib import Path

import typer

from cumulus.integrations.loops.artifacts import Artifacts
from cumulus_scheduler.backends.registry import Settings
from cumulus_scheduler.cli import build_app
from cumulus_scheduler.client import DryRun, SubmittedJob
from cumulus_scheduler.jobs.reports import GpuReport, JobReport, JobStatus, LostWork, NodeReport
from cumulus_scheduler.jobs.results import Results

PINNED = Path(__file__).with_name("public_surface.txt")
PACKAGES = ("cumulus", "cumulus_predictor", "lightning_cumulus")
RETURNED = (Artifacts, DryRun, GpuReport, JobReport, JobStatus, LostWork, NodeReport, Results, SubmittedJob)


def arguments(name, function):
    yield name
    parameters = [item for item in inspect.signature(function).parameters.values() if item.name != "self"]
    for position, item in enumerate(parameters):
        if item.kind in (item.VAR_POSITIONAL, item.VAR_KEYWORD):
            yield f"{name}({'*' if item.kind == item.VAR_POSITIONAL else '**'})"
        else:
            place = "" if item.kind == item.KEYWORD_ONLY else f"{position}: "
            yield f"{name}({place}{item.name}{'' if item.default is item.empty else '=...'})"


def members(name, kind):
    """Those that we define. Hooks that override Lightning's are Lightning's to name."""
    if issubclass(kind, enum.Enum):
        yield from (f"{name}.{item.name} = {item.value}" for item in kind)
    if dataclasses.is_dataclass(kind):
        yield from (f"{name}.{item.name}" for item in dataclasses.fields(kind))
    foreign = [base for base in kind.__mro__ if "cumulus" not in base.__module__]
    for member, value in inspect.getmembers(kind):
        if not member.startswith("_") and not any(hasattr(base, member) for base in foreign):
            if inspect.isroutine(value):
                yield from arguments(f"{name}.{member}", value)
            elif isinstance(value, property):
                yield f"{name}.{member}"


def flags(name, command):
    yield name
    for position, item in enumerate(item for item in command.params if item.param_type_name == "argument"):
        yield f"{name} <{position}: {item.name}>"
    for item in command.params:
        yield from (f"{name} {flag}" for flag in (*item.opts, *item.secondary_opts) if flag.startswith("-"))
    for word, subcommand in getattr(command, "commands", {}).items():
        yield from flags(f"{name} {word}", subcommand)


def surface():
    lines = {*flags("$ cumulus", typer.main.get_command(build_app()))}
    lines |= {f"config.toml {item.name}" for item in dataclasses.fields(Settings)}
    for kind in RETURNED:
        lines |= {*members(kind.__name__, kind)}
    for package in map(importlib.import_module, PACKAGES):
        for name in package.__all__:
            value, path = getattr(package, name), f"{package.__name__}.{name}"
            is_class = isinstance(value, type)
            lines |= {path} if is_class and issubclass(value, Exception) else {*arguments(path, value)}
            lines |= {*members(path, value)} if is_class else set()
    return lines


def test_nothing_that_was_promised_is_gone():
    present = surface()
    # An argument may gain a default.
    gone = [line for line in PINNED.read_text().splitlines() if not present & {line, f"{line[:-1]}=...)"}]

    assert gone == []


def test_whatever_is_new_has_been_pinned():
    assert sorted(surface() - set(PINNED.read_text().splitlines())) == []


if __name__ == "__main__":
    print("\n".join(sorted(surface() | {*PINNED.read_text().splitlines()})))
