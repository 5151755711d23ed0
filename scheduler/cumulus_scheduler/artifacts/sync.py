"""Keeping a job's artifacts at a URL while it runs, and copying them back.

The store holds each file under its own name, so any tool can read it, and an index of what was sent.
"""

import glob
import hashlib
import os
import re
import shutil
import stat
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from datetime import datetime
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

from cumulus.errors import CumulusError, InputError
from cumulus.storage.files import PARTIAL_SUFFIX, decode_record, encode_record, inside, replacing
from cumulus_scheduler.artifacts.unfinished import is_cut_short, open_for_writing

if TYPE_CHECKING:
    from cumulus.storage.locations import Location

FORMAT_VERSION = 1
_INDEX = ".cumulus-index.json"
_PARTIAL = re.compile(rf"\.[0-9a-f]{{32}}{re.escape(PARTIAL_SUFFIX)}")
# Files that stay open while a job runs, and of which any beginning is worth having.
_STREAM = re.compile(r"tfevents|\.(log|out|err|txt|csv|tsv|jsonl)$")
_ONLY_GROWS = re.compile(r"tfevents|\.log$")
_BLOCK_BYTES = 2**20
_OVERLAP_BYTES = 4096
_INDEX_EVERY_SECONDS = 30.0


@dataclass(frozen=True)
class _Sent:
    size_bytes: int
    modified_ns: int
    sha256: str
    deleted: bool = False
    """The job removed its own copy, so a restart does not get the file back. The stored copy stays."""


class _UnfinishedError(Exception):
    """The file changed under us. It is left for the next round."""


class ArtifactSync:
    """One job's artifacts folder and its copy at `url`. Failures of the store are raised as CumulusError."""

    def __init__(self, local: Path, url: str) -> None:
        self._local = local
        self._store = _locate(url)
        self._seen: set[str] = set()
        self._is_swept = False

    def upload(self) -> list[str]:
        """Send the files that changed and are whole, and return their names."""
        with _explained(f"Could not upload the artifacts to {self._store.url}"):
            self._sweep()
            index, files = _read_index(self._store), dict(_local_files(self._local))
            saved, saved_at = dict(index), time.monotonic()
            changed = [name for name, status in files.items() if not _is_current(index.get(name), status)]
            busy = open_for_writing({(self._local / name).resolve().name for name in changed})
            sent = []
            # In the order of writing, so that a marker of a finished checkpoint does not arrive before its files.
            for name in sorted(changed, key=lambda name: files[name].st_mtime_ns):
                with suppress(_UnfinishedError):
                    is_open = (files[name].st_dev, files[name].st_ino) in busy
                    index[name] = self._send(name, files[name], index.get(name), is_open)
                    sent.append(name)
                if time.monotonic() - saved_at > _INDEX_EVERY_SECONDS:
                    self._write_index(index)
                    saved_at = time.monotonic()
            # An empty folder is more likely a lost disk than the job's wish. And while a new checkpoint is still on
            # its way, a restart needs the old one.
            if files and len(sent) == len(changed):
                index |= {name: replace(index[name], deleted=True) for name in self._seen - files.keys() & index.keys()}
            self._seen |= files.keys()
            if index != saved:
                self._write_index(index)
            return sent

    def restore(self) -> list[str]:
        """Fetch the files that are missing here, older than the stored ones or cut short, and return their names."""
        with _explained(f"Could not restore the artifacts from {self._store.url}"):
            self._local.mkdir(parents=True, exist_ok=True)
            index, restored = _read_index(self._store), []
            for name, (_, modified_ns) in _stored_files(self._store, index).items():
                file = _target(self._local, name)
                if file is None or (name in index and index[name].deleted):
                    continue
                is_newer = file.is_file() and name in index and index[name].modified_ns > file.stat().st_mtime_ns
                if not file.exists() or is_newer or (file.is_file() and is_cut_short(file)):
                    _fetch(self._store / name, file, modified_ns)
                    restored.append(name)
            self._seen |= {name for name, _ in _local_files(self._local)}
            return restored

    def _send(self, name: str, status: os.stat_result, last: _Sent | None, is_open: bool) -> _Sent:
        file, digest = self._local / name, hashlib.sha256()
        is_growing = is_open and bool(_STREAM.search(file.name))
        try:
            if (is_open and not is_growing) or is_cut_short(file):
                raise _UnfinishedError
            source = file.open("rb")
        except (FileNotFoundError, PermissionError):
            raise _UnfinishedError from None
        with source:
            if is_growing and last is not None and not last.deleted and not _begins_with(source, last):
                raise _UnfinishedError
            with _replacing(self._store / name) as copy:
                for block in _blocks(source, status.st_size):
                    digest.update(block)
                    copy.write(block)
                sent = _Sent(status.st_size, status.st_mtime_ns, digest.hexdigest())
                is_unchanged = _is_current(sent, os.fstat(source.fileno()))
                if not is_unchanged and not (_STREAM.search(file.name) and _begins_with(source, sent)):
                    raise _UnfinishedError
        return sent

    def _write_index(self, index: dict[str, _Sent]) -> None:
        with _replacing(self._store / _INDEX) as stream:
            stream.write(encode_record({"files": {name: asdict(sent) for name, sent in index.items()}}, FORMAT_VERSION))

    def _sweep(self) -> None:
        """Remove what killed uploads left."""
        if not self._is_swept:
            for name in _listing(self._store):
                if _PARTIAL.fullmatch(name.rpartition("/")[2]):
                    self._store.filesystem.rm_file((self._store / name).path)
            self._is_swept = True


def mirror(source: "str | os.PathLike[str]", target: Path) -> list[str]:
    """Bring `target` up to date with a folder or URL, and return the names that changed. Nothing is deleted.

    Event files and logs grow in place, since TensorBoard and `tail -f` keep reading the file that they first opened.
    """
    store = _locate(source)
    with _explained(f"Could not copy the artifacts from {store.url}"):
        target.mkdir(parents=True, exist_ok=True)
        stale = {}
        for name, state in _stored_files(store, _read_index(store)).items():
            file = _target(target, name)
            if file is not None and not (file.is_file() and _has_state(file.stat(), state)):
                stale[name] = (file, state)
        busy = open_for_writing({file.name for file, _ in stale.values()}) if store.local_path else set()
        changed = []
        for name, (file, (size_bytes, modified_ns)) in stale.items():
            with suppress(FileNotFoundError, _UnfinishedError):
                if (original := (store / name).local_path) and not _STREAM.search(file.name):
                    status = original.stat()
                    if (status.st_dev, status.st_ino) in busy or is_cut_short(original):
                        continue
                if not (_ONLY_GROWS.search(file.name) and _extend(store / name, file, size_bytes, modified_ns)):
                    _fetch(store / name, file, modified_ns)
                changed.append(name)
        return changed


def _locate(url: "str | os.PathLike[str]") -> "Location":
    # fsspec is slow to import, and most jobs name no storage.
    from cumulus.storage.locations import Location

    return Location.parse("storage", url)


@contextmanager
def _explained(failure: str) -> Iterator[None]:
    try:
        yield
    except CumulusError:
        raise
    except Exception as error:  # Each fsspec backend raises its own kinds.
        raise CumulusError(f"{failure}: {error}") from error


def _is_current(sent: _Sent | None, status: os.stat_result) -> bool:
    return sent is not None and not sent.deleted and _has_state(status, (sent.size_bytes, sent.modified_ns))


def _has_state(status: os.stat_result, state: tuple[int, int]) -> bool:
    return (status.st_size, status.st_mtime_ns) == state


def _target(folder: Path, name: str) -> Path | None:
    """None for a stored name that would lead out of the folder."""
    try:
        return inside(folder, name, "artifact")
    except InputError:
        return None


def _local_files(folder: Path) -> Iterator[tuple[str, os.stat_result]]:
    for parent, _, names in os.walk(folder):
        for file in (Path(parent, name) for name in names if name != _INDEX and not _PARTIAL.fullmatch(name)):
            with suppress(OSError):
                name, status = str(file.relative_to(folder)), file.stat()
                if stat.S_ISREG(status.st_mode) and not (file.is_symlink() and _target(folder, name) is None):
                    yield name, status


def _listing(store: "Location") -> dict[str, dict[str, Any]]:
    store.filesystem.invalidate_cache()
    found = store.filesystem.find(store.path, detail=True)
    return {path[len(store.path) + 1 :]: info for path, info in found.items() if path.startswith(f"{store.path}/")}


def _stored_files(store: "Location", index: dict[str, _Sent]) -> dict[str, tuple[int, int]]:
    """Each file's size and time. The time is that of the job's own file, where the index knows it."""
    if store.local_path:
        files = {name: (status.st_size, status.st_mtime_ns) for name, status in _local_files(store.local_path)}
    else:
        listed = _listing(store).items()
        ours = {name for name, _ in listed if name == _INDEX or _PARTIAL.fullmatch(name.rpartition("/")[2])}
        files = {name: (info["size"], _modified_ns(info)) for name, info in listed if name not in ours}
    return {
        name: (size, index[name].modified_ns if name in index and index[name].size_bytes == size else modified_ns)
        for name, (size, modified_ns) in sorted(files.items())
    }


def _modified_ns(info: dict[str, Any]) -> int:
    for key in ("mtime", "LastModified", "last_modified", "created"):
        if isinstance(value := info.get(key), datetime | int | float):
            return int((value.timestamp() if isinstance(value, datetime) else value) * 1e9)
    return 0


def _read_index(store: "Location") -> dict[str, _Sent]:
    store.filesystem.invalidate_cache()
    try:
        with (store / _INDEX).open("rb") as stream:
            files = decode_record(stream.read(), FORMAT_VERSION, (store / _INDEX).url)["files"]
    except (FileNotFoundError, ValueError):  # Without an index, files are only sent once more.
        return {}
    return {name: _Sent(**fields) for name, fields in files.items()}


@contextmanager
def _replacing(target: "Location") -> Iterator[IO[bytes]]:
    if target.local_path:
        with replacing(target.local_path) as stream:
            yield stream
        return
    # fsspec uploads what it has buffered even when the writer fails, so the final name is never opened.
    folder = target.path.rpartition("/")[0]
    partial = replace(target, path=f"{folder}/.{uuid.uuid4().hex}{PARTIAL_SUFFIX}")
    with suppress(PermissionError):  # On an object store this asks for the bucket, which few users may create.
        target.filesystem.makedirs(folder, exist_ok=True)
    try:
        with partial.open("wb") as stream:
            yield stream
        if glob.has_magic(folder):  # `mv` would read "run[1]" as a pattern.
            target.filesystem.cp_file(partial.path, target.path)
            target.filesystem.rm_file(partial.path)
        else:
            target.filesystem.mv(partial.path, target.path)
    except BaseException:
        with suppress(Exception):
            target.filesystem.rm_file(partial.path)
        raise


def _blocks(source: IO[bytes], size_bytes: int) -> Iterator[bytes]:
    source.seek(0)
    while block := source.read(min(_BLOCK_BYTES, size_bytes - source.tell())):
        yield block


def _begins_with(source: IO[bytes], sent: _Sent) -> bool:
    digest = hashlib.sha256()
    for block in _blocks(source, sent.size_bytes):
        digest.update(block)
    return digest.hexdigest() == sent.sha256


def _fetch(source: "Location", file: Path, modified_ns: int) -> None:
    with source.open("rb") as stream, replacing(file) as copy:
        shutil.copyfileobj(stream, copy, _BLOCK_BYTES)
    os.utime(file, ns=(modified_ns, modified_ns))


def _extend(source: "Location", file: Path, size_bytes: int, modified_ns: int) -> bool:
    """Append what `source` has beyond the end of `file`. False if it is not a continuation."""
    if not file.is_file() or file.stat().st_size > size_bytes:
        return False
    with source.open("rb") as stream, file.open("r+b") as copy:
        start = copy.seek(max(0, file.stat().st_size - _OVERLAP_BYTES))
        end = copy.read()
        stream.seek(start)
        if stream.read(len(end)) != end:
            return False
        shutil.copyfileobj(stream, copy, _BLOCK_BYTES)
    os.utime(file, ns=(modified_ns, modified_ns))
    return True
