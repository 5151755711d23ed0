"""Keeping a rank's log from filling the disk. The script writes straight to the file, so it is cut in place."""

from contextlib import suppress
from pathlib import Path

from cumulus.units import GIB, MIB, format_size

LARGEST_LOG_BYTES = GIB
_KEPT_BYTES = 16 * MIB
_KEPT_ON_A_FULL_DISK_BYTES = MIB // 4


def cut_if_too_long(log: Path, *, is_disk_full: bool) -> str | None:
    """It keeps the beginning and the end. Returns what it has done, if anything."""
    kept = _KEPT_ON_A_FULL_DISK_BYTES if is_disk_full else _KEPT_BYTES
    with suppress(OSError):
        if (size := log.stat().st_size) <= (4 * kept if is_disk_full else LARGEST_LOG_BYTES):
            return None
        cause = "the disk was full" if is_disk_full else f"it had passed {format_size(LARGEST_LOG_BYTES)}"
        message = f"cut {format_size(size - 2 * kept)} out of the middle of {log.name}, since {cause}"
        with log.open("a+b", buffering=0) as stream:
            stream.seek(size - kept)
            end = stream.read(2 * kept)
            stream.truncate(kept)
            stream.write(f"\n--- Cumulus {message} ---\n".encode() + end)
        return message
    return None
