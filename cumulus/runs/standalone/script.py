"""One execution of a script that trains several times. If it is cut short, a rerun skips what had finished."""

import os
import uuid
from collections import Counter
from dataclasses import dataclass, field

from cumulus.storage.files import read_record, write_record
from cumulus.storage.home import Home
from cumulus.storage.locks import ProcessLock
from cumulus.storage.run_folder import RunFolder

FORMAT_VERSION = 1
_RECORD = "script.json"


@dataclass
class Script:
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    finished_fits: Counter[str] = field(default_factory=Counter)
    """By class of module."""
    finished_summaries: list[tuple[str, str]] = field(default_factory=list)
    """Checksums of where each of those was called, and of what it trained."""
    is_catching_up: bool = False
    """It is passing through runs that an interrupted execution had finished."""

    def enter(self, home: Home, run: RunFolder) -> ProcessLock:
        """Make `run` a part of this execution. The file of the returned lock marks it as unfinished until removed."""
        if record := read_record(run.path / _RECORD, FORMAT_VERSION):
            self.id = record["script"]
        write_record(run.path / _RECORD, {"script": self.id, "slurm_start": _slurm_start()}, FORMAT_VERSION)
        mark = _mark(home, self.id)
        mark.acquire(timeout=1)
        return mark

    def takes_over(self, home: Home, run: RunFolder) -> bool:
        """Whether the execution that finished `run` was cut short after it. Then this one must not repeat it."""
        record = read_record(run.path / _RECORD, FORMAT_VERSION)
        if record is None:
            return False
        if self.is_catching_up and record["script"] == self.id:
            return True
        # Slurm has requeued the job during whatever the script does after its last fit.
        (job, restarts), (old_job, old_restarts) = _slurm_start(), record["slurm_start"]
        if job is not None and job == old_job and restarts > old_restarts:
            return True
        mark = _mark(home, record["script"])
        return mark.path.exists() and not mark.is_held()


def is_script_unfinished(home: Home, run: RunFolder) -> bool:
    """Whether a later run of the same execution is still going, or was cut short."""
    record = read_record(run.path / _RECORD, FORMAT_VERSION)
    return record is not None and _mark(home, record["script"]).path.exists()


def slurm_restarts() -> int:
    return int(os.environ.get("SLURM_RESTART_COUNT") or 0)


def _slurm_start() -> tuple[str | None, int]:
    return os.environ.get("SLURM_JOB_ID"), slurm_restarts()


def _mark(home: Home, script_id: str) -> ProcessLock:
    return ProcessLock(home.runs / f"{script_id}.unfinished")
