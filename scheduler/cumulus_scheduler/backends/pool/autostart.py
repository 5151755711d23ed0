"""A systemd user unit that starts a home's head and worker again after a reboot."""

import hashlib
import os
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from cumulus.storage.home import Home


def unit_path(home: Home) -> Path:
    folder = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config", "systemd", "user")
    return folder / f"cumulus-pool-{hashlib.sha256(bytes(home.root)).hexdigest()[:8]}.service"


def install(home: Home, stop_daemons: Callable[[], None]) -> list[str]:
    """Returns the commands that did not work here, for the user to run."""
    command = f"{_word(sys.executable)} -m cumulus_scheduler pool"
    variables = " ".join(map(_word, [f"CUMULUS_HOME={home.root}", f"PATH={os.environ.get('PATH', os.defpath)}"]))
    (path := unit_path(home)).parent.mkdir(parents=True, exist_ok=True)
    path.write_text(
        "[Unit]\nDescription=Cumulus pool\nStartLimitIntervalSec=0\n\n"
        f"[Service]\nEnvironment={variables}\nExecStart={command} start --foreground\n"
        "KillMode=mixed\nTimeoutStopSec=120\nRestart=on-failure\nRestartSec=15\n\n"
        "[Install]\nWantedBy=default.target\n"
    )
    steps = [["loginctl", "enable-linger"], ["systemctl", "--user", "enable", path.name]]
    if failed := [" ".join(step) for step in steps if not _works(step)]:
        return failed
    stop_daemons()  # They belong to a login, and would end with it.
    return [] if _works(start := ["systemctl", "--user", "restart", path.name]) else [" ".join(start)]


def remove(home: Home) -> None:
    if (path := unit_path(home)).exists():
        _works(["systemctl", "--user", "disable", "--now", path.name])
        path.unlink()


def _works(argv: list[str]) -> bool:
    with suppress(OSError):
        return subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True).returncode == 0
    return False


def _word(text: str) -> str:
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"').replace("%", "%%") + '"'
