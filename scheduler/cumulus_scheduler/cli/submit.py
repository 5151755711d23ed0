"""The flags of `cumulus submit`, for help, completion and errors. They are made from the fields of `JobSpec`."""

import inspect
from collections.abc import Iterator
from dataclasses import MISSING
from difflib import get_close_matches
from typing import Annotated, Any, get_origin

import typer
from typer.core import TyperCommand

from cumulus.console import JsonFlag
from cumulus.errors import InputError
from cumulus_scheduler.cli import submitting

app = typer.Typer()


class _Command(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, args)
        except Exception as error:  # Where click's own kinds are kept depends on typer's version.
            if type(error).__name__ != "NoSuchOption":
                raise
            flag = getattr(error, "option_name", "")
            nearest = get_close_matches(flag, [*submitting.FLAGS, "--dry-run", "--json"], n=1, cutoff=0.75)
            guess = f"Did you mean {nearest[0]}? " if nearest else ""
            raise InputError("flag", flag, "is unknown", f"{guess}The script's own arguments go after --.") from None


def submit(
    script: Annotated[str, typer.Argument(help="A Python script, or a YAML job file whose options flags override.")],
    args: Annotated[
        list[str] | None, typer.Argument(metavar="-- SCRIPT_ARGUMENT", help="Passed to the script.")
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Show the files, size and placement, and stop.")] = False,
    json: JsonFlag = False,
    **flags: Any,
) -> None:
    """Queue a script. Its own arguments go after --. Flags that take a list or NAME=VALUE can be repeated.

    \b
    cumulus submit train.py --priority 7 -- --epochs 3
    cumulus submit train.py --rehearse -- --batch-size 8
    cumulus submit train.py --model-architecture base_model=gpt2 --training-config batch_size=8
    cumulus submit job.yaml --sweep=--lr=0.001,0.0003 --max-concurrent 2
    """
    submitting.submit(script=script, args=args, dry_run=dry_run, json=json, **flags)


def _flags() -> Iterator[inspect.Parameter]:
    """Values stay text, and are checked where a job file's and Python's are."""
    for flag, item in submitting.FLAGS.items():
        kind: Any = list[str] | None if submitting.is_repeated(item) else str | None
        metavar: str | None = "NAME=VALUE" if get_origin(item.type) is dict else "VALUE"
        if submitting.is_switch(item):
            flag, kind, metavar = f"{flag}/--no-{flag[2:]}", bool | None, None
        default = "" if item.default in (None, MISSING) else f" Default: {item.default}."
        details = typer.Option(flag, help=item.metadata["description"] + default, metavar=metavar, show_default=False)
        annotation = Annotated[kind, details]
        yield inspect.Parameter(item.name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


_own = [item for item in inspect.signature(submit).parameters.values() if item.name != "flags"]
submit.__signature__ = inspect.Signature([*_own, *_flags()])  # type: ignore[attr-defined]
app.command(cls=_Command)(submit)
