"""What Slurm knows of our jobs."""

import os
from collections.abc import Sequence
from dataclasses import dataclass

from cumulus_scheduler.backends.slurm.commands import OutageError, SlurmError, parse_time, run, table

_COLUMNS = ("JobArrayID", "State", "Reason", "RestartCnt", "TimeLeft", "PreemptTime", "Command")
_ENDED = (
    *("BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED"),
    *("NODE_FAIL", "OUT_OF_MEMORY", "PREEMPTED", "TIMEOUT"),
)


@dataclass(frozen=True)
class SlurmJob:
    slurm_id: str
    """ARRAY_TASK for a task."""
    state: str
    reason: str
    restarts: int
    seconds_left: float | None
    is_preempted: bool
    script: str

    @property
    def has_ended(self) -> bool:
        return self.state in _ENDED


def own_id() -> str:
    """Inside a job. The last task of an array has the array's id as SLURM_JOB_ID, which also names its siblings."""
    if "SLURM_ARRAY_TASK_ID" in os.environ:
        return f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    return os.environ["SLURM_JOB_ID"]


def read_queue() -> list[SlurmJob]:
    """All of this user's jobs that the controller remembers, in one question."""
    return _read(f"--user={os.getuid()}")


def read_job(slurm_id: str) -> SlurmJob | None:
    try:
        return next((job for job in _read(f"--jobs={slurm_id}") if job.slurm_id == slurm_id), None)
    except SlurmError as error:
        if "Invalid job id" in str(error):
            return None
        raise


def read_accounts(slurm_ids: Sequence[str]) -> dict[tuple[str, str], str]:
    """By id and working folder, the last state of jobs that the controller has forgotten. Empty without accounting."""
    options = ("--allocations", "--noheader", "--parsable2", "--format=JobID,State,WorkDir")
    arrays = sorted({slurm_id.partition("_")[0] for slurm_id in slurm_ids})
    try:
        lines = run("sacct", *options, f"--jobs={','.join(arrays)}").splitlines()
    except OutageError:
        raise
    except SlurmError:
        return {}
    rows = [line.split("|", 2) for line in lines if line.count("|") >= 2]
    states = {(slurm_id, folder): state.partition(" ")[0] for slurm_id, state, folder in rows}
    return {key: state for key, state in states.items() if state in _ENDED}


def _read(selection: str) -> list[SlurmJob]:
    rows = table("squeue", _COLUMNS, "--states=all", "--array", selection)
    return [
        SlurmJob(slurm_id, state, reason, int(restarts), parse_time(left), preempted not in ("N/A", "None"), script)
        for slurm_id, state, reason, restarts, left, preempted, script in rows
    ]
