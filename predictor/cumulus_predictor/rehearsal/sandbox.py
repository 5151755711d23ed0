"""The first process inside a rehearsal's namespaces. It runs as a file: `sandbox.py PLAN COMMAND...`.

It shows the command the machine's files through overlays whose changes go to memory, and end with the last process.
Only the folders that the plan names are the real ones. No GPU's device file is there, and no network but loopback.
"""

import ctypes
import fcntl
import json
import os
import re
import shutil
import socket
import stat
import struct
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

_READ_ONLY, _REMOUNT, _BIND, _RECURSIVE = 1, 32, 4096, 16384
# A user's namespace may not drop these, and statvfs and mount number them alike.
_LOCKED_FLAGS = os.ST_NOSUID | os.ST_NODEV | os.ST_NOEXEC | os.ST_NOATIME | os.ST_NODIRATIME
_SET_INTERFACE_FLAGS, _UP = 0x8914, 1
_AMBIENT_CAPABILITIES, _CLEAR_ALL = 47, 4
_LARGEST_COPIED_BYTES = 2**20
_SYSTEM_FOLDERS = (Path("/proc"), Path("/sys"), Path("/dev"))
_DEVICES = ("null", "zero", "full", "random", "urandom", "tty")

_libc = ctypes.CDLL(None, use_errno=True)


def mount(source: object, target: Path, kind: str = "", flags: int = 0, options: str = "") -> None:
    if _libc.mount(os.fsencode(str(source)), bytes(target), kind.encode(), ctypes.c_ulong(flags), options.encode()):
        raise OSError(ctypes.get_errno(), f"{os.strerror(ctypes.get_errno())} when mounting {source}")


def bind(source: Path | str, target: Path, *, is_read_only: bool = False) -> None:
    mount(source, target, flags=_BIND)
    if is_read_only:
        locked = os.statvfs(source).f_flag & _LOCKED_FLAGS
        try:
            mount(source, target, flags=_BIND | _REMOUNT | _READ_ONLY | locked)
        except OSError as error:
            raise RuntimeError(error) from None  # It is mounted and writable, which must not pass for unreadable.


def _mount_points() -> dict[Path, str]:
    """With the type of each one's filesystem."""
    rows = (line.split(b" ") for line in Path("/proc/self/mounts").read_bytes().splitlines())
    unescaped = ((re.sub(rb"\\(\d{3})", lambda code: bytes([int(code[1], 8)]), row[1]), row[2]) for row in rows)
    return {Path(os.fsdecode(path)): kind.decode() for path, kind in unescaped}


class _View:
    def __init__(self, scratch: Path, size_bytes: int, expected: list[Path]) -> None:
        """`expected` are the folders that the command is likely to write in, its working folder first."""
        self._mounts, self._expected = _mount_points(), expected
        self._holding_mounts = {parent for path in self._mounts for parent in path.parents}
        mount("tmpfs", scratch, "tmpfs", options=f"size={size_bytes}")
        self._scratch, self.root = scratch, scratch / "root"
        self._layers = 0

    def inside(self, path: Path | str) -> Path:
        return self.root / Path(path).relative_to("/")

    def show(self, path: Path) -> None:
        target, status = self.inside(path), path.lstat()
        if stat.S_ISLNK(status.st_mode):
            target.symlink_to(path.readlink())
        elif stat.S_ISREG(status.st_mode) and status.st_size <= _LARGEST_COPIED_BYTES:
            shutil.copy2(path, target)
        elif stat.S_ISREG(status.st_mode):
            target.touch()
            self._show_read_only(path)
        elif stat.S_ISDIR(status.st_mode):
            target.mkdir()
            if path in _SYSTEM_FOLDERS:
                return
            if path in self._holding_mounts:
                self._rebuild(path)
            elif self._mounts.get(path) != "autofs":  # The automounter does not serve our namespace.
                self._overlay(path)

    def _rebuild(self, folder: Path) -> None:
        """An overlay cannot lie over a folder that has mounts in it, so such a folder is shown entry by entry."""
        # A folder such as /home may let users through without letting them list it.
        known = (step for path in (*self._mounts, *self._expected) for step in (path, *path.parents))
        entries = {path for path in known if path.parent == folder != path}
        with suppress(OSError):
            entries.update(folder.iterdir())
        for entry in entries:
            with suppress(OSError):  # What cannot be read outside is missing inside.
                self.show(entry)

    def _overlay(self, path: Path) -> None:
        self._layers += 1
        upper, work = self._scratch / f"upper-{self._layers}", self._scratch / f"work-{self._layers}"
        upper.mkdir()
        work.mkdir()
        # The kernel cannot copy a folder of another owner's into the upper layer, so those on the way are made now.
        for folder in self._expected:
            if folder.is_relative_to(path):
                (upper / folder.relative_to(path)).mkdir(parents=True, exist_ok=True)
        lower = os.open(path, os.O_PATH)  # A name may hold commas and colons.
        layers = f"lowerdir=/proc/self/fd/{lower},upperdir={upper.name},workdir={work.name},userxattr"
        try:
            os.chdir(self._scratch)
            mount("overlay", self.inside(path), "overlay", options=layers)
        except OSError as error:
            if self._expected[0].is_relative_to(path):
                raise RuntimeError(f"{path} cannot carry an overlay: {error}") from None
            self._show_read_only(path)
        finally:
            os.close(lower)

    def _show_read_only(self, path: Path) -> None:
        bind(path, self.inside(path), is_read_only=True)

    def add_system_folders(self) -> None:
        mount("proc", self.inside("/proc"), "proc")
        mount("/sys", self.inside("/sys"), flags=_BIND | _RECURSIVE)
        for name in _DEVICES:
            self.inside(f"/dev/{name}").touch()
            mount(f"/dev/{name}", self.inside(f"/dev/{name}"), flags=_BIND)
        links = {"fd": "/proc/self/fd", "stdin": "fd/0", "stdout": "fd/1", "stderr": "fd/2", "ptmx": "pts/ptmx"}
        for name, destination in links.items():
            self.inside(f"/dev/{name}").symlink_to(destination)
        self.inside("/dev/pts").mkdir()
        mount("devpts", self.inside("/dev/pts"), "devpts", options="newinstance,ptmxmode=0666")
        self.show(Path("/dev/shm"))

    def share(self, path: Path) -> None:
        self.inside(path).mkdir(parents=True, exist_ok=True)
        mount(path, self.inside(path), flags=_BIND)


def _enter(plan: dict[str, Any]) -> None:
    view = _View(Path(plan["scratch"]), plan["size_bytes"], [*map(Path, plan["expected"])])
    view.show(Path("/"))
    view.add_system_folders()
    for path in plan["shared"]:
        view.share(Path(path))
    os.chroot(view.root)
    os.chdir(plan["expected"][0])
    if plan["is_offline"]:
        socket.sethostname("localhost")
        with socket.socket() as handle:
            fcntl.ioctl(handle, _SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", _UP))
    _libc.prctl(_AMBIENT_CAPABILITIES, _CLEAR_ALL, 0, 0, 0)


def main() -> None:
    """It tells the runner that all is in place by handing it a socket, on which the Hub is to be served."""
    plan = json.loads(Path(sys.argv[1]).read_text())
    Path(sys.argv[1]).unlink()  # Its variables may hold secrets.
    try:
        _enter(plan)
    except (OSError, RuntimeError) as error:
        sys.exit(str(error))
    with socket.socket(fileno=plan["channel"]) as channel, socket.create_server(("127.0.0.1", 0)) as hub:
        socket.send_fds(channel, [b"ready"], [hub.fileno()])
        environment = {**plan["environment"], "HF_ENDPOINT": f"http://127.0.0.1:{hub.getsockname()[1]}"}
    status = subprocess.call(sys.argv[2:], env=environment)
    sys.exit(128 - status if status < 0 else status)


if __name__ == "__main__":
    main()
