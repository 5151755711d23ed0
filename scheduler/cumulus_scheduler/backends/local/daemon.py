"""The daemon: whenever anything changes, it settles ended attempts, asks placement what to do, and does it."""

import logging
import os
import random
import select
import sqlite3
import sys
import time
from contextlib import suppress
from functools import partial

from cumulus.errors import CumulusError
from cumulus.process.signals import PreemptionFlag
from cumulus.storage.files import replacing
from cumulus.storage.home import Home
from cumulus.tracking import outbox
from cumulus.vram.nvml import release_driver
from cumulus_scheduler.backends.local import changes
from cumulus_scheduler.backends.local.attempts import GPU_GONE, Attempts
from cumulus_scheduler.backends.local.control import DAEMON_VERSION, DaemonControl
from cumulus_scheduler.backends.local.machine import GpuState, Machine
from cumulus_scheduler.backends.local.options import DAEMON_SETTINGS
from cumulus_scheduler.backends.local.queue import Queue
from cumulus_scheduler.backends.local.standby import Standby
from cumulus_scheduler.backends.local.stops import record_ending, send_stops
from cumulus_scheduler.backends.local.turns import NEXT_TURN, Turns
from cumulus_scheduler.backends.registry import Settings
from cumulus_scheduler.gateway.control import GatewayControl
from cumulus_scheduler.jobs.spare import Spare, is_lack_of_room
from cumulus_scheduler.placement import Running, Share, Start, Wait, schedule

_BUSY_SECONDS = 1.0
"""Other people's use of the GPUs, and a supervisor's death, wake nobody. They are looked for this often."""
_HEAD_START_SECONDS = 0.1
"""A script that has just been started gets this long before the next supervisor loads beside it."""
_SILENCE_SECONDS = 3.0
"""For how long the driver must not show a GPU before its jobs are ended. One reading can fail for no reason."""
_DISK_FULL = "The disk of {} is full. `cumulus clean --older-than 0 --force` deletes the jobs that have ended."

logger = logging.getLogger("cumulus")


class Daemon:
    def __init__(self, home: Home, queue: Queue) -> None:
        self._home, self._queue = home, queue
        self.standby = Standby(home)
        self._attempts = Attempts(home, queue, self.standby)
        self._turns, self._spare = Turns(queue), Spare(home)
        self._settings_time = self._settings_changed_at()
        self._load_settings()
        self._reasons: dict[str, str] = {}
        self._claims: dict[str, tuple[Share, ...]] = {}
        self._outsider_seen: dict[str, float] = {}
        self._missing_since: dict[str, float] = {}

    def run_pass(self) -> float:
        """Returns how long the next one can wait."""
        self._reload_settings()
        has_room = self._spare.refill()
        if not self._queue.has_unfinished():
            self._turns.withdraw()
            release_driver()
            return _BUSY_SECONDS
        machine = Machine(self._home, self._settings, self._queue.fact("simulated_gpus"))
        gpus = machine.gpus()
        self._attempts.settle(machine, gpus)
        changes.follow_up(self._queue, partial(record_ending, self._home, strict=True))
        running = self._queue.running()
        closed = self._closed_gpus(machine, gpus, running)
        for job in running:
            causes = [closed[gpu_id] for gpu_id in job.shares[0].gpu_ids if gpu_id in closed]
            if causes and (job.preemptible or GPU_GONE in causes) and not job.stopping:
                changes.evict(self._queue, job.job_id, f"Evicted: {causes[0]}")

        waiting, kept_back = self._queue.waiting()
        for waiter in waiting if self._claims else ():
            waiter.claim = self._claims.get(waiter.job_id, ())
        reasons = dict.fromkeys(kept_back, changes.ARRAY_IS_FULL)
        if not has_room:
            reasons |= dict.fromkeys((job.job_id for job in waiting), _DISK_FULL.format(self._home.root))
            waiting = []
        nodes = [self._turns.node(machine, gpus, list(closed), running)]
        decisions = schedule(nodes, running, waiting, now=time.time(), past=self._queue.past_requests())

        starts: list[tuple[str, Share, str]] = []
        claims, has_evicted, turn = {}, False, f" {NEXT_TURN}" * self._turns.is_giving_way
        for decision in decisions:
            if isinstance(decision, Wait):
                reasons[decision.job_id] = decision.reason + turn
                if decision.claim:
                    claims[decision.job_id] = decision.claim
            elif isinstance(decision, Start):
                starts.append((decision.job_id, decision.shares[0], decision.reason))
            else:
                changes.evict(self._queue, decision.job_id, decision.reason)
                has_evicted = True
        self._claims = claims
        send_stops(self._home, self._queue)
        won = all(self._attempts.start(*start, machine, self._settings.minimum_run_seconds) for start in starts)
        self._reasons = changes.explain(self._queue, reasons, self._reasons)
        self._turns.wish(machine, gpus, list(closed), [job for job in waiting if job.job_id in reasons or not won])
        if running:
            # Not for the supervisors to start: they end all their descendants.
            outbox.start_shipper(self._home)
            GatewayControl(self._home).revive()
        if not won:
            return random.uniform(0.02, 0.3)  # Two daemons that both gave way must not meet again.
        # Only so many jobs evict in one pass, and more may be due to.
        return 0 if has_evicted else _BUSY_SECONDS

    def _closed_gpus(self, machine: Machine, gpus: list[GpuState], running: list[Running]) -> dict[str, str]:
        """Those where no job may run now, each with the reason."""
        closed = dict.fromkeys(self._queue.fact("drained"), "its GPU is drained")
        now = time.monotonic()
        if self._settings.yield_to_owner:
            self._outsider_seen.update({gpu.id: now for gpu in gpus if gpu.has_outsider})
            for gpu_id, seen in self._outsider_seen.items():
                if now - seen <= self._settings.owner_idle_seconds:
                    closed[gpu_id] = "the GPU's owner is using it"
        in_use = {gpu_id for job in running for gpu_id in job.shares[0].gpu_ids}
        missing = in_use - {gpu.id for gpu in gpus}
        self._missing_since = {gpu_id: self._missing_since.get(gpu_id, now) for gpu_id in missing}
        for gpu_id, since in self._missing_since.items():
            if any(gpu.uuid == gpu_id and gpu.cause == "prohibited" for gpu in machine.left_out):
                closed[gpu_id] = "its GPU's compute mode is now prohibited"
            elif gpu_id in machine.present_ids:
                closed[gpu_id] = "its GPU has left allowed_gpus"
            elif now - since >= _SILENCE_SECONDS:
                closed[gpu_id] = GPU_GONE
        return closed

    def _settings_changed_at(self) -> int | None:
        return self._home.settings.stat().st_mtime_ns if self._home.settings.exists() else None

    def _load_settings(self) -> None:
        self._settings = Settings.load(self._home)
        self._queue.set_fact("settings", [(name, getattr(self._settings, name)) for name in DAEMON_SETTINGS])

    def _reload_settings(self) -> None:
        if (changed_at := self._settings_changed_at()) != self._settings_time:
            self._settings_time = changed_at
            try:
                self._load_settings()
            except CumulusError as error:
                logger.warning("Keeping the earlier settings: %s", error)


def _set_up(home: Home, queue: Queue, control: DaemonControl) -> Daemon:
    daemon = Daemon(home, queue)
    queue.set_fact("daemon", [os.getpid(), DAEMON_VERSION])
    with replacing(control.pid_file) as stream:
        stream.write(str(os.getpid()).encode())
    return daemon


def serve(home: Home) -> None:
    """Run until SIGTERM, or until the home or the queue is removed."""
    control = DaemonControl(home.create())
    if not control.lock.acquire(timeout=1):
        raise CumulusError("A scheduler is running already. `cumulus scheduler stop` ends it.")
    logging.basicConfig(stream=sys.stderr, level=logging.INFO, format="%(asctime)s %(message)s")
    stop = PreemptionFlag()
    stop.install()
    spare = Spare(home)
    with spare.insist(lambda: Queue(home)) as queue:
        daemon = spare.insist(lambda: _set_up(home, queue, control))
        with suppress(FileExistsError):
            os.mkfifo(control.pipe, 0o600)
        # Open for writing too, or the pipe would read as ended whenever the last client closes it.
        pipe = os.open(control.pipe, os.O_RDWR | os.O_NONBLOCK)
        logger.info("Ready, as process %d.", os.getpid())
        while not stop.is_set() and control.pipe.exists() and queue.is_in_place():
            try:
                pause = daemon.run_pass()
            except (OSError, sqlite3.OperationalError) as error:  # A full disk, say. The next pass starts afresh.
                logger.error("This pass failed: %s", error)
                pause = 0 if is_lack_of_room(error) and spare.give_up() else _BUSY_SECONDS
            if select.select([pipe], [], [], pause if daemon.standby.is_ready else min(pause, _HEAD_START_SECONDS))[0]:
                os.read(pipe, 65_536)
            else:
                daemon.standby.prepare()
        os.close(pipe)


if __name__ == "__main__":
    serve(Home.locate())
