"""Shares of GPUs, published for every user of this machine, so that separate daemons never book the same memory.

Each running attempt has one small file in a sticky folder, where only its owner can change or remove it. The file
counts while it is locked, which is for as long as the attempt's supervisor lives. It says nothing about the job.
"""

import fcntl
import hashlib
import os
import stat
import tempfile
import uuid
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from cumulus.errors import CumulusError
from cumulus.storage.files import decode_record, encode_record
from cumulus.storage.home import Home

FORMAT_VERSION = 1
_PREFIX = "cumulus-share-"
_LARGEST_FILE_BYTES = 65_536


@dataclass(frozen=True)
class Reservation:
    gpu_bytes: dict[str, int]
    supervisor_pid: int | None
    is_ours: bool


def shared_folder() -> Path:
    """Not a subfolder: whoever made one could remove the others' files from it."""
    return Path("/dev/shm") if os.access("/dev/shm", os.W_OK) else Path("/tmp")


class Reservations:
    def __init__(self, folder: Path, home: Home) -> None:
        self._folder = folder
        self._our_prefix = f"{_PREFIX}{hashlib.sha256(bytes(home.root)).hexdigest()[:12]}-"

    def publish(self, gpu_bytes: dict[str, int]) -> int:
        """Returns a descriptor that keeps the reservation alive in any process that has it open."""
        self._folder.mkdir(parents=True, exist_ok=True)
        descriptor, partial = tempfile.mkstemp(prefix=".cumulus-", dir=self._folder)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            os.fchmod(descriptor, 0o644)
            os.write(descriptor, encode_record({"gpu_bytes": gpu_bytes}, FORMAT_VERSION))
            Path(partial).rename(self._folder / f"{self._our_prefix}{uuid.uuid4().hex}")
        except OSError:
            os.close(descriptor)
            Path(partial).unlink()
            raise
        return descriptor

    def read(self) -> list[Reservation]:
        """The live ones. Other people write this folder, so whatever is not well formed is passed over."""
        found = []
        for path in self._folder.glob(f"{_PREFIX}*"):
            with suppress(OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError, CumulusError):
                if reservation := self._read_one(path):
                    found.append(reservation)
        return found

    def _read_one(self, path: Path) -> Reservation | None:
        with os.fdopen(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as stream:
            status = os.fstat(stream.fileno())
            if not stat.S_ISREG(status.st_mode):
                return None
            is_mine = status.st_uid == os.getuid()
            with suppress(BlockingIOError):
                fcntl.flock(stream, fcntl.LOCK_SH | fcntl.LOCK_NB)
                if is_mine:
                    path.unlink()
                return None
            record, _, pid = stream.read(_LARGEST_FILE_BYTES).partition(b"\n")
        sizes = decode_record(record, FORMAT_VERSION, path)["gpu_bytes"]
        return Reservation(
            gpu_bytes={gpu: max(0, int(size)) for gpu, size in sizes.items()},
            supervisor_pid=int(pid) if pid.isdigit() and 0 < int(pid) < 2**31 else None,
            is_ours=is_mine and path.name.startswith(self._our_prefix),
        )


def sign(descriptor: int) -> None:
    """Name this process as the holder, so that readers can tell which GPU processes the reservation covers."""
    os.write(descriptor, str(os.getpid()).encode())
