"""The process on a member's machine that brings back what jobs write, for MLflow, for as long as any is under way."""

import logging
import os
import sys
import time
from collections import Counter

from cumulus.storage.home import Home
from cumulus.storage.locks import ProcessLock
from cumulus.tracking import outbox
from cumulus_scheduler.backends.pool.backend import TRACKED, PoolBackend, courier_lock
from cumulus_scheduler.backends.pool.condor import CondorError, UnreachableError
from cumulus_scheduler.backends.pool.options import PoolSettings
from cumulus_scheduler.backends.pool.roles import Role
from cumulus_scheduler.jobs.folder import FOLDER_DAMAGE, JobFolder

_PAUSE_SECONDS = 5.0
_MOST_FAILURES = 20

logger = logging.getLogger("cumulus")


def serve(home: Home) -> None:
    member, backend = Role(home, "member"), PoolBackend(home, PoolSettings())
    lock, failures = courier_lock(member), Counter[tuple[str, str]]()
    if not lock.acquire(timeout=1):
        return
    followed: dict[str, ProcessLock] = {}
    while member.is_taken:
        time.sleep(_PAUSE_SECONDS)
        under_way = filter(backend.is_under_way, backend.reports())
        due = [job for job in under_way if failures[job.job_id, job.status] < _MOST_FAILURES]
        for job_id in followed.keys() - {job.job_id for job in due if job.status == "running"}:
            followed.pop(job_id).release()
        try:
            for report in due:
                try:
                    if report.status != "pending":
                        backend.bring(report, TRACKED)
                    # Or the shipper would end after each fetch, and the next would import MLflow again.
                    if report.status == "running" and report.job_id not in followed:
                        followed[report.job_id] = outbox.follow(home, JobFolder.of(home, report.job_id))
                    failures[report.job_id, report.status] = 0
                except UnreachableError:
                    raise
                except (OSError, *FOLDER_DAMAGE) as error:
                    failures[report.job_id, report.status] += 1
                    logger.warning("Could not fetch %s: %s", report.job_id, error)
            backend.learn()
        except CondorError:
            continue  # The machine has slept, or left the network.
        if not due:
            return


if __name__ == "__main__":
    logging.basicConfig(stream=sys.stderr, format="%(asctime)s %(message)s")
    os.nice(10)
    serve(Home.locate())
