"""`cumulus submit`. Its flags are made from the fields of `JobOptions`."""

import os
import re
import sys
from collections.abc import Iterator
from dataclasses import MISSING, Field, asdict, fields
from difflib import get_close_matches
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, get_origin

import typer
from typer.core import TyperCommand

from cumulus.errors import InputError
from cumulus.text.console import JsonFlag, print_json, printable, with_flags
from cumulus.units import format_size
from cumulus_scheduler.backends.registry import JobOptions
from cumulus_scheduler.cli.arguments import JobId, client
from cumulus_scheduler.jobs.reports import SIMULATED_NOTICE

if TYPE_CHECKING:
    from cumulus_scheduler.client import DryRun, SubmittedJob

FLAGS = {
    f"--{item.name.replace('_', '-')}": item
    for item in fields(JobOptions)
    if item.name not in ("script", "command", "args")
}
_SWEPT_COMMA = re.compile(r",(?![^\[{]*[\]}])")
"""Not one inside a list or a table, as in `layers=[1,2],[3,4]`."""

app = typer.Typer()


class _Command(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        ctx.meta["after_dashes"] = args[args.index("--") + 1 :] if "--" in args else []
        try:
            return super().parse_args(ctx, args)
        except Exception as error:  # Where click's own kinds are kept depends on typer's version.
            if type(error).__name__ != "NoSuchOption":
                raise
            flag = getattr(error, "option_name", "")
            nearest = get_close_matches(flag, [*FLAGS, "--dry-run", "--json"], n=1, cutoff=0.75)
            guess = f"Did you mean {nearest[0]}? " if nearest else ""
            raise InputError("flag", flag, "is unknown", f"{guess}The script's own arguments go after --.") from None


def submit(
    context: typer.Context,
    script: Annotated[str, typer.Argument(help="A Python script, or a job file whose options flags override.")],
    args: Annotated[
        list[str] | None,
        typer.Argument(metavar="-- ARGUMENT", help="Passed to the script. Without one, the command to run."),
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Show the files, size and placement, and stop.")] = False,
    json: JsonFlag = False,
    **flags: Any,
) -> None:
    """Queue a script, or the command after --. Flags that take a list or NAME=VALUE can be repeated.

    \b
    cumulus submit train.py --priority 7 -- --epochs 3
    cumulus submit --gpu-count 2 -- torchrun train.py
    cumulus submit train.py --rehearse -- --batch-size 8
    cumulus submit train.py --model-architecture base_model=gpt2 --training-config batch_size=8
    cumulus submit job.yaml --sweep=--lr=0.001,0.0003 --max-concurrent 2
    """
    from cumulus_scheduler.submit.job_file import SUFFIXES, read_job_file

    options: dict[str, Any] = {"script": script}
    if [script, *(args or [])] == context.meta["after_dashes"] and not _is_script(script):
        options, args = {"command": context.meta["after_dashes"]}, None
    elif script.lower().endswith(SUFFIXES):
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
        plan = client().dry_run(**options)
        print_json(asdict(plan)) if json else _print_plan(plan)
        return
    _print_queued(client().submit(**options), json)


def _is_script(word: str) -> bool:
    """Or a job file. Either may stand after the dashes too."""
    from cumulus_scheduler.submit.job_file import SUFFIXES
    from cumulus_scheduler.submit.program import SHELL_SUFFIXES

    is_plain_file = os.path.isfile(word) and not os.access(word, os.X_OK)  # noqa: PTH113
    return word.lower().endswith((".py", *SUFFIXES)) or (is_plain_file and not word.endswith(SHELL_SUFFIXES))


def _print_queued(job: "SubmittedJob", json: bool) -> None:
    if json:
        print_json(asdict(job))
        return
    # The id alone goes to standard output, for `job=$(cumulus submit ...)`.
    print(job.job_id)
    tasks = f"{len(job.task_ids)} tasks. Each asks" if len(job.task_ids) > 1 else "It asks"
    print(f"Queued. {tasks} for {job.sizing}. Follow it with `cumulus tail {job.task_ids[0]}`.", file=sys.stderr)
    for note in _notes(job.estimate):
        print(note, file=sys.stderr)
    if job.simulated:
        print(SIMULATED_NOTICE, file=sys.stderr)


def _notes(estimate: dict[str, Any] | None) -> list[str]:
    if estimate is None or estimate["method"] == "history":
        return []
    is_wide = estimate["assumed"].get("weights_dtype") == "fp32"
    return [printable(f"Note: {note}") for note in (*["fp32 weights are assumed."] * is_wide, *estimate["notes"])]


def _pairs(option: str, texts: list[str]) -> Iterator[tuple[str, str | list[str]]]:
    for text in texts:
        name, equals, value = text.partition("=")
        if not equals:
            shown = f"{text[:3]}..." if option == "env" else text  # It may be a secret that lacks its name.
            raise InputError(option, shown, "has no value", "Write NAME=VALUE.")
        yield name, _SWEPT_COMMA.split(value) if option == "sweep" else value


def _print_plan(plan: "DryRun") -> None:
    print(f"Files ({len(plan.files)}, {format_size(plan.size_bytes)}):")
    for file in plan.files:
        print(f"  {printable(file)}")
    for file, reason in plan.left_out.items():
        print(f"  left out: {printable(file)} ({reason})")
    if plan.tasks > 1:
        print(f"Tasks: {plan.tasks}")
    print(f"Asks for {plan.sizing}.\n{plan.placement}")
    for note in _notes(plan.estimate):
        print(note)
    if plan.simulated:
        print(SIMULATED_NOTICE)


def _option(flag: str, item: "Field[Any]") -> Any:
    """Values stay text, and are checked where a job file's and Python's are."""
    kind: Any = list[str] | None if get_origin(item.type) in (list, dict) else str | None
    metavar: str | None = "NAME=VALUE" if get_origin(item.type) is dict else "VALUE"
    if item.type in (bool, bool | None):
        flag, kind, metavar = f"{flag}/--no-{flag[2:]}", bool | None, None
    help = item.metadata["description"] + ("" if item.default in (None, MISSING) else f" Default: {item.default}.")
    return Annotated[kind, typer.Option(flag, help=help, metavar=metavar, show_default=False)]


app.command(cls=_Command)(with_flags(submit, {item.name: _option(flag, item) for flag, item in FLAGS.items()}))


@app.command()
def rerun(job_id: JobId, json: JsonFlag = False) -> None:
    """Queue a job again from its start, with the code, options and variables that it had."""
    _print_queued(client().rerun(job_id), json)
