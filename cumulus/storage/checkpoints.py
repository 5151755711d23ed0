"""The checkpoint store: one folder for each checkpoint, which counts once its manifest is in it."""

import io
import logging
import os
import re
import shutil
import uuid
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import IO, Any, cast

from cumulus.errors import CumulusError, NewerFormatError
from cumulus.storage.files import decode_record, encode_record, sync_folder
from cumulus.storage.locations import Location

FORMAT_VERSION = 1
_WRITE_BEHIND_BYTES = 2**25
MANIFEST = "manifest.json"

_NAME = re.compile(r"(?P<attempt>\d+)-(?P<sequence>\d+)-[0-9a-f]{8}")
_CLAIM = re.compile(r"attempt-(?P<attempt>\d+)\.claim")
_CHUNK_BYTES = 8 * 2**20
_READERS = 8

logger = logging.getLogger("cumulus")

Writer = Callable[[IO[bytes]], object]


class SupersededError(CumulusError):
    """A later attempt of the same run has started, so this one must not save any more."""


@dataclass(frozen=True)
class StoredFile:
    name: str
    size_bytes: int
    crc32: int


@dataclass(frozen=True)
class Checkpoint:
    location: Location
    files: tuple[StoredFile, ...]
    metadata: dict[str, Any]
    pinned: bool = False

    def open(self, file: str) -> IO[bytes]:
        return (self.location / file).open("rb")

    def damage(self) -> str | None:
        """What differs from the manifest, or None if every byte is as it was written."""
        for file in self.files:
            try:
                with self.open(file.name) as stream:
                    if _summed(file.name, stream) != file:
                        return f"{file.name} does not match its checksum"
            except FileNotFoundError:
                return f"{file.name} is missing"
        return None


def _summed(name: str, stream: IO[bytes]) -> StoredFile:
    size, crc = 0, 0
    while chunk := stream.read(_CHUNK_BYTES):
        size, crc = size + len(chunk), zlib.crc32(chunk, crc)
    return StoredFile(name, size, crc)


class _Summing(io.RawIOBase):
    """Sums the bytes on their way out, so that a checkpoint is neither held in memory nor read back."""

    def __init__(self, target: IO[bytes], on_disk: bool) -> None:
        self.target, self.size, self.crc = target, 0, 0
        self._advises, self._advised = on_disk and hasattr(os, "posix_fadvise"), 0

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return self.size

    def write(self, data: Any) -> int:
        view = memoryview(data)
        for start in range(0, view.nbytes, _WRITE_BEHIND_BYTES):
            piece = view.cast("B")[start : start + _WRITE_BEHIND_BYTES]
            self.target.write(piece)
            self.size, self.crc = self.size + len(piece), zlib.crc32(piece, self.crc)
            if self._advises and self.size - self._advised >= _WRITE_BEHIND_BYTES:
                # The disk starts on what is written so far, so the final sync has little left to wait for.
                os.posix_fadvise(self.target.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
                self._advised = self.size
        return view.nbytes


def _order(name: str) -> tuple[int, int]:
    attempt, sequence, _ = name.split("-")
    return int(attempt), int(sequence)


class CheckpointStore:
    """The checkpoints of one training loop, in a folder or at any fsspec URL.

    They are ordered by attempt and then by sequence, never by a clock. One rank calls `save`. For several, one rank
    shares a `next_name`, each calls `write_file`, and one rank calls `commit` with all that those returned.
    """

    def __init__(self, url: str, *, attempt: int = 1, keep: int = 2) -> None:
        self.location = Location.parse("checkpoint folder", url)
        self.attempt, self.keep = attempt, keep
        self._damaged: set[str] = set()
        self._spared: set[str] = set()

    def claim(self) -> None:
        """Prove that the store can be written before there is work to lose, and shut earlier attempts out."""
        claim = self.location / f"attempt-{self.attempt}.claim"
        with self.location.must_be_writable("checkpoint folder"), self._creating(claim) as stream:
            stream.write(encode_record({}, FORMAT_VERSION))

    def save(self, writers: Mapping[str, Writer], metadata: Mapping[str, Any], *, pinned: bool = False) -> Checkpoint:
        """Write each named file and commit. A failure leaves the store as it was."""
        name = self.next_name()
        try:
            files = [self.write_file(name, file, write) for file, write in writers.items()]
        except BaseException:
            self.discard(name)
            raise
        return self.commit(name, files, metadata, pinned=pinned)

    def next_name(self) -> str:
        taken = [sequence for attempt, sequence in map(_order, self._names()) if attempt == self.attempt]
        return f"{self.attempt:04d}-{max(taken, default=0) + 1:06d}-{uuid.uuid4().hex[:8]}"

    def write_file(self, name: str, file: str, write: Writer) -> StoredFile:
        written: list[StoredFile] = []
        with self.writing(name, file, written.append) as stream:
            write(stream)
        return written[0]

    @contextmanager
    def writing(self, name: str, file: str, done: Callable[[StoredFile], None]) -> Iterator[IO[bytes]]:
        """`write_file` for a library that opens its files itself."""
        with self._creating(self.location / name / file) as stream:
            summing = _Summing(stream, on_disk=self.location.local_path is not None)
            yield cast(IO[bytes], summing)
        done(StoredFile(file, summing.size, summing.crc))

    def take_files(self, name: str, folder: Path) -> list[StoredFile]:
        """For a library that writes a folder by itself. Unless that is the checkpoint's own, it is copied."""

        def take(path: Path) -> StoredFile:
            file = path.relative_to(folder).as_posix()
            with path.open("rb") as stream:
                if folder != (self.location / name).local_path:
                    return self.write_file(name, file, lambda target: shutil.copyfileobj(stream, target, _CHUNK_BYTES))
                os.fsync(stream.fileno())
                sync_folder(path.parent)
                return _summed(file, stream)

        with ThreadPoolExecutor(_READERS) as readers:
            return list(readers.map(take, sorted(path for path in folder.rglob("*") if path.is_file())))

    def commit(
        self, name: str, files: Iterable[StoredFile], metadata: Mapping[str, Any], *, pinned: bool = False
    ) -> Checkpoint:
        """Make a checkpoint count, and only then remove older ones. A pinned one is never removed."""
        checkpoint = Checkpoint(self.location / name, tuple(files), dict(metadata), pinned)
        manifest = {"files": [asdict(file) for file in checkpoint.files], "metadata": metadata, "pinned": pinned}
        try:
            self.check_not_superseded()
            with self._creating(checkpoint.location / MANIFEST) as stream:
                stream.write(encode_record(manifest, FORMAT_VERSION))
        except (OSError, SupersededError):
            self.discard(name)
            raise
        if self.location.local_path:
            sync_folder(self.location.local_path)
        self._prune(name)
        return checkpoint

    def committed(self) -> list[Checkpoint]:
        """Newest first, and not verified."""
        return [checkpoint for name in self._names() if (checkpoint := self._read_manifest(name))]

    def latest(self, among: Callable[[Checkpoint], bool] | None = None) -> Checkpoint | None:
        """The newest checkpoint that verifies."""
        for checkpoint in filter(among, self.committed()):
            if (damage := checkpoint.damage()) is None:
                return checkpoint
            self._damaged.add(checkpoint.location.name)
            logger.warning("Skipping the damaged checkpoint %s: %s.", checkpoint.location.url, damage)
        return None

    def unpinned(self) -> list[str]:
        """The names of all checkpoints but the pinned ones, whether they were committed or not."""
        pinned = {checkpoint.location.name for checkpoint in self.committed() if checkpoint.pinned}
        return [name for name in self._names() if name not in pinned]

    def resumed_from(self, checkpoint: Checkpoint) -> None:
        """Another store object chose it as `latest`. Any newer ones are damaged, and do not count as kept."""
        self._damaged.update(name for name in self._names() if _order(name) > _order(checkpoint.location.name))

    def spare(self, checkpoint: Checkpoint) -> None:
        """No save through this object removes it."""
        self._spared.add(checkpoint.location.name)

    def _names(self) -> list[str]:
        return sorted(filter(_NAME.fullmatch, self.location.names()), key=_order, reverse=True)

    def _read_manifest(self, name: str) -> Checkpoint | None:
        manifest = self.location / name / MANIFEST
        try:
            with manifest.open("rb") as stream:
                record = decode_record(stream.read(), FORMAT_VERSION, manifest.url)
            files = tuple(StoredFile(**file) for file in record["files"])
            return Checkpoint(self.location / name, files, record["metadata"], record["pinned"])
        except NewerFormatError:
            raise
        except (FileNotFoundError, CumulusError, ValueError, KeyError, TypeError):
            return None

    def check_not_superseded(self) -> None:
        claims = [int(match["attempt"]) for name in self.location.names() if (match := _CLAIM.fullmatch(name))]
        if (newest := max(claims, default=0)) > self.attempt:
            raise SupersededError(f"Attempt {newest} has taken over {self.location.url} from attempt {self.attempt}.")

    def _prune(self, newest: str) -> None:
        kept = 1
        for name in self._names():
            if _order(name) >= _order(newest) or name in self._spared:
                continue
            checkpoint = self._read_manifest(name)
            if checkpoint is not None and checkpoint.pinned:
                continue
            if checkpoint is not None and name not in self._damaged and kept < self.keep:
                kept += 1
            else:
                self.discard(name)

    def discard(self, name: str) -> None:
        # The manifest goes first, so that a half-removed checkpoint does not look damaged. The next prune tries again.
        with suppress(OSError):
            (self.location / name / MANIFEST).remove()
            (self.location / name).remove()

    @contextmanager
    def _creating(self, file: Location) -> Iterator[IO[bytes]]:
        # Writing in place is safe here: names are unique, and a manifest that was cut short does not parse.
        with file.open("wb") as stream:
            yield stream
            if file.local_path:
                stream.flush()
                os.fsync(stream.fileno())
        if file.local_path:
            sync_folder(Path(file.path).parent)
