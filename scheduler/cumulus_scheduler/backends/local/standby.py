"""A supervisor that is started before there is an attempt for it, so that no job waits for Python to load one."""

import socket
import subprocess
from contextlib import suppress

from cumulus.process.background import start_detached
from cumulus.storage.home import Home

_LONGEST_ORDER_BYTES = 256


class Standby:
    """The daemon's side. It holds at most one idle supervisor, which ends when the daemon does."""

    def __init__(self, home: Home) -> None:
        self._home = home
        self._idle: tuple[subprocess.Popen[bytes], socket.socket] | None = None

    @property
    def is_ready(self) -> bool:
        return self._idle is not None

    def prepare(self) -> None:
        with suppress(OSError):  # A full disk, say. `assign` then tries for itself.
            self._idle = self._idle or self._start()

    def assign(self, job_id: str, attempt: int, reservation: int) -> "subprocess.Popen[bytes]":
        """Give the attempt to the idle supervisor, or to a new one. The reservation stays alive on its way there."""
        idle, self._idle = self._idle, None
        order = f"{job_id} {attempt}".encode()
        if idle is not None:
            with suppress(ConnectionError):  # It was killed while it waited.
                return _send(*idle, order, reservation)
        return _send(*self._start(), order, reservation)

    def _start(self) -> "tuple[subprocess.Popen[bytes], socket.socket]":
        ours, theirs = socket.socketpair()
        with theirs:
            process = start_detached(
                "cumulus_scheduler.backends.local.supervise",
                str(theirs.fileno()),
                home=self._home,
                log=self._home.scheduler / "standby.log",
                descriptors=[theirs.fileno()],
            )
        return process, ours


def _send(
    process: "subprocess.Popen[bytes]", channel: socket.socket, order: bytes, reservation: int
) -> "subprocess.Popen[bytes]":
    with channel:
        socket.send_fds(channel, [order], [reservation])
    return process


def await_order(descriptor: int) -> tuple[str, int, int] | None:
    """The supervisor's side: the job, the attempt and the reservation's descriptor. None once the daemon has gone."""
    with socket.socket(fileno=descriptor) as channel:
        order, descriptors, _, _ = socket.recv_fds(channel, _LONGEST_ORDER_BYTES, 1)
    if not order:
        return None
    job_id, attempt = order.decode().split()
    return job_id, int(attempt), descriptors[0]
