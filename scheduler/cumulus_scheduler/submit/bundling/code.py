"""The snapshot of a script and of the local files that it needs."""

import hashlib
import os
import shutil
import stat
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from cumulus.errors import InputError, suggest
from cumulus.storage.files import expand_home
from cumulus.units import format_size
from cumulus_scheduler.environments.selection import Patterns, is_secret, walk
from cumulus_scheduler.submit.bundling.discovery import Discovery

_LARGEST_LISTED = 5
_BLOCK_BYTES = 2**20


@dataclass(frozen=True, kw_only=True)
class Bundle:
    """The files of a job's working folder, and where each comes from."""

    root: Path
    """The script's folder, or the one above it that also holds what the code reaches through `__file__`."""
    script: Path
    sources: Mapping[Path, Path]
    """For each path in the working folder, the file to copy."""
    folders: tuple[Path, ...]
    """Folders that the script expects to write into. They start empty."""
    size_bytes: int
    left_out: Mapping[str, str]
    """What was found or asked for and does not travel, with the reason."""

    @property
    def files(self) -> tuple[Path, ...]:
        return tuple(self.sources)

    def digest(self) -> str:
        """The same for the same names and contents, wherever and whenever they were written."""
        whole = hashlib.sha256(os.fsencode(self.script) + b"\0")
        for name, source in self.sources.items():
            content = hashlib.sha256()
            with source.open("rb") as stream:
                while block := stream.read(_BLOCK_BYTES):
                    content.update(block)
            whole.update(os.fsencode(name) + b"\0" + content.digest())
        return whole.hexdigest()

    def copy_to(self, folder: Path) -> None:
        """Links become files, so that later edits cannot reach the job. Times and modes are kept."""
        for name in {*self.folders, *(file.parent for file in self.sources)}:
            (folder / name).mkdir(parents=True, exist_ok=True)
        for name, source in self.sources.items():
            shutil.copy2(source, folder / name)


def collect(
    script: Path,
    *,
    include: Sequence[str] = (),
    exclude: Sequence[str] = (),
    args: Sequence[str] = (),
    limit_bytes: int,
) -> Bundle:
    """Find what a script from `find_script` needs when run with `args`, without running it. `exclude` always wins."""
    included, excluded = Patterns("include_patterns", include), Patterns("exclude_patterns", exclude)
    found = Discovery(script, lambda file: excluded.matches(os.path.relpath(file, script.parent)))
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
        try:
            status = file.stat()
            if file != script and is_excluded(name, from_script):
                left_out[str(name)] = "matches exclude_patterns"
            elif not stat.S_ISREG(status.st_mode):
                left_out[str(name)] = "is not a regular file"
            elif not os.access(file, os.R_OK):
                left_out[str(name)] = "cannot be read (Permission denied)"
            elif is_secret(file, status.st_size) and not (file in found.in_arguments or named.matches(from_script)):
                left_out[str(name)] = "looks like a secret; name it in include_patterns to send it"
            else:
                sources[name], sizes[name] = file, status.st_size
        except OSError as error:
            left_out[str(name)] = f"cannot be read ({error.strerror})"
    if sum(sizes.values()) > limit_bytes:
        raise _too_large(script, sizes, limit_bytes)
    return Bundle(
        root=root,
        script=script.relative_to(root),
        sources=sources,
        folders=tuple(Path(name) for name in sorted(found.folders) if Path(name) not in sources),
        size_bytes=sum(sizes.values()),
        left_out={name: why for name, why in sorted({**found.notes, **left_out}.items()) if Path(name) not in sources},
    )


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
    if path.suffix in (".sh", ".bash", ".sbatch", ".slurm"):
        fix = "Submit the Python file that it runs, with `env` for its variables."
        raise InputError("script", str(script), "is a shell script", fix)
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


def _too_large(script: Path, sizes: Mapping[Path, int], limit_bytes: int) -> InputError:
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
    fix = "Leave them out with exclude_patterns and read them by an absolute path, or raise the limit in the settings."
    return InputError("script", str(script), problem, fix)
