"""The gateway's process: `python -m cumulus_scheduler.gateway.server DESCRIPTOR`, given a listening socket."""

import asyncio
import os
import resource
import signal
import socket
import sys
from contextlib import suppress

from cumulus.errors import CumulusError
from cumulus.storage.home import Home
from cumulus_scheduler.gateway.control import GatewayControl
from cumulus_scheduler.gateway.proxy import serving
from cumulus_scheduler.jobs.folder import JobFolder
from cumulus_scheduler.jobs.timeline import read_timeline

_CHECK_SECONDS = 2.0


async def _serve(home: Home, control: GatewayControl, listener: socket.socket) -> None:
    stop = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stop.set)
    changing = control.changing()
    async with serving(home, listener):
        while not stop.is_set() and home.gateway.exists():
            with suppress(OSError):  # Callers may hold all descriptors for now.
                # Kept until this process has ended, so that nobody is given a URL in between.
                if not await asyncio.to_thread(_is_wanted, home, control) and changing.acquire():
                    if not any(control.wanted.glob("*")):
                        return
                    changing.release()
            with suppress(asyncio.TimeoutError):
                await asyncio.wait_for(stop.wait(), _CHECK_SECONDS)


def _is_wanted(home: Home, control: GatewayControl) -> bool:
    for mark in control.wanted.glob("*"):
        with suppress(CumulusError):
            statuses = {moment.status for moment in read_timeline(JobFolder.of(home, mark.name))}
            if statuses and statuses.isdisjoint(("succeeded", "failed", "cancelled")):
                return True
        mark.unlink(missing_ok=True)
    return False


def main(descriptor: str) -> None:
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    home = Home.locate()
    control = GatewayControl(home)
    control.pid_file.write_text(str(os.getpid()))
    if control.lock.acquire(timeout=5):
        asyncio.run(_serve(home, control, socket.socket(fileno=int(descriptor))))


if __name__ == "__main__":
    main(*sys.argv[1:])
