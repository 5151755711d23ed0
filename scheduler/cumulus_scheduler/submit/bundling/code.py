"""The snapshot of a script and of the local files that it needs."""

import hashlib
import os
import shutil
import stat
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from cumulus.errors import InputError, suggest
from cumulus.storage.files import expand_home
from cumulus.units import format_size
from cumulus_scheduler.environments.selection import Patterns, is_secret, walk
from cumulus_scheduler.submit.bundling.discovery import Discovery

EXCLUDED = "matches exclude_patterns"
_LARGEST_LISTED = 5
_BLOCK_BYTES = 2**20


@dataclass(frozen=True, kw_only=True)
class Bundle:
    """The files of a job's working folder, and where each comes from."""

    root: Path
    """The script's folder, or the one above it that also holds what the code reaches through `__file__`."""
    script: Path | None
    """From `start`."""
    start: Path = Path()
    """The folder that the job runs in."""
    sources: Mapping[Path, Path]
    """For each path in the working folder, the file to copy."""
    folders: tuple[Path, ...]
    """Folders that the script expects to write into. They start empty."""
    size_bytes: int
    left_out: Mapping[str, str]
    """What was found or asked for and does not travel, with the reason."""

    links: Mapping[Path, Path] = field(default_factory=dict)
    """Data that stays where it is."""
    is_project: bool = False
    needs_own_folder: bool = False
    """Whether the script names something by a path from its own folder, and so must run there."""

    @property
    def files(self) -> tuple[Path, ...]:
        return tuple(self.sources)

    def digest(self) -> str:
        """The same for the same names and contents, wherever and whenever they were written."""
        whole = hashlib.sha256(os.fsencode(self.start / (self.script or "")) + b"\0")
        for name, target in self.links.items():
            whole.update(os.fsencode(f"{name}\0{target}\0"))
        for name, source in self.sources.items():
            content = hashlib.sha256()
            with source.open("rb") as stream:
                while block := stream.read(_BLOCK_BYTES):
                    content.update(block)
            whole.update(os.fsencode(name) + b"\0" + content.digest())
        return whole.hexdigest()

    def copy_to(self, folder: Path) -> None:
        """The user's links become files, so that later edits cannot reach the job. Times and modes are kept."""
        for name in {self.start, *self.folders, *(file.parent for file in (*self.sources, *self.links))}:
            (folder / name).mkdir(parents=True, exist_ok=True)
        for name, source in self.sources.items():
            shutil.copy2(source, folder / name)
        for name, target in self.links.items():
            (folder / name).symlink_to(target)


def collect(
    script: Path,
    *,
    include: Sequence[str] = (),
    exclude: Sequence[str] = (),
    args: Sequence[str] = (),
    data: Sequence[Path] = (),
    cwd: Path | None = None,
    limit_bytes: int,
) -> Bundle:
    """Find what a script from `find_script` needs when run with `args`, without running it. `exclude` always wins."""
    cwd = cwd or Path.cwd()
    included, excluded = Patterns("include_patterns", include), Patterns("exclude_patterns", exclude)
    found = Discovery(script, lambda file: excluded.matches(os.path.relpath(file, script.parent)), cwd)
    found.add_arguments(args)
    found.finish()
    left_out = _add_included(found, included, script.parent)
    found.finish()

    def is_excluded(*names: "str | Path") -> bool:
        return any(excluded.matches(str(name)) for name in names)

    kept = [file for file in found.placed if not is_excluded(os.path.relpath(file, script.parent))]
    root = Path(os.path.commonpath([script.parent, *(file.parent for file in kept)]))
    candidates = {Path(name): file for name, file in found.relative.items()}
    candidates |= {Path(os.path.relpath(file, root)): file for file in found.placed}

    named = included.naming_secrets()
    sources, sizes = {}, {}
    for name, file in sorted(candidates.items()):
        from_script = os.path.relpath(file, script.parent)
        if is_within(file, data):
            continue
        if file != script and is_excluded(name, from_script):
            left_out[str(name)] = EXCLUDED
        elif isinstance(size := size_or_obstacle(file, file in found.in_arguments or named.matches(from_script)), str):
            left_out[str(name)] = size
        else:
            sources[name], sizes[name] = file, size
    if sum(sizes.values()) > limit_bytes:
        raise too_large("script", script, sizes, limit_bytes)
    links = {}
    for path in data:
        bases = (base for base in (cwd, root) if base in path.parents)
        links.update({path.relative_to(base): path for base in bases})
    return Bundle(
        root=root,
        script=script.relative_to(root),
        sources=sources,
        folders=tuple(
            Path(name)
            for name in sorted(found.folders)
            if Path(name) not in sources and not is_within(Path(name), links)
        ),
        links=links,
        needs_own_folder=found.searches_beside or any(file != cwd / name for name, file in found.relative.items()),
        size_bytes=sum(sizes.values()),
        left_out={name: why for name, why in sorted({**found.notes, **left_out}.items()) if Path(name) not in sources},
    )


def stored_bundle(code: Path) -> Bundle:
    """What `copy_to` has put there."""
    paths = {path.relative_to(code): path for path in sorted(code.rglob("*"))}
    links = {name: path.readlink() for name, path in paths.items() if path.is_symlink()}
    own = {name: path for name, path in paths.items() if not is_within(name, links)}
    sources = {name: path for name, path in own.items() if path.is_file()}
    size_bytes = sum(path.stat().st_size for path in sources.values())
    folders = tuple(own.keys() - sources.keys())
    return Bundle(
        root=code, script=None, sources=sources, folders=folders, size_bytes=size_bytes, left_out={}, links=links
    )


def is_within(path: Path, others: Iterable[Path]) -> bool:
    return any(path.is_relative_to(other) for other in others)


def size_or_obstacle(file: Path, is_named: bool) -> int | str:
    """A secret travels only if the user has named it."""
    try:
        status = file.stat()
        if not stat.S_ISREG(status.st_mode):
            return "is not a regular file"
        if not os.access(file, os.R_OK):
            return "cannot be read (Permission denied)"
        if not is_named and is_secret(file, status.st_size):
            return "looks like a secret; name it in include_patterns to send it"
    except OSError as error:
        return f"cannot be read ({error.strerror})"
    return status.st_size


def find_script(script: str | Path) -> Path:
    path = Path(os.path.normpath(expand_home(script).absolute()))
    if os.path.isdir(path):  # noqa: PTH112 - Path's own tests raise on a name that is too long.
        raise InputError("script", str(script), "is a folder", "Name the Python file to run. What it needs goes along.")
    if not os.path.isfile(path):  # noqa: PTH113
        neighbours = [file.name for file in path.parent.glob("*.py")]
        fix = suggest(path.name, neighbours) if neighbours else f"Give the path of a Python file, from {Path.cwd()}."
        raise InputError("script", str(script), "is not a file", fix)
    if path.suffix == ".ipynb":  # JSON can pass for Python that does nothing.
        raise InputError("script", str(script), "is a notebook", "Convert it with `jupyter nbconvert --to script`.")
    return path


def _add_included(found: Discovery, included: Patterns, folder: Path) -> dict[str, str]:
    """Returns the patterns that matched nothing, which is worth showing but is no error."""
    if not included.lines:
        return {}
    names = [name for file in walk(folder) if included.matches(name := str(file.relative_to(folder)))]
    for name in names:
        found.add(folder / name)
        found.relative.setdefault(name, folder / name)
    singles = {line: Patterns("include_patterns", [line]) for line in included.lines if not line.startswith("!")}
    idle = [line for line, pattern in singles.items() if not any(map(pattern.matches, names))]
    return dict.fromkeys(idle, f"matches no file in {folder}")


def too_large(what: str, path: Path, sizes: Mapping[Path, int], limit_bytes: int) -> InputError:
    folders: Counter[str] = Counter()
    for name, size in sizes.items():
        if len(name.parts) > 1:
            folders[name.parts[0]] += size
    largest = ", ".join(f"{name} ({format_size(size)})" for name, size in Counter(sizes).most_common(_LARGEST_LISTED))
    where = "".join(f"; {name}/ holds {format_size(size)}" for name, size in folders.most_common(1))
    problem = (
        f"needs {format_size(sum(sizes.values()))} of files, above the limit of {format_size(limit_bytes)}. "
        f"The largest are {largest}{where}"
    )
    fix = "Use them in place with the option data, leave them out with exclude_patterns, or raise code_size_limit."
    return InputError(what, str(path), problem, fix)
