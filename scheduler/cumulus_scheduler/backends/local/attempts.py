"""Starting and settling attempts: each change to the queue, together with what it means for processes."""

import logging
import os
import sqlite3
import subprocess
import time
from contextlib import suppress
from dataclasses import replace

from cumulus.errors import CumulusError
from cumulus.home import Home
from cumulus.tracking import outbox
from cumulus_scheduler.backends.local.machine import GpuState, Machine
from cumulus_scheduler.backends.local.queue import Queue, decode_request, decode_share
from cumulus_scheduler.backends.local.standby import Standby
from cumulus_scheduler.jobs import FOLDER_DAMAGE, JobFolder
from cumulus_scheduler.learning import learn_from
from cumulus_scheduler.lifecycle import HELD_REASON, Step, next_step
from cumulus_scheduler.placement.records import Share
from cumulus_scheduler.supervision.process_tree import kill_strays
from cumulus_scheduler.supervision.records import AttemptFiles, Exit, Launch, read_exits

GPU_GONE = "its GPU is gone"

logger = logging.getLogger("cumulus")


class Attempts:
    """The daemon's side of every attempt."""

    def __init__(self, home: Home, queue: Queue, standby: Standby) -> None:
        self._home, self._queue, self._standby = home, queue, standby
        self._supervisors: dict[str, subprocess.Popen[bytes]] = {}

    def start(self, job_id: str, share: Share, reason: str, machine: Machine, protection_seconds: float) -> bool:
        """Returns False if another user's daemon took the memory first."""
        reservation = machine.reservations.publish(dict(zip(share.gpu_ids, share.vram_bytes, strict=True)))
        try:
            # Publish, then look: of two daemons that race, at least one sees the other. No lock that a user could hog.
            if self._is_overbooked(share, machine.gpus()):
                return False
            with self._queue.transaction():
                row = self._queue.row(job_id)
                if row is None or row["status"] != "pending" or row["held"]:
                    return True
                attempt, now = row["attempt"] + 1, time.time()
                protected_until = now + protection_seconds if row["evictions"] else 0
                self._queue.update(job_id, status="running", attempt=attempt, share=share, reason=reason)
                self._queue.update(job_id, started_at=now, protected_until=protected_until)
            self._launch(row, attempt, share, reason, reservation)
            return True
        finally:
            os.close(reservation)

    def settle(self, machine: Machine, gpus: list[GpuState]) -> None:
        """Move on every job whose attempt is over, whichever daemon started it."""
        for row in self._queue.running_rows():
            folder = JobFolder.of(self._home, row["job_id"])
            try:
                if not self._is_over(folder, row["attempt"]):
                    continue
                step, exit_code = self._next_step(folder, row, machine, gpus)
            except FOLDER_DAMAGE as error:
                if kill_strays(folder, row["attempt"]):
                    continue
                step, exit_code = Step("failed", str(error), decode_request(row["request"])), None
            self._supervisors.pop(row["job_id"], None)
            self._move_on(folder, step, exit_code)

    def _is_overbooked(self, share: Share, gpus: list[GpuState]) -> bool:
        free = {gpu.id: gpu.memory_bytes - gpu.foreign_bytes for gpu in gpus}
        for held in [share, *(job.shares[0] for job in self._queue.running())]:
            for gpu_id, size in zip(held.gpu_ids, held.vram_bytes, strict=True):
                free[gpu_id] = free.get(gpu_id, 0) - size
        return any(free[gpu_id] < 0 for gpu_id in share.gpu_ids)

    def _launch(self, row: sqlite3.Row, attempt: int, share: Share, reason: str, reservation: int) -> None:
        folder = JobFolder.of(self._home, row["job_id"])
        files = AttemptFiles(folder, attempt)
        try:
            limit = folder.job().spec.time_limit_seconds
            launch = Launch(
                attempt=attempt,
                gpu_ids=list(share.gpu_ids),
                share_bytes=min(share.vram_bytes, default=None),
                is_capped=decode_request(row["request"]).vram_bytes in share.vram_bytes,
                seconds_left=limit and limit - sum(exit.seconds for exit in read_exits(folder, attempt)),
            )
            files.write_launch(launch)
            folder.event_log(attempt).status("running", reason)
            self._supervisors[row["job_id"]] = self._standby.assign(row["job_id"], attempt, reservation)
            logger.info("%s attempt %d: %s", row["job_id"], attempt, reason)
        except FOLDER_DAMAGE as error:
            with suppress(*FOLDER_DAMAGE):  # `settle` then meets the same.
                files.write_exit(Exit("over_limit", f"could not start: {error}"))

    def _is_over(self, folder: JobFolder, attempt: int) -> bool:
        files = AttemptFiles(folder, attempt)
        with suppress(CumulusError):
            if files.exit() is not None:
                return True
        ours = self._supervisors.get(folder.run_id)
        if (ours is not None and ours.poll() is None) or not files.lock.acquire():
            return False
        # A supervisor that is only now starting gets the lock after us, finds this exit, and runs nothing.
        try:
            if kill_strays(folder, attempt):
                return False
            with suppress(CumulusError):
                if files.exit() is not None:
                    return True
            files.write_exit(Exit("lost", "lost its supervisor, to a kill, a reboot or a full disk"))
            return True
        finally:
            files.lock.release()

    def _next_step(
        self, folder: JobFolder, row: sqlite3.Row, machine: Machine, gpus: list[GpuState]
    ) -> tuple[Step, int | None]:
        request = decode_request(row["request"])
        job, exits = folder.job(), read_exits(folder, row["attempt"])
        learn_from(self._home, folder, job, row["attempt"])
        if exits[-1].kind == "failed" and set(decode_share(row["share"]).gpu_ids) - machine.present_ids:
            exits[-1] = replace(exits[-1], kind="lost", message=f"{exits[-1].message}; {GPU_GONE}")
            AttemptFiles(folder, row["attempt"]).write_exit(exits[-1])
        largest_gpu_bytes = machine.largest_share_bytes(gpus, request) if exits[-1].kind == "oom" else 0
        return next_step(job, request, exits, largest_gpu_bytes=largest_gpu_bytes), exits[-1].exit_code

    def _move_on(self, folder: JobFolder, step: Step, exit_code: int | None) -> None:
        with self._queue.transaction():
            row = self._queue.row(folder.run_id)
            assert row is not None
            if row["stop"] == "cancelled" and step.status != "succeeded":
                step = Step("cancelled", row["reason"], step.request)
            if step.requeues:
                self._queue.update(
                    folder.run_id,
                    status="pending",
                    reason=HELD_REASON if row["held"] else step.message,
                    request=step.request,
                    evictions=row["evictions"] + (step.status == "preempted"),
                    share=None,
                    stop=None,
                )
            else:
                self._queue.end(folder.run_id, step.status, step.message, exit_code)
            # Inside the transaction: an event may then be written twice, but is never missing.
            with suppress(*FOLDER_DAMAGE):
                step.record(folder.event_log(row["attempt"], strict=True))
            outbox.request(self._home, folder)
        logger.info("%s attempt %d: %s", folder.run_id, row["attempt"], step.status)
