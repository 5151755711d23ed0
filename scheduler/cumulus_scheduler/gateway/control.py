"""Starting the gateway, at the address that it had before. It runs while any job that was given a URL is unfinished."""

import os
import random
import signal
import socket
import time
from contextlib import suppress

from cumulus.errors import CumulusError, InputError
from cumulus.process.background import start_detached
from cumulus.storage.files import read_record, write_record
from cumulus.storage.home import Home
from cumulus.storage.locks import ProcessLock
from cumulus_scheduler.jobs.settings import SharedSettings

FORMAT_VERSION = 1

_PATIENCE_SECONDS = 60
# Below the ports that the kernel hands to outgoing connections, so that it is still free after a reboot.
_PORTS = range(20_000, 30_000)


class GatewayControl:
    def __init__(self, home: Home) -> None:
        self._home = home
        self._address_file = home.gateway / "address.json"
        self.lock = ProcessLock(home.gateway / "gateway.lock")
        self.pid_file = home.gateway / "gateway.pid"
        self.log = home.gateway / "gateway.log"
        self.wanted = home.gateway / "jobs"
        """Holds an empty file for each job that needs the gateway."""

    def changing(self) -> ProcessLock:
        """Held to start the gateway, and by the gateway as it decides to end."""
        return ProcessLock(self._home.gateway / "changing.lock")

    def open(self, job_id: str, settings: SharedSettings) -> str:
        """The job's URL, with the gateway listening there."""
        with self.changing():
            before = self._address()
            host = settings.gateway_host
            port = settings.gateway_port or (before[1] if before else _unused_port(host))
            if (host, port) != before:
                self._stop()
            self._start(host, port)
            self.wanted.mkdir(exist_ok=True)
            (self.wanted / job_id).touch()
        shown = socket.gethostname() if host in ("0.0.0.0", "::") else f"[{host}]" if ":" in host else host
        return f"{(settings.gateway_url or f'http://{shown}:{port}').rstrip('/')}/{job_id}"

    def revive(self) -> None:
        """Bring back a gateway that was killed, or lost in a reboot. `open` is the one to report why it cannot."""
        if any(self.wanted.glob("*")) and not self.lock.is_held():
            with suppress(CumulusError), self.changing():
                if address := self._address():
                    self._start(*address)

    def pid(self) -> int | None:
        return int(self.pid_file.read_text()) if self.lock.is_held() else None

    def _address(self) -> tuple[str, int] | None:
        record = read_record(self._address_file, FORMAT_VERSION)
        return None if record is None else (record["host"], record["port"])

    def _start(self, host: str, port: int) -> None:
        if self.lock.is_held():
            return
        # Listening starts here, so a taken port is this caller's error, and early requests wait in the backlog.
        with _listen(host, port) as listener:
            write_record(self._address_file, {"host": host, "port": port}, FORMAT_VERSION)
            descriptor = listener.fileno()
            process = start_detached(
                "cumulus_scheduler.gateway.server",
                str(descriptor),
                home=self._home,
                log=self.log,
                descriptors=[descriptor],
            )
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while not self.lock.is_held():
            if process.poll() is not None or time.monotonic() > deadline:
                raise CumulusError(f"The gateway did not start. Its log is {self.log}.")
            time.sleep(0.02)

    def _stop(self) -> None:
        if (pid := self.pid()) is not None:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGTERM)
            if not self.lock.acquire(_PATIENCE_SECONDS):
                raise CumulusError(f"The gateway (process {pid}) did not stop. Its log is {self.log}.")
            self.lock.release()


def _listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        problem = f"cannot be listened on ({str(error.strerror).partition(' (while')[0]})"
        fix = "Free it, or choose another with the settings gateway_host and gateway_port."
        raise InputError("The gateway's address", f"{host}:{port}", problem, fix) from None


def _unused_port(host: str) -> int:
    """At random, so that the users of one machine do not take each other's after a reboot."""
    *candidates, last = random.SystemRandom().sample(_PORTS, 20)
    for port in candidates:
        with suppress(InputError), _listen(host, port):
            return port
    return last
