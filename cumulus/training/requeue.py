"""Putting a plain `sbatch` job back in the queue. Slurm does not do so for a job that exits within its grace time."""

import logging
import os
import re
import subprocess

_TIMEOUT_SECONDS = 20

logger = logging.getLogger("cumulus")


def requeue_slurm_job() -> bool:
    """Requeue the batch job that this process belongs to, unless there is none or somebody cancelled it."""
    job = os.environ.get("SLURM_JOB_ID", "")
    # The last task of an array has the array's own id, and requeueing that would restart its siblings.
    if "SLURM_ARRAY_TASK_ID" in os.environ:
        job = f"{os.environ.get('SLURM_ARRAY_JOB_ID', '')}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    if not re.fullmatch(r"\d+(_\d+)?", job):
        return False
    try:
        facts = dict(re.findall(r"\b(JobState|Reason|BatchFlag)=(\S+)", _scontrol("show", "job", job)))
        is_ending = facts.get("JobState", "RUNNING") != "RUNNING" and facts.get("Reason") != "TimeLimit"
        if is_ending or facts.get("BatchFlag") == "0":
            return False
        _scontrol("requeue", job)
    except (OSError, subprocess.SubprocessError) as error:
        logger.error("Could not requeue Slurm job %s: %s", job, getattr(error, "stderr", None) or error)
        return False
    return True


def _scontrol(*arguments: str) -> str:
    command = ["scontrol", *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=True, timeout=_TIMEOUT_SECONDS).stdout
