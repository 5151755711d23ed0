"""Telling a job of a stop that is in the queue, which clients and the daemon both do."""

from contextlib import suppress

from cumulus.storage.home import Home
from cumulus.tracking import outbox
from cumulus_scheduler.backends.local.queue import Queue
from cumulus_scheduler.jobs.arrays import is_unwritten
from cumulus_scheduler.jobs.attempts import AttemptFiles, Exit
from cumulus_scheduler.jobs.folder import FOLDER_DAMAGE, JobFolder
from cumulus_scheduler.jobs.lifecycle import JobState, Transition


def send_stops(home: Home, queue: Queue) -> None:
    """After the queue has them, so that whoever dies in between, the next pass tells them."""
    for row in queue.running_rows():
        if row["stop"] is not None:
            files = AttemptFiles(JobFolder.of(home, row["job_id"]), row["attempt"])
            with suppress(*FOLDER_DAMAGE):
                files.request_stop(Exit(row["stop"], row["reason"]))


def record_ending(home: Home, job_id: str, transition: Transition[JobState], *, strict: bool = False) -> None:
    """Of a job that was waiting. A task that has no folder yet is told when it gets one."""
    with suppress(*FOLDER_DAMAGE):
        if not is_unwritten(folder := JobFolder.of(home, job_id)):
            transition.recorded(folder.event_log(transition.state.attempt, strict=strict))
            outbox.request(home, folder)
