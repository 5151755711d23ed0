"""Getting the signal to stop through shells and launchers, to the process that can save.

A shell that is signalled either dies, and takes a container with it, or waits for its child without telling it. One
that is not goes on to its next line. So shells are paused, and those above a process that handles the signal get it
only once that has ended.
"""

import re
import signal
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import psutil

from cumulus_scheduler.supervision.process_tree import is_alive

SHELLS = ("sh", "bash", "dash", "ash", "zsh", "ksh", "busybox", "make")


class Relay:
    """Making it sends the signal."""

    def __init__(self, first_pids: Iterable[int]) -> None:
        self._handlers: list[psutil.Process] = []
        self._others: list[psutil.Process] = []
        for pid in first_pids:
            with suppress(psutil.Error, OSError):
                self._descend(psutil.Process(pid))
        _send(self._handlers, signal.SIGTERM)

    def is_over(self) -> bool:
        """Once those that handle it have ended, the others get the signal too."""
        if any(map(is_alive, self._handlers)):
            return False
        others, self._others = self._others, []
        _send(others, signal.SIGTERM)
        _send(others, signal.SIGCONT)
        return True

    def _descend(self, process: psutil.Process) -> None:
        if _handles_the_signal(process):
            self._handlers.append(process)
            return
        if _is_shell(process):  # Any other, such as `tee`, may have to keep reading what its neighbours print.
            process.suspend()
        children = process.children()
        self._others.append(process)
        for child in children:
            with suppress(psutil.Error, OSError):
                self._descend(child)


def _is_shell(process: psutil.Process) -> bool:
    return Path(process.exe()).name in SHELLS


def _handles_the_signal(process: psutil.Process) -> bool:
    caught = re.findall(r"SigCgt:\s*(\w+)", Path(f"/proc/{process.pid}/status").read_text(errors="replace"))
    return not _is_shell(process) and bool(int(caught[0], 16) >> (signal.SIGTERM - 1) & 1)


def _send(processes: list[psutil.Process], number: signal.Signals) -> None:
    for process in processes:
        with suppress(psutil.Error):
            process.send_signal(number)
