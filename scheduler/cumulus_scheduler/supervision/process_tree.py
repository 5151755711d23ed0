"""Finding and ending every process of an attempt, including those that left their parent or their session."""

import ctypes
import os
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import suppress

import psutil

from cumulus_scheduler.jobs.folder import JobFolder

_PR_SET_CHILD_SUBREAPER = 36


def adopt_orphans() -> None:
    """Have descendants whose parent dies become our children instead of init's, so that `descendants` has them all."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def descendants(pid: int | None = None) -> list[psutil.Process]:
    try:
        return psutil.Process(pid).children(recursive=True)
    except psutil.NoSuchProcess:
        return []


def stop_descendants(deadline: float) -> None:
    """Signal them, and wait for them until that time on the monotonic clock."""
    for process in descendants():
        with suppress(psutil.Error):
            process.terminate()
    while time.monotonic() < deadline and any(map(is_alive, descendants())):
        time.sleep(0.05)


def survivors(seconds: float) -> list[str]:
    """The names of those that have not ended by themselves in that time."""
    deadline, names = time.monotonic() + seconds, set()
    while time.monotonic() < deadline and any(map(is_alive, descendants())):
        time.sleep(0.05)
    for process in filter(is_alive, descendants()):
        with suppress(psutil.Error):
            names.add(process.name())
    return sorted(names)


def kill_descendants() -> None:
    """Returns once they are gone, since until then they hold their GPU memory."""
    while _kill(descendants()):
        time.sleep(0.01)
    with suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


def kill_strays(folder: JobFolder, attempt: int) -> bool:
    """Kill what a dead supervisor left, known by the variables that it inherited. Returns whether there was any."""
    marks = {"CUMULUS_JOB_FOLDER": str(folder.path), "CUMULUS_ATTEMPT": str(attempt)}
    return _kill(marked_processes(lambda variables: marks.items() <= variables.items()))


def marked_processes(is_marked: Callable[[Mapping[str, str]], bool]) -> list[psutil.Process]:
    """Those of this user that have such variables, with their descendants."""
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            if process.uids().real == os.getuid() and is_marked(process.environ()):
                found += [process, *process.children(recursive=True)]
    return found


def kill_all(processes: list[psutil.Process]) -> None:
    while _kill(processes):
        time.sleep(0.01)


def _kill(processes: list[psutil.Process]) -> bool:
    any_alive = False
    for process in filter(is_alive, processes):
        with suppress(psutil.Error):
            process.kill()
            any_alive = True
    return any_alive


def is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        # A process shows as a zombie as soon as its first thread is one, and holds its memory until the last is.
        return process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
    return False
