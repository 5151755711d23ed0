"""What all commands share: `--json`, and errors without tracebacks. Code that runs in a job never imports this."""

import inspect
import io
import json
import sys
import traceback
from collections.abc import Callable, Mapping
from typing import Annotated

import typer

from cumulus.errors import CumulusError

ERROR_EXIT_CODE = 2
_MOST_INDENTED = 100

JsonFlag = Annotated[bool, typer.Option("--json", help="Print JSON instead of text.")]


def print_json(value: object) -> None:
    """A long list gets one line for each item, since indenting takes Python's slow encoder."""
    if isinstance(value, list) and len(value) > _MOST_INDENTED:
        print("[", ",\n".join(map(json.JSONEncoder(default=str).encode, value)), "]", sep="\n")
    else:
        print(json.dumps(value, indent=2, default=str))


def printable(value: object) -> str:
    """Names from files and a job's own words must not move the cursor or retitle the terminal."""
    return "".join(character if character.isprintable() else " " for character in str(value))


def with_flags(command: Callable[..., None], annotations: Mapping[str, object]) -> Callable[..., None]:
    """Have typer see these options, which are None unless given, in place of the command's `**` parameter."""
    *own, _ = inspect.signature(command).parameters.values()
    kind = inspect.Parameter.KEYWORD_ONLY
    more = [inspect.Parameter(name, kind, default=None, annotation=value) for name, value in annotations.items()]
    command.__signature__ = inspect.Signature([*own, *more])  # type: ignore[attr-defined]
    return command


def run_app(app: Callable[..., object]) -> None:
    """Run a command line. Expected failures end as one message on standard error and exit status 2."""
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.encoding.lower() != "utf-8":
        sys.stdout.reconfigure(errors="replace")  # Bars and users' names need not fit the terminal's encoding.
    try:
        app(prog_name="cumulus")
    except (CumulusError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(ERROR_EXIT_CODE)
    except Exception:  # Python's own status would be 1, which commands use for an answer such as "does not fit".
        traceback.print_exc()
        sys.exit(ERROR_EXIT_CODE)
