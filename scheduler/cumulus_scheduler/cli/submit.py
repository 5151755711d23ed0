"""`cumulus submit`. Its flags are made from the fields of `JobSpec`."""

import inspect
from collections.abc import Iterator
from dataclasses import MISSING, asdict, fields
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, get_origin

import typer

from cumulus.console import JsonFlag, print_json, printable
from cumulus.errors import InputError
from cumulus.units import format_size
from cumulus_scheduler.cli.shared import SIMULATED_NOTICE, client
from cumulus_scheduler.slurm_options import SlurmOptions
from cumulus_scheduler.spec import JobSpec

if TYPE_CHECKING:
    from cumulus_scheduler.client import DryRun

app = typer.Typer()
_FLAG_FIELDS = sorted(
    (item for item in fields(JobSpec) if item.name not in ("script", "args")),
    key=lambda item: item in fields(SlurmOptions),
)


def submit(
    script: Annotated[str, typer.Argument(help="A Python script, or a YAML job file whose options flags override.")],
    args: Annotated[
        list[str] | None, typer.Argument(metavar="-- SCRIPT_ARGUMENT", help="Passed to the script.")
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Show the files, size and placement, and stop.")] = False,
    json: JsonFlag = False,
    **flags: Any,
) -> None:
    """Queue a script. Flags that take a list or NAME=VALUE can be repeated.

    \b
    cumulus submit train.py --priority 7 -- --epochs 3
    cumulus submit lora.py --model-architecture base_model=sdxl --training-config batch_size=2
    cumulus submit job.yaml --sweep=--lr=0.001,0.0003 --max-concurrent 2
    """
    options: dict[str, Any] = {"script": script}
    if script.lower().endswith((".yaml", ".yml")):
        from cumulus_scheduler.job_file import read_job_file

        options = {"script": None, **read_job_file(Path(script))}
    for item in _FLAG_FIELDS:
        if (value := flags[item.name]) in (None, []):
            continue
        if get_origin(item.type) is dict:
            from_file = options.get(item.name)
            value = {**(from_file if isinstance(from_file, dict) else {}), **dict(_pairs(item.name, value))}
        options[item.name] = value
    if args:
        options["args"] = args

    if dry_run:
        plan = client().dry_run(**options)
        print_json(asdict(plan)) if json else _print_plan(plan)
        return
    job = client().submit(**options)
    if json:
        print_json(asdict(job))
        return
    # The id alone goes to standard output, for `job=$(cumulus submit ...)`.
    print(job.job_id)
    tasks = f"{len(job.task_ids)} tasks. Each asks" if len(job.task_ids) > 1 else "It asks"
    typer.echo(f"Queued. {tasks} for {job.sizing}. Follow it with `cumulus tail {job.task_ids[0]}`.", err=True)
    if job.simulated:
        typer.echo(SIMULATED_NOTICE, err=True)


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
    if plan.simulated:
        print(SIMULATED_NOTICE)


def _flags() -> Iterator[inspect.Parameter]:
    """Values stay text, and are checked where a job file's and Python's are."""
    for item in _FLAG_FIELDS:
        flag, origin = f"--{item.name.replace('_', '-')}", get_origin(item.type)
        kind: Any = list[str] | None if origin in (list, dict) else str | None
        metavar: str | None = "NAME=VALUE" if origin is dict else "VALUE"
        if item.type in (bool, bool | None):
            flag, kind, metavar = f"{flag}/--no-{flag[2:]}", bool | None, None
        default = "" if item.default in (None, MISSING) else f" Default: {item.default}."
        details = typer.Option(flag, help=item.metadata["description"] + default, metavar=metavar, show_default=False)
        annotation = Annotated[kind, details]
        yield inspect.Parameter(item.name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


_own = [item for item in inspect.signature(submit).parameters.values() if item.name != "flags"]
submit.__signature__ = inspect.Signature([*_own, *_flags()])  # type: ignore[attr-defined]
app.command()(submit)
