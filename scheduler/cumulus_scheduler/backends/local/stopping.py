"""Stopping a running job, which clients and the daemon both do: first in the queue, and then at its supervisor."""

import sqlite3
from contextlib import suppress

from cumulus.home import Home
from cumulus_scheduler.backends.local.queue import Queue
from cumulus_scheduler.jobs import FOLDER_DAMAGE, JobFolder
from cumulus_scheduler.supervision.records import AttemptFiles, Exit, ExitKind


def mark_stopping(queue: Queue, row: sqlite3.Row, kind: ExitKind, message: str) -> None:
    """Note that a running job must stop. A cancellation overrides an eviction, and nothing overrides it."""
    if row["stop"] is None or (kind == "cancelled" != row["stop"]):
        queue.update(row["job_id"], stop=kind, reason=message)


def send_stops(home: Home, queue: Queue) -> None:
    """Tell the supervisors. After the queue has it, so that whoever dies in between, the next pass tells them."""
    for row in queue.running_rows():
        if row["stop"] is not None:
            files = AttemptFiles(JobFolder.of(home, row["job_id"]), row["attempt"])
            with suppress(*FOLDER_DAMAGE):
                files.request_stop(Exit(row["stop"], row["reason"]))
