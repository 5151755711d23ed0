"""Running an installer or an image builder where the user can watch it. This needs only the standard library."""

import subprocess
import sys
from collections import deque
from collections.abc import Mapping, Sequence
from pathlib import Path

from cumulus.errors import CumulusError

_LAST_LINES = 8


def run_tool(argv: Sequence[str], folder: Path, environment: Mapping[str, str], failure: str) -> None:
    """Its output goes to standard error. If it fails, the error is `failure` and then its last words."""
    last_words: deque[str] = deque(maxlen=_LAST_LINES)
    with subprocess.Popen(
        argv,
        cwd=folder,
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
    ) as process:
        for line in process.stdout or ():
            print(line, end="", file=sys.stderr, flush=True)
            if line.strip() and not line.startswith("Requirement already satisfied"):
                last_words.append(line.rstrip())
    if process.returncode:
        raise CumulusError("\n".join([failure, *last_words]))
