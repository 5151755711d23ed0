"""Telling apart the programs of a job that is a command, so that none resumes from another's checkpoints."""

import hashlib
import itertools
import json
import os
import re
import sys
from dataclasses import replace
from functools import cache
from pathlib import Path

from cumulus.process.ranks import global_rank
from cumulus.runs.attempt import Attempt
from cumulus.storage.locks import ProcessLock
from cumulus.storage.run_folder import RunFolder
from cumulus.tracking.events import EventLog

_OF_ONE_RANK = re.compile(r"--local[-_]rank=|hydra\.(run\.dir|job\.name|output_subdir)=")
_STARTS_OVER = (
    "No earlier attempt ran this program with these arguments, so it starts from its beginning. "
    "If it should have resumed, keep time stamps and the like out of them."
)
_INSTALLED = re.compile(r"^/.*/(site-packages|dist-packages|bin)/")


def of_this_program(attempt: Attempt) -> Attempt:
    if "CUMULUS_IS_COMMAND" not in os.environ:
        return attempt
    return replace(attempt, checkpoint_url=f"{attempt.checkpoint_url}/{_name(attempt.folder.path, attempt.number)}")


def events_of_fit(attempt: Attempt, name: str, title: str) -> EventLog:
    """The programs of one job may have fits of the same name, but keep their checkpoints apart."""
    program = attempt.checkpoint_url.rpartition(attempt.run_id)[2] if Attempt.from_environment() else ""
    return attempt.events.of_fit(f"{program}/{name}", title)


@cache
def _name(job: Path, attempt: int) -> str:
    """By its arguments, and by how often the command has started it with those in this attempt."""
    digest = hashlib.sha256(json.dumps(_arguments(job)).encode()).hexdigest()[:12]
    folder = job / "programs" / digest
    if global_rank() == 0 and _replaces_another(folder, attempt):
        print(_STARTS_OVER, file=sys.stderr)
        EventLog(RunFolder(job), attempt=attempt).note(_STARTS_OVER)
    start = f"{attempt}-{os.environ.get('TORCHELASTIC_RESTART_COUNT')}-{global_rank()}"
    for count in itertools.count(1):
        running = ProcessLock(folder / f"{start}-{count}.lock")
        if not running.acquire():
            (folder / "side-by-side").touch()
        elif (begun := running.path.with_suffix(".begun")).exists():
            running.release()
        else:
            begun.touch()
            break
    if not (folder / "side-by-side").exists():
        return f"program-{digest}-{count}"
    # Which of them starts first is chance.
    print("Cumulus cannot resume programs that run side by side with the same arguments.", file=sys.stderr)
    return f"program-{digest}-{count}-attempt-{attempt}"


def _arguments(job: Path) -> list[str]:
    """The same on every machine, though each has Python, the account's home and perhaps the job in another place."""
    words = [word.replace(f"{job}/", "") for word in sys.argv if not _OF_ONE_RANK.match(word)]
    words[:1] = [_INSTALLED.sub("", program) for program in words[:1]]
    home = Path(os.environ.get("HOME", "~"))  # A container's user may have none.
    return [word.replace(f"{home}/", "~/") for word in words]


def _replaces_another(folder: Path, attempt: int) -> bool:
    """Whether it is new in this attempt, which has passed over a program that an earlier one started."""
    starts = set(folder.parent.glob("*/*.begun"))
    now = {start for start in starts if start.name.startswith(f"{attempt}-")}
    earlier = {start.parent for start in starts - now}
    return folder not in earlier and not earlier <= {start.parent for start in now}
