"""Local files that stay whole when their writer is killed, and the format version that each one carries."""

import fcntl
import json
import os
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, TypeVar

from cumulus.errors import CumulusError, InputError, NewerFormatError

PARTIAL_SUFFIX = ".partial"

T = TypeVar("T")


def sync_folder(folder: Path) -> None:
    """Make the names in `folder` survive a power cut."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def expand_home(path: "str | os.PathLike[str]") -> Path:
    """`Path.expanduser`, for a path that a user wrote."""
    try:
        return Path(path).expanduser()
    except RuntimeError:
        raise InputError("path", os.fspath(path), "names an unknown user", "For your own home, write '~/'.") from None


def inside(folder: Path, name: "str | os.PathLike[str]", what: str) -> Path:
    """`folder / name`, provided that neither the name nor a link on its way leads out of the folder."""
    text = os.fspath(name)
    path = Path(os.path.normpath(folder / text))
    # Before Python 3.13, `Path.resolve` raises on a loop of links.
    if "\0" in text or Path(text).is_absolute() or folder.resolve() not in Path(os.path.realpath(path)).parents:
        raise InputError(what, text, "is not inside the job's folder", "Use a relative path such as 'plots/loss.png'.")
    return path


@contextmanager
def replacing(path: Path, mode: int = 0o666) -> Iterator[IO[bytes]]:
    """Write `path` so that readers see either all of the old content or all of the new."""
    path.parent.mkdir(parents=True, exist_ok=True)
    # A sibling, because a rename is atomic only within one filesystem.
    partial = path.with_name(f".{uuid.uuid4().hex}{PARTIAL_SUFFIX}")
    try:
        with os.fdopen(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as stream:
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    sync_folder(path.parent)


def check_format(found: object, supported: int, where: object) -> None:
    """Refuse data that has no format version, or a later one than this release reads."""
    if not isinstance(found, int):
        raise CumulusError(f"{where} has no format version, so Cumulus did not write it. Move it away.")
    if found > supported:
        raise NewerFormatError(
            f"{where} has format version {found}, and this release reads up to {supported}. Upgrade Cumulus."
        )


def encode_record(fields: Mapping[str, Any], version: int) -> bytes:
    """One line of JSON that starts with its format version."""
    return json.dumps({"format_version": version, **fields}).encode() + b"\n"


def decode_record(data: bytes, version: int, where: object) -> dict[str, Any]:
    """The inverse of `encode_record`. Raises ValueError for anything but a JSON object."""
    fields = json.loads(data)
    if not isinstance(fields, dict):
        raise ValueError("not a JSON object")
    check_format(fields.pop("format_version", None), version, where)
    return fields


def write_record(path: Path, fields: Mapping[str, Any], version: int) -> None:
    """Replace `path` with one record that only its owner can read."""
    with replacing(path, 0o600) as stream:
        stream.write(encode_record(fields, version))


def read_record(path: Path, version: int) -> dict[str, Any] | None:
    """The record in `path`, or None if there is no such file."""
    return read_as(dict, path, version)


def read_as(build: Callable[..., T], path: Path, version: int) -> T | None:
    """The same, passed to `build` by name. A record that it cannot take is damaged."""
    try:
        return build(**decode_record(path.read_bytes(), version, path))
    except FileNotFoundError:
        return None
    except (ValueError, TypeError, KeyError) as error:
        raise CumulusError(f"{path} is damaged ({error}). Restore it or move it away.") from None


def append_lines(path: Path, lines: bytes) -> None:
    """Add whole lines to `path`. A line that a killed writer left unfinished is closed first, to spoil no other."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a+b") as stream:
        fcntl.lockf(stream, fcntl.LOCK_EX)
        size = stream.seek(0, os.SEEK_END)
        if size and os.pread(stream.fileno(), 1, size - 1) != b"\n":
            lines = b"\n" + lines
        stream.write(lines)
