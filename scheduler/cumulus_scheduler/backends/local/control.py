"""Starting, waking and stopping the daemon. It is reached through a named pipe in the home, never a socket."""

import os
import signal
import time
from contextlib import suppress
from pathlib import Path

from cumulus.errors import CumulusError
from cumulus.process.background import start_detached
from cumulus.storage.home import Home
from cumulus.storage.locks import ProcessLock

_PATIENCE_SECONDS = 60
DAEMON_VERSION = 3
"""A daemon knows the versions of a job's record up to its own. From 3 it also writes the folders of tasks."""


class DaemonControl:
    def __init__(self, home: Home) -> None:
        self._home = home
        self.lock = ProcessLock(home.scheduler / "daemon.lock")
        self.pid_file = home.scheduler / "daemon.pid"
        self.pipe = home.scheduler / "wake"
        self.log: Path = home.scheduler / "daemon.log"

    def wake(self) -> bool:
        """Ask for a scheduling pass. Returns whether a daemon is listening."""
        return self._knock(b"\n")

    def pid(self) -> int | None:
        """The daemon's, once it is ready. It writes this before it opens the pipe."""
        return int(self.pid_file.read_text()) if self._knock(b"") else None

    def start(self) -> int:
        """Returns the daemon's process id once it is ready, whoever started it."""
        if (pid := self.pid()) is not None:
            return pid
        with ProcessLock(self._home.create().scheduler / "starting.lock"):
            process = None
            deadline = time.monotonic() + _PATIENCE_SECONDS
            while (pid := self.pid()) is None:
                if process is None and not self.lock.is_held():
                    process = start_detached("cumulus_scheduler.backends.local.daemon", home=self._home, log=self.log)
                died = process is not None and process.poll() is not None and not self.lock.is_held()
                if died or time.monotonic() > deadline:
                    raise CumulusError(f"The scheduler did not start. Its log is {self.log}.")
                time.sleep(0.01)
        return pid

    def stop(self) -> bool:
        """Running jobs go on, and the next daemon adopts them. Returns whether there was one to stop."""
        if (pid := self.pid()) is None:
            return False
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGTERM)
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while self.lock.is_held() and self.pid() in (None, pid):
            if time.monotonic() > deadline:
                raise CumulusError(f"The scheduler (process {pid}) did not stop. Its log is {self.log}.")
            time.sleep(0.01)
        return True

    def _knock(self, data: bytes) -> bool:
        try:
            descriptor = os.open(self.pipe, os.O_WRONLY | os.O_NONBLOCK)
        except OSError:
            return False  # Opening a pipe that nobody reads fails.
        # A full pipe has a wake-up in it already.
        with suppress(BlockingIOError, BrokenPipeError):
            os.write(descriptor, data)
        os.close(descriptor)
        return True
