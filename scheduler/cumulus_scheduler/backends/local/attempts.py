"""Starting and settling attempts: each change to the queue, together with what it means for processes."""

import logging
import os
import sqlite3
import subprocess
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial

from cumulus.errors import CumulusError
from cumulus.storage.home import Home
from cumulus.tracking import outbox
from cumulus_scheduler.backends.local import changes
from cumulus_scheduler.backends.local.machine import GpuState, Machine, free_bytes
from cumulus_scheduler.backends.local.queue import Queue, decode_request, decode_share, state_of
from cumulus_scheduler.backends.local.reservations import Compute
from cumulus_scheduler.backends.local.standby import Standby
from cumulus_scheduler.jobs import lifecycle
from cumulus_scheduler.jobs.arrays import write_task
from cumulus_scheduler.jobs.attempts import AttemptFiles, Exit, launch_on, read_exits
from cumulus_scheduler.jobs.folder import FOLDER_DAMAGE, JobFolder
from cumulus_scheduler.jobs.history import learn_from
from cumulus_scheduler.jobs.lifecycle import JobState, Transition
from cumulus_scheduler.jobs.stalls import count_stalls
from cumulus_scheduler.placement.records import Node, Share
from cumulus_scheduler.supervision.process_tree import kill_strays

GPU_GONE = "its GPU is gone"

logger = logging.getLogger("cumulus")


class Attempts:
    """The daemon's side of every attempt."""

    def __init__(self, home: Home, queue: Queue, standby: Standby) -> None:
        self._home, self._queue, self._standby = home, queue, standby
        self._supervisors: dict[str, subprocess.Popen[bytes]] = {}

    def start(self, job_id: str, share: Share, reason: str, machine: Machine, protection_seconds: float) -> bool:
        """Returns False if another user's daemon took the room first."""
        if (row := self._queue.row(job_id)) is None:
            return True
        compute = Compute.of(decode_request(row["request"]))
        reservation = machine.reservations.publish(dict(zip(share.gpu_ids, share.vram_bytes, strict=True)), compute)
        try:
            # Publish, then look: of two daemons that race, at least one sees the other. No lock that a user could hog.
            if self._is_overbooked(share, compute, machine.node(machine.gpus(), shared=True)):
                return False
            if state := changes.start(self._queue, job_id, share, reason, protection_seconds):
                self._launch(row, state.attempt, share, reason, reservation)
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
                exits, largest_bytes = self._observe(folder, row, machine, gpus)
                change = partial(
                    lifecycle.after_attempt,
                    folder.job(),
                    exits=exits,
                    largest_gpu_bytes=largest_bytes,
                    stalls=count_stalls(folder, exits),
                )
                exit_code = exits[-1].exit_code
            except FOLDER_DAMAGE as error:
                if kill_strays(folder, row["attempt"]):
                    continue
                change, exit_code = partial(lifecycle.after_damage, message=str(error)), None
            self._supervisors.pop(row["job_id"], None)
            self._store(folder, change, exit_code)

    def _is_overbooked(self, share: Share, compute: Compute, node: Node) -> bool:
        held = [(share, compute), *((job.shares[0], Compute.of(job.request)) for job in self._queue.running())]
        free = free_bytes(node, (each for each, _ in held))
        foreign_sm = {gpu.id: gpu.foreign_sm_percent for gpu in node.gpus}
        for gpu_id in share.gpu_ids:
            sm = foreign_sm.get(gpu_id, 100) + sum(used.sm_percent for each, used in held if gpu_id in each.gpu_ids)
            if free[gpu_id] < 0 or (compute.sm_percent and sm > 100):
                return True
        cpu = node.foreign_cpu_milli + sum(used.cpu_milli for _, used in held)
        ram = node.foreign_ram_bytes + sum(used.ram_bytes for _, used in held)
        return (compute.cpu_milli > 0 and cpu > node.cpu_milli) or (compute.ram_bytes > 0 and ram > node.ram_bytes)

    def _launch(self, row: sqlite3.Row, attempt: int, share: Share, reason: str, reservation: int) -> None:
        folder = JobFolder.of(self._home, row["job_id"])
        files = AttemptFiles(folder, attempt)
        try:
            write_task(folder)
            files.write_launch(launch_on(share, decode_request(row["request"]), folder.job(), folder, attempt))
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

    def _observe(
        self, folder: JobFolder, row: sqlite3.Row, machine: Machine, gpus: list[GpuState]
    ) -> tuple[list[Exit], int]:
        """How each attempt ended, and the most memory that another could have."""
        exits = read_exits(folder, row["attempt"])
        learn_from(self._home, folder, folder.job(), row["attempt"])
        if exits[-1].kind == "failed" and set(decode_share(row["share"]).gpu_ids) - machine.present_ids:
            exits[-1] = replace(exits[-1], kind="lost", message=f"{exits[-1].message}; {GPU_GONE}")
            AttemptFiles(folder, row["attempt"]).write_exit(exits[-1])
        is_too_small = exits[-1].kind == "oom"
        return exits, machine.node(gpus).largest_share_bytes(decode_request(row["request"])) if is_too_small else 0

    def _store(self, folder: JobFolder, change: Callable[..., Transition[JobState]], exit_code: int | None) -> None:
        with self._queue.transaction():
            row = self._queue.row(folder.run_id)  # Again, since it may have been held or cancelled meanwhile.
            assert row is not None
            transition = change(state_of(row), now=time.time())
            with suppress(*FOLDER_DAMAGE):
                transition.recorded(folder.event_log(row["attempt"], strict=True))
            changes.end_attempt(self._queue, folder.run_id, transition, exit_code)
            outbox.request(self._home, folder)
        logger.info("%s attempt %d: %s", folder.run_id, row["attempt"], transition.events[0][0])
