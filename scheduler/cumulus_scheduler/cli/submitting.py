"""What `cumulus submit` does. Loading typer would double its time, so a plain command line gets here without it."""

import sys
from collections.abc import Iterator
from dataclasses import Field, asdict, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_origin

from cumulus.console import print_json, printable
from cumulus.errors import InputError
from cumulus.units import format_size
from cumulus_scheduler.reports import SIMULATED_NOTICE
from cumulus_scheduler.slurm_options import SlurmOptions
from cumulus_scheduler.spec import JobSpec

if TYPE_CHECKING:
    from cumulus_scheduler.client import DryRun

FLAGS = {
    f"--{item.name.replace('_', '-')}": item
    for item in sorted(fields(JobSpec), key=lambda item: item in fields(SlurmOptions))
    if item.name not in ("script", "args")
}


def is_switch(item: "Field[Any]") -> bool:
    return item.type in (bool, bool | None)


def is_repeated(item: "Field[Any]") -> bool:
    return get_origin(item.type) in (list, dict)


def parse_plain(words: list[str]) -> dict[str, Any] | None:
    """The arguments of `submit`, as typer reads them. None for `--help` and for any mistake, which typer explains."""
    switches = {"--json": ("json", True), "--dry-run": ("dry_run", True)}
    for flag, field in FLAGS.items():
        if is_switch(field):
            switches |= {flag: (field.name, True), f"--no-{flag[2:]}": (field.name, False)}
    values: dict[str, Any] = {}
    others: list[str] = []
    for word in (rest := iter(words)):
        flag, equals, attached = word.partition("=")
        if word == "--":
            others += rest
        elif not word.startswith("-"):
            others.append(word)
        elif word in switches:
            values.update([switches[word]])
        elif flag in switches or flag not in FLAGS or (value := attached if equals else next(rest, None)) is None:
            return None
        else:
            item = FLAGS[flag]
            values[item.name] = [*values.get(item.name, []), value] if is_repeated(item) else value
    return {**values, "script": others[0], "args": others[1:]} if others else None


def submit(script: str, args: list[str] | None, dry_run: bool = False, json: bool = False, **flags: Any) -> None:
    from cumulus_scheduler.client import CumulusClient

    options: dict[str, Any] = {"script": script}
    if script.lower().endswith((".yaml", ".yml")):
        from cumulus_scheduler.job_file import read_job_file

        options = {"script": None, **read_job_file(Path(script))}
    for item in FLAGS.values():
        if (value := flags.get(item.name)) in (None, []):
            continue
        if get_origin(item.type) is dict:
            from_file = options.get(item.name)
            value = {**(from_file if isinstance(from_file, dict) else {}), **dict(_pairs(item.name, value))}
        options[item.name] = value
    if args:
        options["args"] = args

    if dry_run:
        plan = CumulusClient().dry_run(**options)
        print_json(asdict(plan)) if json else _print_plan(plan)
        return
    job = CumulusClient().submit(**options)
    if json:
        print_json(asdict(job))
        return
    # The id alone goes to standard output, for `job=$(cumulus submit ...)`.
    print(job.job_id)
    tasks = f"{len(job.task_ids)} tasks. Each asks" if len(job.task_ids) > 1 else "It asks"
    print(f"Queued. {tasks} for {job.sizing}. Follow it with `cumulus tail {job.task_ids[0]}`.", file=sys.stderr)
    for note in _rehearsals_notes(job.estimate):
        print(note, file=sys.stderr)
    if job.simulated:
        print(SIMULATED_NOTICE, file=sys.stderr)


def _rehearsals_notes(estimate: dict[str, Any] | None) -> list[str]:
    if estimate is None or estimate["method"] != "rehearsal":
        return []
    return [printable(f"Note: {note}") for note in estimate["notes"]]


def _pairs(option: str, texts: list[str]) -> Iterator[tuple[str, str | list[str]]]:
    for text in texts:
        name, equals, value = text.partition("=")
        if not equals:
            shown = f"{text[:3]}..." if option == "env" else text  # It may be a secret that lacks its name.
            raise InputError(option, shown, "has no value", "Write NAME=VALUE.")
        yield name, value.split(",") if option == "sweep" else value


def _print_plan(plan: "DryRun") -> None:
    print(f"Files ({len(plan.files)}, {format_size(plan.size_bytes)}):")
    for file in plan.files:
        print(f"  {printable(file)}")
    for file, reason in plan.left_out.items():
        print(f"  left out: {printable(file)} ({reason})")
    if plan.tasks > 1:
        print(f"Tasks: {plan.tasks}")
    print(f"Asks for {plan.sizing}.\n{plan.placement}")
    for note in _rehearsals_notes(plan.estimate):
        print(note)
    if plan.simulated:
        print(SIMULATED_NOTICE)
