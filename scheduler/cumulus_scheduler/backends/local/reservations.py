"""Shares of this machine, published for all its users, so that separate daemons never book the same room.

Each running attempt has one small file in a sticky folder, where only its owner can change or remove it. The file
counts while it is locked, which is for as long as the attempt's supervisor lives. It says nothing about the job.
A daemon's wish for room is such a file too.
"""

import fcntl
import hashlib
import os
import stat
import tempfile
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from cumulus.errors import CumulusError
from cumulus.storage.files import decode_record, encode_record
from cumulus.storage.home import Home
from cumulus_scheduler.placement.records import Request

FORMAT_VERSION = 1
_SHARE, _WISH = "cumulus-share-", "cumulus-wish-"
_LARGEST_AMOUNT = 2**48
_MALFORMED = (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError, OverflowError, CumulusError)
_LARGEST_FILE_BYTES = 65_536

T = TypeVar("T")


@dataclass(frozen=True)
class Compute:
    """What a job holds beside GPU memory."""

    sm_percent: int = 0
    cpu_milli: int = 0
    ram_bytes: int = 0

    @classmethod
    def of(cls, request: Request) -> "Compute":
        return cls(request.sm_percent, request.cpu_milli, request.ram_bytes)


@dataclass(frozen=True)
class Reservation:
    gpu_bytes: dict[str, int]
    supervisor_pid: int | None
    is_ours: bool
    compute: Compute = field(default_factory=Compute)


@dataclass(frozen=True, kw_only=True)
class Wish:
    last_start: float
    """When its daemon last started a job."""
    since: float
    renewed_at: float
    gpu_count: int
    gpu_ids: list[str]
    """Any of these would do."""
    gpu_bytes: int | None
    """None for whole GPUs."""
    compute: Compute


def shared_folder() -> Path:
    """Not a subfolder: whoever made one could remove the others' files from it."""
    return Path("/dev/shm") if os.access("/dev/shm", os.W_OK) else Path("/tmp")


class Reservations:
    def __init__(self, folder: Path, home: Home) -> None:
        self._folder = folder
        self._owner = hashlib.sha256(bytes(home.root)).hexdigest()[:12]

    def publish(self, gpu_bytes: dict[str, int], compute: Compute | None = None) -> int:
        """Returns a descriptor that keeps the reservation alive in any process that has it open."""
        return self._write(_SHARE, {"gpu_bytes": gpu_bytes, "compute": asdict(compute or Compute())})

    def publish_wish(self, wish: Wish) -> int:
        return self._write(_WISH, asdict(wish))

    def read(self) -> list[Reservation]:
        return self._read(_SHARE, _reservation)

    def wishes(self) -> list[Wish]:
        """Those of the other daemons."""
        return self._read(_WISH, lambda record, _, is_ours: None if is_ours else _wish(**record))

    def _write(self, prefix: str, record: dict[str, Any]) -> int:
        self._folder.mkdir(parents=True, exist_ok=True)
        descriptor, partial = tempfile.mkstemp(prefix=".cumulus-", dir=self._folder)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            os.fchmod(descriptor, 0o644)
            os.write(descriptor, encode_record(record, FORMAT_VERSION))
            Path(partial).rename(self._folder / f"{prefix}{self._owner}-{uuid.uuid4().hex}")
        except OSError:
            os.close(descriptor)
            Path(partial).unlink()
            raise
        return descriptor

    def _read(self, prefix: str, build: Callable[[dict[str, Any], bytes, bool], T | None]) -> list[T]:
        """The live ones. Other people write this folder, so whatever is not well formed is passed over."""
        found = []
        for path in self._folder.glob(f"{prefix}*"):
            with suppress(*_MALFORMED):
                if live := _live_content(path):
                    line, _, rest = live[0].partition(b"\n")
                    is_ours = live[1] and path.name.startswith(prefix + self._owner)
                    found.append(build(decode_record(line, FORMAT_VERSION, path), rest, is_ours))
        return [item for item in found if item is not None]


def _live_content(path: Path) -> tuple[bytes, bool] | None:
    """And whether this user owns the file."""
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
        return stream.read(_LARGEST_FILE_BYTES), is_mine


def _reservation(record: dict[str, Any], pid: bytes, is_ours: bool) -> Reservation:
    return Reservation(
        gpu_bytes=_amounts(record["gpu_bytes"]),
        supervisor_pid=int(pid) if pid.isdigit() and 0 < int(pid) < 2**31 else None,
        is_ours=is_ours,
        compute=Compute(**_amounts(record.get("compute", {}))),
    )


def _wish(
    last_start: float,
    since: float,
    renewed_at: float,
    gpu_ids: list[str],
    compute: dict[str, int],
    **amounts: int | None,
) -> Wish:
    sizes = _amounts({name: value or 0 for name, value in amounts.items()})
    return Wish(
        last_start=float(last_start),
        since=float(since),
        renewed_at=float(renewed_at),
        gpu_count=sizes["gpu_count"],
        gpu_ids=list(gpu_ids),
        gpu_bytes=sizes["gpu_bytes"] or None,
        compute=Compute(**_amounts(compute)),
    )


def _amounts(values: dict[str, Any]) -> dict[str, int]:
    return {name: min(max(0, int(value)), _LARGEST_AMOUNT) for name, value in values.items()}


def sign(descriptor: int) -> None:
    """Name this process as the holder, so that readers can tell which GPU processes the reservation covers."""
    os.write(descriptor, str(os.getpid()).encode())
