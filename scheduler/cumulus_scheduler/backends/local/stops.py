"""Telling supervisors of the stops that are in the queue, which clients and the daemon both do."""

from contextlib import suppress

from cumulus.storage.home import Home
from cumulus_scheduler.backends.local.queue import Queue
from cumulus_scheduler.jobs.attempts import AttemptFiles, Exit
from cumulus_scheduler.jobs.folder import FOLDER_DAMAGE, JobFolder


def send_stops(home: Home, queue: Queue) -> None:
    """After the queue has them, so that whoever dies in between, the next pass tells them."""
    for row in queue.running_rows():
        if row["stop"] is not None:
            files = AttemptFiles(JobFolder.of(home, row["job_id"]), row["attempt"])
            with suppress(*FOLDER_DAMAGE):
                files.request_stop(Exit(row["stop"], row["reason"]))
