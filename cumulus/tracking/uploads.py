"""Sending a run's files to MLflow, each once for each time that it changes."""

import re
import tempfile
from collections.abc import Mapping
from pathlib import Path, PurePosixPath

from mlflow import MlflowClient

from cumulus.storage.files import PARTIAL_SUFFIX
from cumulus.tracking.destination import Destination
from cumulus.tracking.mlflow_run import MlflowRun
from cumulus.units import MIB

LARGEST_UNANNOUNCED_FILE_BYTES = 256 * MIB
"""Scripts keep whole checkpoints in their artifacts folder, and MLflow would hold a second copy of each."""
_ROOM_FOR_NOTICE_BYTES = 128


def files_under(path: Path, base: Path, prefix: str = "") -> dict[str, Path]:
    """By their names from `base`. Links are left out: they could send MLflow any file of the user's."""
    found = [path, *sorted(path.rglob("*"))] if path.is_dir() else [path]
    files = (file for file in found if file.is_file() and not file.is_symlink() and file.suffix != PARTIAL_SUFFIX)
    return {(prefix / file.relative_to(base)).as_posix(): file for file in files}


def upload(client: MlflowClient, run: MlflowRun, files: Mapping[str, Path], hiding: Destination | None = None) -> None:
    for name, file in files.items():
        status = file.stat()
        if run.sent.files.get(name) == (version := [status.st_size, status.st_mtime_ns]) or run.is_deleted:
            continue
        # MLflow would refuse these for ever: a folder that starts with two dots, and a file where our logs go.
        parent = PurePosixPath("_/logs" if name == "logs" else re.sub(r"^\.\.", "__", name)).parent
        with tempfile.TemporaryDirectory() as scratch:
            source = _copy_of_log(hiding, file, Path(scratch, file.name)) if hiding else file
            client.log_artifact(run.id, str(source), parent.as_posix() if parent.parts else None)
        run.sent.files[name] = version


def _copy_of_log(destination: Destination, source: Path, target: Path) -> Path:
    """Without secrets, and from a whole line on, so that none is cut in two."""
    excess = source.stat().st_size - LARGEST_UNANNOUNCED_FILE_BYTES
    with source.open(errors="replace", newline="") as lines, target.open("w", newline="") as copy:
        if excess > 0:
            lines.seek(excess + _ROOM_FOR_NOTICE_BYTES)
            lines.readline()
            copy.write(f"--- The beginning is left out. `cumulus logs` has all of {source.name}. ---\n")
        copy.writelines(map(destination.redact, lines))
    return target
