"""Bringing the job folders into line with Slurm, and passing on what jobs did while no command was running."""

import logging
import re
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from cumulus.errors import CumulusError
from cumulus.storage.files import read_record, write_record
from cumulus.storage.home import Home
from cumulus.storage.locks import ProcessLock
from cumulus.tracking import outbox
from cumulus_scheduler.backends.slurm import endings
from cumulus_scheduler.backends.slurm.commands import SlurmError
from cumulus_scheduler.backends.slurm.drains import login_folder
from cumulus_scheduler.backends.slurm.ledger import EmptyLedgerError, Entry, Ledger
from cumulus_scheduler.backends.slurm.queue import SlurmJob, read_accounts, read_queue
from cumulus_scheduler.backends.slurm.sbatch import confirm, holds, resubmit, unpin, withdraw
from cumulus_scheduler.jobs import lifecycle
from cumulus_scheduler.jobs.folder import JobFolder
from cumulus_scheduler.jobs.history import learn_from
from cumulus_scheduler.jobs.lifecycle import Stop

FORMAT_VERSION = 1
DOUBT_SECONDS = 180
"""For this long after a call of sbatch with no answer, the job may yet turn up."""

_SCRIPT = re.compile(r"(?P<jobs>.*)/(?P<job>[0-9a-f]{8})(_0)?/slurm/batch-(?P<token>[0-9a-f]+)\.sh")
_STOPS: dict[str | None, Stop] = {"CANCELLED": "cancelled", "TIMEOUT": "time limit", "PREEMPTED": "preempted"}

logger = logging.getLogger("cumulus")
Entries = list[tuple[Ledger, Entry]]


def read_entries(home: Home, job_id: str | None = None) -> Entries:
    """Of that job, that array's tasks, or all jobs. Other nodes get real paths, since they may not see the home."""
    jobs = home.jobs.resolve()
    paths = jobs.glob("*") if job_id is None else [jobs / job_id]
    if job_id is not None and not (jobs / job_id).exists():
        paths = jobs.glob(f"{job_id}_*")
    entries = []
    for ledger in (Ledger(JobFolder(path)) for path in paths):
        try:
            entry = ledger.read()
            if job_id is None:
                ledger.folder.job()  # A damaged one is left out here, or it would stop every command.
            entries.append((ledger, entry))
        except (FileNotFoundError, NotADirectoryError, EmptyLedgerError):
            continue  # Another backend's, or just being written or removed.
        except CumulusError as error:
            if job_id is not None:
                raise
            logger.warning("%s", error)
    return entries


class Watch:
    """Asks Slurm at most once in `poll_seconds`, however many commands and threads want to know."""

    def __init__(self, home: Home, poll_seconds: float) -> None:
        self._home, self._poll_seconds = home, poll_seconds
        self._record = login_folder(home) / "last-look.json"

    def catch_up(self) -> Mapping[str, str]:
        """Returns what Slurm last said of each waiting job, by Slurm's id. Under "" is why it said nothing."""
        last = read_record(self._record, FORMAT_VERSION) or {"time": 0.0, "reasons": {}}
        lock = ProcessLock(login_folder(self._home) / "look.lock")
        if abs(time.time() - last["time"]) < self._poll_seconds or not self._home.jobs.exists() or not lock.acquire():
            return dict(last["reasons"])
        try:
            entries = read_entries(self._home)
            try:
                reasons = self._reconcile([(ledger, entry) for ledger, entry in entries if _may_be_in_slurm(entry)])
            except SlurmError as error:
                reasons = {"": str(error)}
            write_record(self._record, {"time": time.time(), "reasons": reasons}, FORMAT_VERSION)
            for ledger, entry in entries:
                if entry.status == "running":
                    outbox.request(self._home, ledger.folder, start=False)
            self.pass_on(entries)
            outbox.start_shipper(self._home)
            return reasons
        finally:
            lock.release()

    def pass_on(self, entries: Entries) -> None:
        """To the history and to MLflow, which compute nodes leave alone."""
        behind = [(ledger, entry) for ledger, entry in entries if _as_passed_on(entry, entry) != entry]
        for ledger, entry in behind:
            job = ledger.folder.job()
            for attempt in range(entry.learned + 1, _as_passed_on(entry, entry).learned + 1):
                learn_from(self._home, ledger.folder, job, attempt)
            outbox.request(self._home, ledger.folder, start=False)
            ledger.change(partial(_as_passed_on, entry))
        if behind:
            outbox.start_shipper(self._home)

    def _reconcile(self, entries: Entries) -> dict[str, str]:
        """The entries were read before Slurm is asked. So if one has not changed since, the answer is about it."""
        if not entries:
            return {}
        queue = self._sort_out(read_queue())
        forgotten = [entry.slurm_id for ledger, entry in entries if _is_forgotten(entry, queue.get(ledger.folder.path))]
        accounts = read_accounts([slurm_id for slurm_id in forgotten if slurm_id]) if forgotten else {}
        for ledger, entry in entries:
            job = queue.get(ledger.folder.path)
            state = job.state if job else accounts.get((entry.slurm_id or "", str(ledger.common)))
            if not entry.ended_at and entry.ticket and _has_moved_on(entry, job):
                ledger.change(partial(_moved_on, ledger, entry, job, state))
            elif job and job.state == "PENDING" and job.reason != "None" and entry.ticket and entry.ticket.pinned_nodes:
                unpin(ledger, job.slurm_id)
        resubmit(self._home, [ledger for ledger, _ in entries])
        return {job.slurm_id: job.reason for job in queue.values() if job.state == "PENDING"}

    def _sort_out(self, queue: Sequence[SlurmJob]) -> dict[Path, SlurmJob]:
        """By job folder, the Slurm jobs that hold a ticket. Those of ours that should not be there are cancelled."""
        jobs, found, strays = self._home.jobs.resolve(), {}, []
        for job in queue:
            if (script := _SCRIPT.fullmatch(job.script)) is None or Path(script["jobs"]) != jobs:
                continue
            _, underscore, task = job.slurm_id.partition("_")
            try:
                known = read_entries(self._home, f"{script['job']}{underscore}{task}")
            except CumulusError:
                continue
            for ledger, entry in known[:1]:
                has_ticket = holds(entry, script["token"], job.slurm_id)
                if has_ticket:
                    found[ledger.folder.path] = job
                    if entry.slurm_id is None:
                        confirm(ledger, script["token"], job.slurm_id)
                is_unwanted = job.state == "PENDING" and (entry.ended_at or not has_ticket)
                if is_unwanted or (has_ticket and entry.stop == "cancelled" and job.state in ("RUNNING", "SUSPENDED")):
                    strays.append(job.slurm_id)
        withdraw(strays)
        return found


def _may_be_in_slurm(entry: Entry) -> bool:
    """Also one that has just been cancelled, since the controller may have been out of reach then."""
    return not entry.ended_at or (entry.status == "cancelled" and time.time() - entry.ended_at < 3600)


def _is_forgotten(entry: Entry, job: SlurmJob | None) -> bool:
    return job is None and entry.slurm_id is not None and not entry.ended_at


def _has_moved_on(entry: Entry, job: SlurmJob | None) -> bool:
    """Whether Slurm is past the state that the entry has, and no process of the job will say so."""
    assert entry.ticket is not None
    if job is None:
        return entry.slurm_id is not None or time.time() - entry.ticket.issued_at > DOUBT_SECONDS
    is_waiting = job.state == "PENDING" and job.restarts > (entry.ticket.restarts or 0)
    return job.has_ended or (entry.status == "running" and is_waiting)


def _moved_on(ledger: Ledger, seen: Entry, job: SlurmJob | None, state: str | None, entry: Entry) -> Entry | None:
    if entry != seen:
        return None
    if entry.status == "running":
        if job is not None and not job.has_ended:
            return endings.settled(ledger, lifecycle.stopping(entry, "requeued"))
        silence = endings.OUT_OF_RAM if state == "OUT_OF_MEMORY" else endings.VANISHED
        entry = endings.settled(ledger, lifecycle.stopping(entry, _STOPS.get(state)), silence)
        return entry if entry.ended_at else replace(entry, ticket=None)
    if entry.slurm_id is None or state in ("NODE_FAIL", "BOOT_FAIL", "PREEMPTED"):
        return replace(entry, ticket=None)
    if state == "CANCELLED":
        return endings.ended(ledger, entry, "cancelled", "cancelled through Slurm")
    if state is None and (entry.attempt or not ledger.log_tail()):
        message = f"Slurm job {entry.slurm_id} left the queue while it waited, most likely through scancel"
        return endings.ended(ledger, entry, "cancelled", message)
    words = ledger.log_tail() or f"It wrote no log. Compute nodes must see {ledger.folder.path}: see slurm_scratch."
    ending = f"ended as {state}" if state else "ended"
    return endings.ended(ledger, entry, "failed", f"Slurm job {entry.slurm_id} {ending} before it started. {words}")


def _as_passed_on(seen: Entry, entry: Entry) -> Entry:
    learned = max(entry.learned, seen.attempt - (seen.status == "running"))
    return replace(entry, learned=learned, is_shipped=entry.is_shipped or seen.ended_at is not None)
