"""A job's folder as it travels: for each part an index of its files, and blobs that hold their bytes.

A blob never changes, and an index names pieces of blobs. So only what is new is sent, even of a file that grows, and
replacing an index moves a whole part from one state to the next.
"""

import fcntl
import gzip
import hashlib
import os
import re
import shutil
import signal
import stat
import tempfile
import uuid
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import takewhile
from pathlib import Path, PurePosixPath
from typing import IO, Any, NamedTuple

from cumulus.errors import CumulusError
from cumulus.storage.files import PARTIAL_SUFFIX, decode_record, encode_record, inside, replacing
from cumulus.units import MIB

FORMAT_VERSION = 1
PARTS = ("checkpoints", "records", "work", "artifacts", "logs", "events")
"""Each is a folder of that name, but "records" is whatever else a job leaves for its next attempt."""

_NOT_RECORDS = re.compile(
    r"attempts|staging|code|pool|submitting|(job|environment|destination|shipped|tasks)\.json|.*\.lock"
)
_PARTIAL = re.compile(rf"\.[0-9a-f]{{32}}\{PARTIAL_SUFFIX}")
_BLOB = re.compile(r"[0-9a-f]{32}")
_LARGE_BYTES = 4 * MIB


class Piece(NamedTuple):
    blob: str
    start: int
    size: int
    digest: str


class PackedFile(NamedTuple):
    mode: int
    mtime_ns: int = 0
    pieces: tuple[Piece, ...] = ()
    link: str | None = None

    @property
    def size(self) -> int:
        return sum(piece.size for piece in self.pieces)

    @property
    def is_in_doubt(self) -> bool:
        """Whether only its pieces are known, and not what else the file holds or whether it is still there."""
        return self.mode == _IN_DOUBT.mode

    def describes(self, status: os.stat_result) -> bool:
        if stat.S_ISDIR(self.mode):
            return stat.S_ISDIR(status.st_mode)
        is_as_long = self.link is not None or self.size == status.st_size
        return (self.mode, self.mtime_ns) == (status.st_mode, status.st_mtime_ns) and is_as_long


_IN_DOUBT = PackedFile(mode=0)
Index = dict[str, PackedFile]
"""By path from the job's folder."""
Listing = dict[str, os.stat_result]


def write_compressed(path: Path, fields: Mapping[str, Any]) -> None:
    with replacing(path, 0o600) as stream:
        stream.write(gzip.compress(encode_record(fields, FORMAT_VERSION), 1))


def read_compressed(path: Path) -> dict[str, Any]:
    """Empty if there is no such file."""
    try:
        return decode_record(gzip.decompress(path.read_bytes()), FORMAT_VERSION, path)
    except FileNotFoundError:
        return {}
    except (ValueError, EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise CumulusError(f"{path} is damaged ({error}).") from None


@dataclass(frozen=True)
class Shelf:
    """A folder of indexes and blobs."""

    path: Path

    @property
    def indexes(self) -> Path:
        return self.path / "indexes"

    @property
    def blobs(self) -> Path:
        return self.path / "blobs"

    def create(self) -> "Shelf":
        for folder in (self.indexes, self.blobs):
            folder.mkdir(parents=True, exist_ok=True)
        return self

    def parts(self) -> list[str]:
        return [part for part in PARTS if (self.indexes / part).exists()]

    def index(self, part: str) -> Index:
        """Another machine wrote it, so nothing in it may name a place outside its part."""
        index = {}
        try:
            for name, (mode, mtime_ns, pieces, link) in read_compressed(self.indexes / part).get("files", {}).items():
                index[name] = entry = PackedFile(
                    int(mode), int(mtime_ns), tuple(Piece(*piece) for piece in pieces), link
                )
                if _part_of(name) != part or not all(_BLOB.fullmatch(piece.blob) for piece in entry.pieces):
                    raise ValueError(name)
        except (ValueError, TypeError, AttributeError) as error:
            raise CumulusError(f"{self.indexes / part} is damaged ({error}).") from None
        return index

    def write_index(self, part: str, index: Index) -> None:
        write_compressed(self.indexes / part, {"files": index})

    def take(self, other: "Shelf") -> None:
        """Its parts replace ours. Blobs are linked, and reach the disk before an index names them."""
        self.create()
        indexes = {part: other.index(part) for part in other.parts()}
        named = {part: blobs_of(index) for part, index in indexes.items()}
        for blob in set().union(*named.values()):
            if not (self.blobs / blob).exists():
                with (other.blobs / blob).open("rb") as stream:
                    os.fsync(stream.fileno())
                os.link(other.blobs / blob, self.blobs / blob)
        for part, index in indexes.items():
            self.write_index(part, index)
        self.keep_only(named[part] if part in named else self._named(part) for part in self.parts())

    def keep_only(self, blobs: Iterable[set[str]]) -> None:
        for blob in {path.name for path in self.blobs.iterdir()}.difference(*blobs):
            (self.blobs / blob).unlink()

    def lacks(self, pieces: Iterable[Piece]) -> list[str]:
        """The blobs that it does not have in full. The smallest come first, since they are the soonest replaced."""
        sizes = {path.name: path.stat().st_size for path in self.blobs.iterdir()}
        ends = sorted((piece.start + piece.size, piece.blob) for piece in pieces)
        return list(dict.fromkeys(blob for end, blob in ends if sizes.get(blob, -1) < end))

    def _named(self, part: str) -> set[str]:
        """The index of a large project would otherwise be parsed again for each line of its log."""
        last, checksum = _last_reading(self, part), zlib.crc32((self.indexes / part).read_bytes())
        if last.checksum != checksum:
            last.blobs, last.checksum = blobs_of(self.index(part)), checksum
        return last.blobs


@dataclass
class _Reading:
    checksum: int | None = None
    blobs: set[str] = field(default_factory=set)


@lru_cache(maxsize=1024)
def _last_reading(shelf: Shelf, part: str) -> _Reading:
    """One for each part, to be overwritten. Cached by checksum, every outdated reading would stay in memory too."""
    return _Reading()


def pieces_of(index: Index, known: Index) -> list[Piece]:
    """Those that it takes to get from `known` to `index`."""
    return [piece for name, entry in index.items() for piece in entry.pieces[_shared(entry, known, name) :]]


def blobs_of(index: Index) -> set[str]:
    return {piece.blob for entry in index.values() for piece in entry.pieces}


def common(one: Index, other: Index) -> Index:
    """What holds in both states. A file in which they differ is in doubt, with the pieces that both begin with."""

    def agreed(name: str) -> PackedFile:
        if (entry := one.get(name, _IN_DOUBT)) == other.get(name):
            return entry
        return _IN_DOUBT._replace(pieces=entry.pieces[: _shared(entry, other, name)])

    return {name: agreed(name) for name in one | other}


def list_part(root: Path, part: str) -> Listing:
    return list_folders(root, [path.name for path in root.iterdir() if _part_of(path.name) == part])


def list_folders(root: Path, names: list[str]) -> Listing:
    return dict(_walk(root, names))


def differs(listing: Listing, index: Index) -> bool:
    return listing.keys() != index.keys() or not all(index[name].describes(status) for name, status in listing.items())


def pack(root: Path, look: Callable[[], Listing], earlier: Index, shelf: Shelf) -> Index:
    """The files that `look` lists. What `earlier` lacks of them goes into new blobs on the shelf."""
    with tempfile.TemporaryDirectory(dir=shelf.create().path) as held:
        listing, links = _hold(root, look, earlier, Path(held))
        index, for_small = {}, {is_new: uuid.uuid4().hex for is_new in (True, False)}
        for name, status in listing.items():
            if name not in links:
                index[name] = PackedFile(status.st_mode) if stat.S_ISDIR(status.st_mode) else earlier[name]
            elif stat.S_ISLNK(status.st_mode):
                index[name] = PackedFile(status.st_mode, status.st_mtime_ns, link=str(links[name].readlink()))
            else:
                # A blob stays for as long as any of it is needed, so it holds what is likely to last equally long.
                blob = uuid.uuid4().hex if status.st_size >= _LARGE_BYTES else for_small[name not in earlier]
                before = earlier[name].pieces if name in earlier else ()
                with links[name].open("rb") as stream:
                    kept = _unchanged(stream, before)
                    # Half of a file that is being written anew must not take the place of its last whole state.
                    may_tear = kept != before and not earlier[name].is_in_doubt and not name.startswith("logs/")
                    pieces = (
                        None
                        if may_tear and _is_written(stream)
                        else _extended(stream, status.st_size, kept, shelf.blobs / blob)
                    )
                    is_torn = may_tear and os.fstat(stream.fileno()).st_mtime_ns != status.st_mtime_ns
                index[name] = (
                    earlier[name]
                    if pieces is None or is_torn
                    else PackedFile(status.st_mode, status.st_mtime_ns, pieces)
                )
    return index


def unpack(index: Index, known: Index, shelf: Shelf, root: Path) -> None:
    """Take `root` from the state `known` to `index`. After a failure, the same call can be made again."""
    for name in sorted(known.keys() - index.keys(), reverse=True):
        _remove(_place(root, name))
    for name, entry in sorted(index.items()):
        if entry == known.get(name):
            continue
        path, shared = _place(root, name), _shared(entry, known, name)
        if stat.S_ISDIR(entry.mode):
            if path.is_symlink() or not path.is_dir():
                _remove(path)
                path.mkdir(parents=True)
            continue
        if entry.link is not None:
            _remove(path)
            path.symlink_to(entry.link)
        else:
            _write(path, entry, shared, shelf)
        os.utime(path, ns=(entry.mtime_ns, entry.mtime_ns), follow_symlinks=False)


def still_there(known: Index, root: Path) -> Index:
    """Less the pieces of files that have been changed or deleted since they were unpacked."""

    def checked(name: str, entry: PackedFile) -> PackedFile:
        with suppress(OSError):
            status = (root / name).lstat()
            if entry.describes(status):
                return entry
        return _IN_DOUBT

    return {name: checked(name, entry) for name, entry in known.items()}


def _part_of(name: str) -> str | None:
    path = PurePosixPath(name)
    if str(path) != name or path.is_absolute() or ".." in path.parts or not path.parts:
        return None
    top = path.parts[0]
    return top if top in PARTS else None if _NOT_RECORDS.fullmatch(top) else "records"


def _walk(root: Path, names: list[str]) -> Iterator[tuple[str, os.stat_result]]:
    for name in names:
        with suppress(FileNotFoundError, NotADirectoryError):
            status, last = (root / name).lstat(), name.rpartition("/")[2]
            if stat.S_ISDIR(status.st_mode) and last != "__pycache__":
                yield name, status
                yield from _walk(root, [f"{name}/{child.name}" for child in (root / name).iterdir()])
            elif stat.S_IFMT(status.st_mode) in (stat.S_IFLNK, stat.S_IFREG) and not _PARTIAL.fullmatch(last):
                yield name, status


def _hold(root: Path, look: Callable[[], Listing], earlier: Index, held: Path) -> tuple[Listing, dict[str, Path]]:
    """Links to the changed files, which outlast their deletion, from a moment at which no file came or went.

    Otherwise an old checkpoint could be seen to be gone, and the new one not yet be seen to be whole.
    """
    listing = look()
    for _ in range(20):
        links: dict[str, Path] = {}
        for name, status in listing.items():
            if not (stat.S_ISDIR(status.st_mode) or (name in earlier and earlier[name].describes(status))):
                with suppress(FileNotFoundError):
                    os.link(root / name, link := held / uuid.uuid4().hex, follow_symlinks=False)
                    links[name] = link
        if (again := look()).keys() == listing.keys():
            break
        listing = again
    # A file may have been replaced in between, and it is the one that is held which gets read.
    kept = {
        name: links[name].lstat() if name in links else status
        for name, status in listing.items()
        if name in links or stat.S_ISDIR(status.st_mode) or not earlier.get(name, _IN_DOUBT).is_in_doubt
    }
    return kept, links


def _is_written(stream: IO[bytes]) -> bool:
    """Whether any process has the file open for writing, in which case the kernel grants no lease."""
    fcntl.fcntl(stream, fcntl.F_SETSIG, signal.SIGURG)  # Harmless, should a writer come in this instant.
    try:
        fcntl.fcntl(stream, fcntl.F_SETLEASE, fcntl.F_RDLCK)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    fcntl.fcntl(stream, fcntl.F_SETLEASE, fcntl.F_UNLCK)
    return False


def _unchanged(stream: IO[bytes], before: tuple[Piece, ...]) -> tuple[Piece, ...]:
    return tuple(takewhile(lambda piece: _copy(stream, piece.size, None) == (piece.size, piece.digest), before))


def _extended(stream: IO[bytes], size: int, unchanged: tuple[Piece, ...], blob: Path) -> tuple[Piece, ...]:
    kept = list(unchanged)
    rest = size - sum(piece.size for piece in kept)
    # Each piece is then larger than all after it, so a log that grows for a month has a few dozen.
    while kept and kept[-1].size <= min(rest, 4 * _LARGE_BYTES):
        rest += kept.pop().size
    if rest <= 0:
        return tuple(kept)
    stream.seek(size - rest)
    with blob.open("ab") as target:
        return (*kept, Piece(blob.name, target.tell(), *_copy(stream, rest, target)))


def _copy(source: IO[bytes], size: int, target: IO[bytes] | None) -> tuple[int, str]:
    copied, digest = 0, hashlib.sha256()
    while chunk := source.read(min(_LARGE_BYTES, size - copied)):
        copied += len(chunk)
        digest.update(chunk)
        if target is not None:
            target.write(chunk)
    return copied, digest.hexdigest()[:20]


def _shared(entry: PackedFile, known: Index, name: str) -> int:
    """How many of its first pieces the known file has too."""
    pairs = zip(entry.pieces, known[name].pieces if name in known else (), strict=False)
    return next((count for count, (ours, theirs) in enumerate([*pairs, (0, 1)]) if ours != theirs), 0)


def _place(root: Path, name: str) -> Path:
    """The path, which may be a link itself, though none may lead to it."""
    folder = name.rpartition("/")[0]
    if folder and inside(root, folder, "file").resolve() != root.resolve() / folder:
        raise CumulusError(f"{root / name} lies behind a link.")
    return root / name


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    with suppress(FileNotFoundError, NotADirectoryError):
        path.unlink()


def _write(path: Path, entry: PackedFile, shared: int, shelf: Shelf) -> None:
    """A file that has grown is written where it is, so that TensorBoard and `tail -f` read on."""
    if not shared:
        _remove(path)
    with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, 0o600), "wb") as target:
        target.seek(sum(piece.size for piece in entry.pieces[:shared]))
        for piece in entry.pieces[shared:]:
            with (shelf.blobs / piece.blob).open("rb") as source:
                source.seek(piece.start)
                if _copy(source, piece.size, target) != (piece.size, piece.digest):
                    raise CumulusError(f"{path} was damaged on its way, or on the pool's head.")
        target.truncate()
    path.chmod(stat.S_IMODE(entry.mode) & 0o777)
