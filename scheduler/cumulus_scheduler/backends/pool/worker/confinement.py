"""Keeping a job out of the files of the account that it runs as, with namespaces that need no root."""

import ctypes
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

from cumulus_predictor.rehearsal.sandbox import bind, mount
from cumulus_scheduler.supervision.commands import mps_folder

_NEW_USER_AND_MOUNTS = 0x10000000 | 0x00020000
_PACKAGES = ("cumulus", "cumulus_predictor", "cumulus_scheduler", "lightning_cumulus")
# Whoever can talk to one of these can read any file.
_ENGINES = ("/run/docker.sock", "/run/podman/podman.sock")


def confine(private: Sequence[Path], writable: Sequence[Path], temporary: Path) -> None:
    """From now on this process and its children find the `private` folders empty, and have their own /tmp.

    Python and its packages stay, read-only. Call it before any thread has started.
    """
    hidden = {folder.resolve() for folder in (*private, Path(f"/run/user/{os.getuid()}")) if folder.is_dir()}
    packages = [Path(str(spec.origin)).parent for name in _PACKAGES if (spec := find_spec(name))]
    programs = {*packages, *map(Path, filter(None, (sys.prefix, sys.base_prefix, *sys.path)))}
    kept = {path: True for path in programs if not any(folder.is_relative_to(path) for folder in (*hidden, *writable))}
    kept |= dict.fromkeys([*writable, mps_folder(os.environ)], False)
    _enter_namespaces()
    handles = {path: os.open(path, os.O_PATH) for path in (temporary, *kept) if path.is_dir()}
    bind(f"/proc/self/fd/{handles[temporary]}", Path("/tmp"))
    os.close(handles.pop(temporary))
    for folder in sorted(hidden):
        if folder.is_dir():  # Unless it lay in one that is hidden already.
            mount("tmpfs", folder, "tmpfs", options="size=64m,mode=700")
    for path, handle in sorted(handles.items()):
        path.mkdir(parents=True, exist_ok=True)
        bind(f"/proc/self/fd/{handle}", path, is_read_only=kept[path])
        os.close(handle)
    for engine in _ENGINES:
        with suppress(FileNotFoundError, PermissionError):
            bind("/dev/null", Path(engine))
    os.chdir("/")
    _enter_namespaces()  # What was mounted in the outer one cannot be unmounted from the inner.


def _enter_namespaces() -> None:
    user, group = os.getuid(), os.getgid()
    if ctypes.CDLL(None, use_errno=True).unshare(_NEW_USER_AND_MOUNTS):
        raise OSError(ctypes.get_errno(), f"{os.strerror(ctypes.get_errno())} when making a user namespace")
    for name, text in {"setgroups": "deny", "uid_map": f"{user} {user} 1", "gid_map": f"{group} {group} 1"}.items():
        Path("/proc/self", name).write_text(text)
