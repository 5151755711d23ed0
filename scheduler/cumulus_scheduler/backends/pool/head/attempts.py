"""The head's side of every attempt, each of which is one HTCondor job that is pinned to a worker."""

import logging
import math
import secrets
import shutil
import sqlite3
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from typing import Any

from cumulus.errors import CumulusError
from cumulus.storage.files import read_record, write_record
from cumulus_scheduler.backends.local import changes
from cumulus_scheduler.backends.local.queue import Queue, decode_request, decode_share, state_of
from cumulus_scheduler.backends.pool.condor import Ad, CondorError, Head, quoted
from cumulus_scheduler.backends.pool.configuration import LEASE_SECONDS, UPLOAD_SECONDS
from cumulus_scheduler.backends.pool.head.machines import Machines, Workstation
from cumulus_scheduler.backends.pool.head.roll import Roll
from cumulus_scheduler.backends.pool.head.store import Store
from cumulus_scheduler.backends.pool.offer import as_node, checker
from cumulus_scheduler.backends.pool.order import ASSIGNMENT, TOLD_TO_LEAVE, evicted_by
from cumulus_scheduler.backends.pool.packs import Shelf, write_compressed
from cumulus_scheduler.backends.pool.roles import Role, identity
from cumulus_scheduler.jobs import lifecycle
from cumulus_scheduler.jobs.attempts import FORMAT_VERSION, AttemptFiles, Exit, launch_on, read_exits
from cumulus_scheduler.jobs.folder import FOLDER_DAMAGE
from cumulus_scheduler.jobs.history import learn_from
from cumulus_scheduler.jobs.spare import is_lack_of_room
from cumulus_scheduler.jobs.stalls import count_stalls
from cumulus_scheduler.placement.records import Share

ATTRIBUTES = ("CumulusAttempt", "CumulusBoot", "JobStatus", "NumJobStarts", "HoldReason", "EnteredCurrentStatus")
_LINE = "line.json"
_NOT_STARTED = ("could not start", "its requirements could not be installed")
_REST_SECONDS = 30
_NEWS_SECONDS = 3
"""A worker's ad may say that it has closed so much later than its job does."""
_IDLE, _RUNNING = 1, 2
_LONGEST_MATCH_SECONDS = 120

logger = logging.getLogger("cumulus")


class PinnedAttempts:
    def __init__(self, head: Role, queue: Queue, store: Store, condor: Head) -> None:
        self._head, self._queue, self._store, self._condor = head, queue, store, condor
        self._vacated: set[int] = set()
        self.unfit: dict[str, frozenset[str]] = {}
        """By job or array, the workers that could not start it."""

    def start(self, job_id: str, share: Share, reason: str, worker: Workstation, protection_seconds: float) -> None:
        """If HTCondor does not get it, `settle` finds it lost."""
        if (state := changes.start(self._queue, job_id, share, reason, protection_seconds)) is None:
            return
        self._queue.update(job_id, simulated=worker.offer.simulated and bool(share.gpu_ids))
        try:
            self._submit(job_id, state, share, reason, worker)
            logger.info("%s attempt %d: %s", job_id, state.attempt, reason)
        except CondorError:
            raise
        except FOLDER_DAMAGE as error:
            self._files(job_id, state.attempt).write_exit(Exit("over_limit", f"could not start: {error}"))

    def receive(
        self, member: str, sent: Shelf, job_id: str, attempt: int, secret: str, number: int, exit: dict[str, Any] | None
    ) -> None:
        """Only from the attempt that the queue takes to be running, so one that was given up can undo nothing."""
        row, files = self._queue.row(job_id), self._files(job_id, attempt)
        if row is None or (self._store.owner(job_id), row["status"], row["attempt"]) != (member, "running", attempt):
            return
        line = self._line(job_id, attempt)
        if files.exit() or not secrets.compare_digest(secret, line["secret"]) or number <= line["number"]:
            return
        try:
            self._store.shelf(job_id).take(sent)
        except (CumulusError, FileNotFoundError) as error:  # All that it sends later would build on this.
            exit = asdict(Exit("lost", f"sent the head something incomplete ({error})"))
        if exit is not None:
            files.write_exit(checker(Exit)(exit))
        write_record(files.path / _LINE, {**line, "number": number}, FORMAT_VERSION)

    def give_up(self, job_ids: Sequence[str]) -> None:
        """On those of these that run, and that will not be heard from again."""
        for row in self._queue.running_rows():
            if row["job_id"] in job_ids:
                self._files(row["job_id"], row["attempt"]).write_exit(Exit("lost", "was shut out of the pool"))

    def settle(self, ads: Sequence[Ad], machines: Machines, lost_seconds: float) -> list[int]:
        """Move on each job whose attempt is over, and stop those that must. Returns the HTCondor jobs to remove."""
        unclaimed, workers = {ad["CumulusAttempt"]: ad for ad in ads}, machines.workers
        for row in self._queue.running_rows():
            job_id, attempt = row["job_id"], row["attempt"]
            ad, worker = unclaimed.get(f"{job_id}.{attempt}"), workers.get(decode_share(row["share"]).node)
            patience = lost_seconds if machines.has_listened(lost_seconds) else math.inf
            if exit := self._files(job_id, attempt).exit() or _without_word(row, ad, worker, patience):
                self._conclude(row, self._blaming(worker, row, exit, machines) if worker else exit, worker, workers)
                continue
            assert ad is not None
            del unclaimed[ad["CumulusAttempt"]]
            # A closed worker vacates its jobs itself. Asked a second time, HTCondor stalls for the rest of the lease.
            if row["stop"] and worker and not worker.offer.closed and ad["ClusterId"] not in self._vacated:
                with suppress(CondorError):  # It has just ended, or else the next pass tries again.
                    self._condor.act("condor_vacate_job", [ad["ClusterId"]])
                    self._vacated.add(ad["ClusterId"])
        self._vacated &= {ad["ClusterId"] for ad in ads}
        return [ad["ClusterId"] for ad in unclaimed.values()]

    def _blaming(self, worker: Workstation, row: sqlite3.Row, exit: Exit, machines: Machines) -> Exit:
        """Keep jobs from a worker that would only swallow them, and let another try what it could not start."""
        if exit.kind == "lost" and not row["stop"] and not self._line(row["job_id"], row["attempt"])["number"]:
            machines.rest(worker.name, _REST_SECONDS, "has just lost a job")
        if exit.kind == "preempted" and exit.message.startswith(evicted_by(worker.name, "")):
            why = exit.message.removeprefix(evicted_by(worker.name, "")).partition(";")[0]
            machines.rest(worker.name, _NEWS_SECONDS, why)
        if exit.kind == "failed" and exit.message.startswith(_NOT_STARTED):
            group, request = row["job_id"].partition("_")[0], decode_request(row["request"])
            unfit = self.unfit.get(group, frozenset()) | {worker.name}
            others = (each for each in machines.workers.values() if each.name not in unfit and not each.closed)
            if any(as_node(each.report()).could_host(request) for each in others):
                self.unfit[group] = unfit
                return replace(exit, kind="lost")
        return exit

    def _line(self, job_id: str, attempt: int) -> dict[str, Any]:
        """The secret that only this attempt's worker has, and the number of its last letter."""
        return read_record(self._files(job_id, attempt).path / _LINE, FORMAT_VERSION) or {"secret": "", "number": 0}

    def _files(self, job_id: str, attempt: int) -> AttemptFiles:
        return AttemptFiles(self._store.folder(job_id), attempt)

    def _submit(self, job_id: str, state: lifecycle.JobState, share: Share, reason: str, worker: Workstation) -> None:
        store, terms = self._store, self._head.terms()
        order, stage = store.order(job_id), store.stage(job_id, state.attempt)
        Shelf(stage).take(store.shelf(job_id))
        store.timeline(job_id, state.attempt).status("running", reason)
        if (invited := Roll(self._head).current("member").get(store.owner(job_id) or "")) is None:
            raise CumulusError("its owner's invitation has been revoked")
        launch = launch_on(share, state.request, order.job(), store.folder(job_id), state.attempt)
        line = {"secret": secrets.token_hex(), "number": 0}
        write_record(self._files(job_id, state.attempt).path / _LINE, line, FORMAT_VERSION)
        assignment = {
            "order": vars(order),
            "launch": asdict(launch),
            "vram_bytes": share.vram_bytes,
            "secret": line["secret"],
        }
        write_compressed(
            stage / ASSIGNMENT, {**assignment, "host": terms.host, "port": terms.port, "token": invited.jobs_token}
        )
        is_there = f"TARGET.AuthenticatedIdentity == {quoted(identity('worker', worker.name))}"
        description = {
            "arguments": "$(Cluster)",
            "should_transfer_files": "YES",
            "transfer_input_files": f"{ASSIGNMENT},indexes,blobs",
            "transfer_output_files": '""',
            "request_memory": 1,
            "request_disk": 1,
            "job_lease_duration": LEASE_SECONDS,
            "job_max_vacate_time": round(order.job().grace_seconds + UPLOAD_SECONDS),
            "want_graceful_removal": "false",
            "MY.LimitDirectoryAccess": quoted(str(stage)),
            # In full, or condor_submit adds conditions on the system, the disk and the memory.
            "MY.Requirements": f"{is_there} && TARGET.DaemonStartTime == {worker.boot} && MY.NumJobStarts == 0",
            "MY.CumulusAttempt": quoted(f"{job_id}.{state.attempt}"),
            "MY.CumulusBoot": worker.boot,
        }
        self._condor.submit(description, folder=stage)

    def _conclude(
        self, row: sqlite3.Row, exit: Exit, worker: Workstation | None, workers: Mapping[str, Workstation]
    ) -> None:
        job_id, attempt, folder = row["job_id"], row["attempt"], self._store.folder(row["job_id"])
        cause = row["reason"] if row["stop"] else _leaving(row, worker)
        exit = replace(exit, message=exit.message.replace(TOLD_TO_LEAVE, cause))
        self._files(job_id, attempt).write_exit(exit)
        self._store.clear_stage(job_id, attempt)
        try:
            job, exits = self._store.order(job_id).job(), read_exits(folder, attempt)
            self._store.unpack_events(job_id)
            learn_from(self._head.home, folder, replace(job, simulated=bool(row["simulated"])), attempt)
            request = decode_request(row["request"])
            sizes = (as_node(each.report()).largest_share_bytes(request) for each in workers.values())
            largest = max(sizes, default=0) if exit.kind == "oom" else 0
            transition = lifecycle.after_attempt(
                job, state_of(row), exits, largest, time.time(), count_stalls(folder, exits)
            )
        except Exception as error:  # Whatever one job has sent must not hold up the others.
            if is_lack_of_room(error):
                raise
            transition = lifecycle.after_damage(state_of(row), str(error), time.time())
        shutil.rmtree(folder.events, ignore_errors=True)
        with suppress(*FOLDER_DAMAGE):
            transition.recorded(self._store.timeline(job_id, attempt))
        changes.end_attempt(self._queue, job_id, transition, exit.exit_code)
        logger.info("%s attempt %d: %s", job_id, attempt, transition.events[0][0])


def _without_word(row: sqlite3.Row, ad: Ad | None, worker: Workstation | None, lost_seconds: float) -> Exit | None:
    """How an attempt ended that has not said so itself, or None if it goes on."""
    name, seconds = decode_share(row["share"]).node, time.time() - row["started_at"]
    if worker is None:
        return Exit("preempted", TOLD_TO_LEAVE, seconds=seconds)
    if ad is not None and worker.boot not in (None, ad["CumulusBoot"]):
        return Exit("lost", f"lost its worker: {name} has restarted", seconds=seconds)
    if worker.silence() > lost_seconds:
        return Exit("lost", f"lost its worker: {name} was silent for {lost_seconds:g} s", seconds=seconds)
    if ad is not None and ad["JobStatus"] == _RUNNING:
        return None
    if row["stop"] or worker.offer.closed:
        return Exit("preempted", TOLD_TO_LEAVE, seconds=seconds)
    if ad is not None and ad["JobStatus"] == _IDLE and not ad["NumJobStarts"]:
        has_waited = time.time() - ad["EnteredCurrentStatus"] > _LONGEST_MATCH_SECONDS
        return Exit("lost", f"was not started by HTCondor on {name}") if has_waited else None
    why = ad.get("HoldReason") if ad else None
    return Exit("lost", f"was lost on {name}: {why or 'see the logs there, under CUMULUS_HOME/pool/worker/log'}")


def _leaving(row: sqlite3.Row, worker: Workstation | None) -> str:
    why = (worker.offer.closed or "told it to leave") if worker else "has left the pool"
    return evicted_by(decode_share(row["share"]).node, why)
