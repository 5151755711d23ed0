"""Whether a worker's owner wants the machine."""

import subprocess
import time
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from pathlib import Path

from cumulus_scheduler.backends.local.machine import GpuState, Machine
from cumulus_scheduler.backends.pool.options import PoolSettings
from cumulus_scheduler.backends.pool.roles import Role
from cumulus_scheduler.backends.pool.worker.site import pause_mark
from cumulus_scheduler.supervision.process_tree import descendants

_AT_THE_DESKTOP = {"Class=user", "Active=yes", "Remote=no", "IdleHint=no", "LockedHint=no"}
_GRAPHICAL = {"Type=x11", "Type=wayland"}


class OwnerWatch:
    def __init__(self, worker: Role) -> None:
        self._worker = worker
        self._seen: tuple[float, str] | None = None

    def objection(self, settings: PoolSettings, machine: Machine, gpus: Sequence[GpuState]) -> str | None:
        """To follow the machine's name."""
        now, idle_seconds = time.time(), settings.owner_idle_seconds
        minds_keyboard = not machine.simulated_gpus if settings.pool_keyboard is None else settings.pool_keyboard
        if any(gpu.has_stranger for gpu in gpus) or machine.has_neighbours:
            self._seen = now, "is in use by its owner, on the GPU"
        elif minds_keyboard and (at := now if _is_at_the_desktop() else _last_key(machine, now - idle_seconds)):
            self._seen = max(self._seen or (0.0, ""), (at, "is in use by its owner, at the keyboard"))
        if pause_mark(self._worker).exists():
            return "is paused by its owner"
        if not settings.lends_at(datetime.now()):
            return "is outside its hours"
        return self._seen[1] if self._seen and now - self._seen[0] <= idle_seconds else None


def _last_key(machine: Machine, since: float) -> float | None:
    """The kernel notes when a terminal was last read from. Its creation counts too, as a login should."""
    times = {}
    for terminal in (*Path("/dev/pts").glob("[0-9]*"), *Path("/dev").glob("tty[1-9]*")):
        with suppress(OSError):
            if (read_at := terminal.stat().st_atime) >= since:
                times[terminal] = read_at
    for reservation in machine.reservations.read() if times else ():
        for process in (
            descendants(reservation.supervisor_pid) if reservation.is_ours and reservation.supervisor_pid else ()
        ):
            with suppress(OSError):  # A job may have terminals of its own.
                for descriptor in Path(f"/proc/{process.pid}/fd").iterdir():
                    times.pop(descriptor.readlink(), None)
    return max(times.values(), default=None)


def _is_at_the_desktop() -> bool:
    """A desktop reads its keyboard itself, and tells systemd when it has been left alone or locked."""
    if not (sessions := [path.name for path in Path("/run/systemd/sessions").glob("*") if not path.suffix]):
        return False
    try:
        answer = subprocess.run(["loginctl", "show-session", *sessions], capture_output=True, text=True, timeout=5)
    except (OSError, subprocess.TimeoutExpired):
        return True  # Somebody is logged in, and may be there.
    facts = (set(session.splitlines()) for session in answer.stdout.split("\n\n"))
    return any(session >= _AT_THE_DESKTOP and session & _GRAPHICAL for session in facts)
