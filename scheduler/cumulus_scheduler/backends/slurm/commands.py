"""Calling Slurm's commands."""

import os
import re
import subprocess
from collections.abc import Iterable, Mapping, Sequence

from cumulus.errors import CumulusError

_PATIENCE_SECONDS = 120
_OUTAGE = re.compile(
    "Unable to contact slurm controller|Socket timed out|Zero Bytes were transmitted|Connection (refused|reset)"
    "|Communication connection failure|in standby mode|temporarily (unavailable|unable|disabled)"
)
# Each of these is a user's default for a flag. It would hide jobs from us, or change what a command does.
_DEFAULT_FLAGS = ("SQUEUE_", "SINFO_", "SCANCEL_", "SACCT_", "SBATCH_ARRAY_INX", "SBATCH_WAIT", "SBATCH_NO_REQUEUE")


class SlurmError(CumulusError):
    """Slurm's own words."""


class OutageError(SlurmError):
    """The controller gave no answer. It may have done what was asked all the same."""


def run(*argv: str, environment: Mapping[str, str] | None = None, stdin: str = "") -> str:
    """The command's standard output."""
    variables = {name: value for name, value in (environment or os.environ).items() if not _is_default_flag(name)}
    try:
        result = subprocess.run(
            argv,
            env=variables,
            input=stdin,
            capture_output=True,
            errors="surrogateescape",
            timeout=_PATIENCE_SECONDS,
        )
    except FileNotFoundError:
        fix = "Run Cumulus on the cluster's login node, or set the backend to 'local'."
        raise SlurmError(f"Slurm's command {argv[0]} is not on the PATH. {fix}") from None
    except subprocess.TimeoutExpired:
        raise OutageError(f"Slurm's {argv[0]} gave no answer in {_PATIENCE_SECONDS} s.") from None
    if result.returncode < 0:  # Slurm ends a job by signalling all its processes, whatever they are doing.
        raise OutageError(f"Slurm's {argv[0]} was ended by signal {-result.returncode}.")
    if result.returncode:
        words = " ".join((result.stderr or result.stdout).split()) or f"{argv[0]} exited with {result.returncode}"
        raise (OutageError if is_outage(words) else SlurmError)(f"Slurm says: {words}")
    return result.stdout


def is_outage(words: str) -> bool:
    return _OUTAGE.search(words) is not None


def table(command: str, columns: Sequence[str], *options: str) -> list[list[str]]:
    """The rows of sinfo or squeue. Only the last column may hold users' text. `--json` would ignore the filters."""
    layout = ",".join(f"{column}:|" for column in columns)
    lines = run(command, "--all", "--noheader", f"--Format={layout}", *options).split("\n")
    rows = [line.removesuffix("|").split("|", len(columns) - 1) for line in lines]
    return [row for row in rows if len(row) == len(columns)]


def expand_nodes(lists: Iterable[str]) -> list[str]:
    """The names in lists such as "gpu[01-04],big7". Slurm does this without asking the controller."""
    text = ",".join(lists).replace(" ", ",")
    if "[" in text:
        return run("scontrol", "show", "hostnames", text).split()
    return [name for name in text.split(",") if name]


def compress_nodes(names: Iterable[str]) -> str:
    text = ",".join(sorted(names))
    return run("scontrol", "show", "hostlistsorted", text).strip() if "," in text else text


def parse_time(text: str) -> float | None:
    """Seconds in Slurm's [days-][hours:]minutes:seconds. None for "infinite" and the like."""
    if match := re.fullmatch(r"(?:(\d+)-)?(?:(\d+):)?(\d+):(\d+)", text):
        return sum(int(part) * scale for part, scale in zip(match.groups("0"), (86400, 3600, 60, 1), strict=True))
    return None


def _is_default_flag(name: str) -> bool:
    return name.startswith(_DEFAULT_FLAGS)
