"""Starting Cumulus's own background processes."""

import os
import subprocess
import sys
import threading
from collections.abc import Sequence
from pathlib import Path

from cumulus.storage.home import Home

_LONGEST_LOG_BYTES = 10 * 2**20


def start_detached(
    module: str, *arguments: str, home: Home, log: Path, descriptors: Sequence[int] = ()
) -> "subprocess.Popen[bytes]":
    """Run `python -m module` in a session of its own, where neither our exit nor our terminal's signals reach it."""
    log.parent.mkdir(parents=True, exist_ok=True)
    if log.exists() and log.stat().st_size > _LONGEST_LOG_BYTES:
        log.replace(log.with_suffix(".old"))
    environment = {**outside_job(), "CUMULUS_HOME": str(home.root), "MLFLOW_DISABLE_TELEMETRY": "true"}
    with log.open("ab") as output:
        process = subprocess.Popen(
            [sys.executable, "-m", module, *arguments],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            # `-m` imports from the working folder first, and the caller's may hold a `queue.py` or a `random.py`.
            cwd=home.root,
            env=environment,
            pass_fds=descriptors,
            start_new_session=True,
        )
    threading.Thread(target=process.wait, name=f"reap {module}", daemon=True).start()
    return process


def command_for(module: str) -> list[str]:
    """Runs its `main`. Unlike `python -m`, this does not let a `random.py` in the working folder shadow a library."""
    return [
        sys.executable,
        "-c",
        f"import sys; sys.path[:] = filter(None, sys.path); from {module} import main; main()",
    ]


def outside_job() -> dict[str, str]:
    """This environment for a process in another folder, less what would make it pass for a part of our job."""
    marks = ("INSIDE_CUMULUS_JOB", "CUMULUS_JOB_FOLDER", "CUMULUS_JOB_ID", "CUMULUS_ATTEMPT")
    environment = {name: value for name, value in os.environ.items() if name not in marks}
    if entries := [entry for entry in environment.get("PYTHONPATH", "").split(os.pathsep) if entry]:
        environment["PYTHONPATH"] = os.pathsep.join(str(Path(entry).absolute()) for entry in entries)
    return environment
