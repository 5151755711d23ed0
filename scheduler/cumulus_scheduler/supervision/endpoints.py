"""Where a job's server listens. Its supervisor says so only once it has seen one of the job's own processes there."""

import ipaddress
import socket
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

import psutil

from cumulus.errors import InputError
from cumulus.storage.files import read_as, write_record
from cumulus_scheduler.jobs.attempts import AttemptFiles
from cumulus_scheduler.jobs.folder import JobFolder
from cumulus_scheduler.supervision.commands import free_port

FORMAT_VERSION = 1


@dataclass(frozen=True, kw_only=True)
class Endpoint:
    node: str
    address: str
    port: int
    pid: int
    descriptor: int
    inode: int | None

    @property
    def is_local(self) -> bool:
        return self.node == socket.gethostname()

    @property
    def host(self) -> str | None:
        """What to connect to. None if it listens on the loopback address of another machine."""
        address = ipaddress.ip_address(self.address)
        if self.is_local:
            return {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(self.address, self.address)
        if address.is_loopback:
            return None
        return self.node if address.is_unspecified else self.address

    def is_open(self) -> bool:
        """Whether that process still holds that very socket. Once it does not, anyone may take the port."""
        return psutil.pid_exists(self.pid) and _inode(self.pid, self.descriptor) == self.inode


def find_endpoint(folder: JobFolder) -> Endpoint | None:
    """That of the job's latest attempt, while it lasts."""
    latest = max((int(path.name) for path in folder.attempt(1).parent.glob("[0-9]*")), default=1)
    files = AttemptFiles(folder, latest)
    if (endpoint := read_as(Endpoint, _record_path(files), FORMAT_VERSION)) is None:
        return None
    return endpoint if (endpoint.is_open() if endpoint.is_local else files.exit() is None) else None


class ServiceWatch:
    """The supervisor's side. It does nothing for a job that has no `service_port`."""

    def __init__(self, files: AttemptFiles, port: int | None, processes: Callable[[], list[psutil.Process]]) -> None:
        self._path, self._port, self._processes = _record_path(files), port, processes
        self._endpoint: Endpoint | None = None

    def claim_port(self) -> dict[str, str]:
        """The variables that tell the script its port. A taken one is refused now, not after a model has loaded."""
        if self._port is None:
            return {}
        try:
            self._port = free_port(self._port)
        except OSError:
            fix = "Choose another, or give service_port=0 and listen on the port in CUMULUS_SERVICE_PORT."
            raise InputError("service_port", self._port, "is in use or not allowed on this machine", fix) from None
        return {"CUMULUS_SERVICE_PORT": str(self._port)}

    def look(self) -> None:
        if self._port is None or (self._endpoint is not None and self._endpoint.is_open()):
            return
        with suppress(OSError):  # A full disk must not end the job. The next look tries again.
            if endpoint := self._listener():
                write_record(self._path, asdict(endpoint), FORMAT_VERSION)
            elif self._endpoint is not None:
                self._path.unlink(missing_ok=True)
            self._endpoint = endpoint

    def _listener(self) -> Endpoint | None:
        for process in self._processes():
            with suppress(psutil.Error):
                for found in process.net_connections("tcp"):
                    if found.status == psutil.CONN_LISTEN and found.laddr.port == self._port:
                        return Endpoint(
                            node=socket.gethostname(),
                            address=found.laddr.ip,
                            port=found.laddr.port,
                            pid=process.pid,
                            descriptor=found.fd,
                            inode=_inode(process.pid, found.fd),
                        )
        return None


def _record_path(files: AttemptFiles) -> Path:
    return files.path / "service.json"


def _inode(pid: int, descriptor: int) -> int | None:
    try:
        return Path(f"/proc/{pid}/fd/{descriptor}").stat().st_ino
    except OSError:
        return None
