"""Deleting old jobs, without losing what MLflow has yet to receive of them."""

import logging
import shutil
import time
from contextlib import suppress

from cumulus.storage.home import Home
from cumulus.tracking.backlog import ship_apart
from cumulus.units import format_size, parse_duration
from cumulus_scheduler.backends.interface import Backend
from cumulus_scheduler.jobs.arrays import is_unwritten
from cumulus_scheduler.jobs.folder import FOLDER_DAMAGE, JobFolder

_LONGEST_SUBMIT_SECONDS = 3600

logger = logging.getLogger("cumulus")


def cutoff_for(older_than: str | float) -> float:
    return time.time() - (0 if older_than in (0, "0") else parse_duration("older_than", older_than))


def standalone_notice(home: Home) -> str | None:
    """These go only when asked for by name, since a run's last checkpoint may be the only copy of its model."""
    from cumulus.runs.standalone.kept import kept_runs

    if size := sum(run.size_bytes for run in kept_runs(home)):
        return f"Runs outside the scheduler hold {format_size(size)} of checkpoints: see `cumulus runs`."
    return None


def clean(home: Home, backend: Backend, cutoff: float, *, dry_run: bool, force: bool) -> list[str]:
    """Of the jobs that ended by `cutoff`. Returns the ids of those that go."""
    reports = backend.reports()
    groups = {report.job_id: report.array_id or report.job_id for report in reports}
    kept = {groups[report.job_id] for report in reports if report.ended_at is None or report.ended_at > cutoff}
    waiting = {groups[report.job_id]: report.job_id for report in reports if report.status == "pending"}
    for job_id in (JobFolder.of(home, job_id).first.run_id for job_id in waiting.values()):
        with suppress(*FOLDER_DAMAGE):  # A job that waits must still learn how those before it ended.
            kept.update(groups.get(other, other) for other in backend.fetch(job_id, ()).job().spec.after)
    if not (dry_run or force):
        due = [
            backend.fetch(job_id, ("events", "logs", "artifacts"))
            for job_id, group in groups.items()
            if group not in kept and not is_unwritten(JobFolder.of(home, job_id))
        ]
        if failed := ship_apart(home, due):
            kept.update(groups[job_id] for job_id in failed)
            job_id, reason = next(iter(failed.items()))
            jobs = f"job {job_id} and {len(failed) - 1} more" if len(failed) > 1 else f"job {job_id}"
            fix = "Clean again once MLflow works, or give --force."
            logger.warning("Keeping %s, of which MLflow does not have everything: %s\n%s", jobs, reason, fix)
    job_ids = [job_id for job_id, group in groups.items() if group not in kept]
    # A submit that was killed leaves folders that no queue knows. One that is under way does so for a moment.
    stale = min(cutoff, time.time() - _LONGEST_SUBMIT_SECONDS)
    job_ids += [f.run_id for f in JobFolder.all(home) if f.run_id not in groups and f.is_abandoned(stale)]
    if not dry_run:
        for job_id in job_ids:
            shutil.rmtree(JobFolder.of(home, job_id).path, ignore_errors=True)
        backend.forget(job_ids)
    return job_ids
