"""What all commands share: `--json`, and errors without tracebacks. Code that runs in a job never imports this."""

import io
import json
import sys
import traceback
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated

from cumulus.errors import CumulusError

ERROR_EXIT_CODE = 2
_MOST_INDENTED = 100

if TYPE_CHECKING:
    JsonFlag = bool
else:

    def __getattr__(name: str) -> object:
        """A plain `cumulus submit` prints through this module, and has no time to load typer."""
        if name != "JsonFlag":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        import typer

        return Annotated[bool, typer.Option("--json", help="Print JSON instead of text.")]


def print_json(value: object) -> None:
    """A long list gets one line for each item, since indenting takes Python's slow encoder."""
    if isinstance(value, list) and len(value) > _MOST_INDENTED:
        print("[", ",\n".join(map(json.JSONEncoder(default=str).encode, value)), "]", sep="\n")
    else:
        print(json.dumps(value, indent=2, default=str))


def printable(value: object) -> str:
    """Names from files and a job's own words must not move the cursor or retitle the terminal."""
    return "".join(character if character.isprintable() else " " for character in str(value))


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
