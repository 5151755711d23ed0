"""Where jobs run on a worker. A job has the same path on every one, since scripts keep paths in what they save."""

import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from cumulus.storage.locks import ProcessLock
from cumulus_scheduler.supervision.process_tree import kill_all, marked_processes

_PREFIX = "cumulus-job-"
_LOCK = "runner.lock"
_PATIENCE_SECONDS = 15
_MAKING_SECONDS = 60


def usual_berth(parent: Path, job_id: str) -> Path:
    return parent / f"{_PREFIX}{job_id}"


@contextmanager
def berth_for(parent: Path, job_id: str) -> Iterator[Path]:
    """An empty, private folder. It is not the usual one if that stays taken, as by another worker on this machine."""
    parent.mkdir(parents=True, exist_ok=True)
    berth, usual = Path(tempfile.mkdtemp(prefix=f"{_PREFIX}{job_id}.", dir=parent)), usual_berth(parent, job_id)
    deadline = time.monotonic() + _PATIENCE_SECONDS
    with ProcessLock(berth / _LOCK):
        try:
            while berth != usual and time.monotonic() < deadline:
                try:
                    berth = berth.rename(usual)
                except OSError:
                    clear_if_abandoned(usual)
                    time.sleep(0.1)
            yield berth
        finally:
            shutil.rmtree(berth, ignore_errors=True)


def clear_abandoned(parent: Path) -> None:
    for berth in parent.glob(f"{_PREFIX}*"):
        clear_if_abandoned(berth)


def clear_if_abandoned(berth: Path) -> None:
    """A process that has outlived its attempt would pass for the owner's, and keep the machine closed for good."""
    with suppress(OSError):
        status = berth.lstat()
        is_new = "." in berth.name and time.time() - status.st_mtime < _MAKING_SECONDS
        if status.st_uid == os.getuid() and not (berth.is_symlink() or is_new or ProcessLock(berth / _LOCK).is_held()):
            kill_all(marked_processes(lambda variables: Path(variables.get("CUMULUS_JOB_FOLDER", "")).parent == berth))
            shutil.rmtree(berth)
