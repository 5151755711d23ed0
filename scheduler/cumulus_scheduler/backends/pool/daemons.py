"""Starting and stopping the HTCondor daemons of a head or a worker."""

import os
import signal
import subprocess
from contextlib import suppress

import psutil

from cumulus.errors import CumulusError
from cumulus.storage.locks import ProcessLock
from cumulus_scheduler.backends.pool.condor import program, unprivileged
from cumulus_scheduler.backends.pool.configuration import write_configuration
from cumulus_scheduler.backends.pool.head.roll import Roll
from cumulus_scheduler.backends.pool.roles import Role
from cumulus_scheduler.supervision.process_tree import is_alive, kill_all

_PATIENCE_SECONDS = 30


class Daemons:
    """HTCondor's master starts the others, and starts them again if they die."""

    def __init__(self, role: Role) -> None:
        self._role, self._mark = role, str(role.path)

    def master(self) -> psutil.Process | None:
        with suppress(FileNotFoundError, ValueError, psutil.Error):
            process = psutil.Process(int((self._role.path / "master.pid").read_text()))
            if self._is_ours(process) and is_alive(process):
                return process
        return None

    def start(self) -> None:
        role = self._role
        with ProcessLock(role.path / "starting.lock"):
            if self.master():
                return
            kill_all(self._processes())  # A master that was killed leaves its children.
            environment = {**role.terms().environment, "CONDOR_CONFIG": str(self._configure())}
            with (role.logs / "start.log").open("wb") as log:
                process = subprocess.Popen(
                    unprivileged(program("condor_master"), "-f"),
                    env={**environment, "CUMULUS_POOL_ROLE": self._mark, "CUMULUS_HOME": str(role.home.root)},
                    cwd=role.path,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                )
            (role.path / "master.pid").write_text(str(process.pid))

    def reconfigure(self) -> None:
        self._configure()
        if master := self.master():
            master.send_signal(signal.SIGHUP)

    def stop(self) -> None:
        """At once. A head's jobs go on without it, and a worker's are killed."""
        with ProcessLock(self._role.path / "starting.lock"):
            master = self.master()
            (self._role.path / "master.pid").unlink(missing_ok=True)
            if master:
                master.send_signal(signal.SIGQUIT)
                psutil.wait_procs([master], _PATIENCE_SECONDS)
            kill_all(self._processes())

    def revive(self) -> None:
        """If it has died, and was not stopped."""
        if (self._role.path / "master.pid").exists():
            self.start()

    def failure(self, problem: str) -> CumulusError:
        return CumulusError(f"{problem} HTCondor's logs are in {self._role.logs}.")

    def _configure(self) -> os.PathLike[str]:
        return write_configuration(self._role, Roll(self._role).revoked() if self._role.kind == "head" else ())

    def _processes(self) -> list[psutil.Process]:
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error, OSError):
                if self._is_ours(process):
                    found += [process, *process.children(recursive=True)]
        return found

    def _is_ours(self, process: psutil.Process) -> bool:
        return process.name().startswith("condor_") and process.environ().get("CUMULUS_POOL_ROLE") == self._mark
