"""What a job has produced."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from cumulus.errors import InputError, suggest
from cumulus.storage.files import PARTIAL_SUFFIX, inside
from cumulus_scheduler.jobs.folder import JobFolder
from cumulus_scheduler.jobs.reports import JobStatus


@dataclass(frozen=True, repr=False)
class Results:
    """Iterating gives the names of the files; `str` gives the output and then those names."""

    job_id: str
    status: JobStatus
    output: str
    """What rank 0 printed, in all attempts."""
    files: dict[str, Path]
    """What the script wrote in its working folder, and its artifacts under `artifacts/`."""

    @classmethod
    def read(cls, folder: JobFolder, status: JobStatus) -> "Results":
        output = folder.log().read_bytes().decode(errors="replace") if folder.log().exists() else ""
        return cls(folder.run_id, status, output, result_files(folder))

    def __iter__(self) -> Iterator[str]:
        return iter(self.files)

    def __str__(self) -> str:
        listing = "".join(f"\n  {name}" for name in self.files)
        return f"{self.output.rstrip()}\n\nFiles:{listing}" if listing else self.output

    def __repr__(self) -> str:
        return f"Results(job_id={self.job_id!r}, status={self.status.value!r}, files={list(self.files)!r})"


def result_files(folder: JobFolder) -> dict[str, Path]:
    start = f"{folder.job().start_folder}/"
    changed = [(name, path) for name, path in _walk(folder.work) if not _is_same(path, folder.code / name)]
    written = {name.removeprefix(start): path for name, path in changed}
    if len(written) < len(changed):  # A name stands both in the working folder and in the project's root.
        written = dict(changed)
    return {**{f"artifacts/{name}": path for name, path in _walk(folder.artifacts)}, **written}


def result_path(folder: JobFolder, file: "str | os.PathLike[str]") -> Path:
    """A file or folder in the working folder, the project's root or the script's folder, or among the artifacts."""
    name = os.fspath(file)
    job = folder.job()
    start = folder.work / job.start_folder
    for root, relative in [
        (start, name),
        (folder.work, name),
        (start / Path(job.spec.script or "").parent, name),
        (folder.artifacts, name),
        (folder.artifacts, name.removeprefix("artifacts/")),
    ]:
        if (path := inside(root, relative, "file")).exists():
            return path
    names = list(result_files(folder))
    fix = suggest(name, names) if names else "The job has written no files."
    raise InputError("file", name, f"is not among the results of {folder.run_id}", fix)


def _walk(root: Path) -> Iterator[tuple[str, Path]]:
    for path in sorted(root.rglob("*")):
        relative = path.relative_to(root)
        is_ours = path.is_file() and root.resolve() in path.resolve().parents
        if is_ours and "__pycache__" not in relative.parts and path.suffix != PARTIAL_SUFFIX:
            yield relative.as_posix(), path


def _is_same(copy: Path, original: Path) -> bool:
    if not original.is_file():
        return False
    ours, theirs = copy.stat(), original.stat()
    return (ours.st_size, ours.st_mtime_ns) == (theirs.st_size, theirs.st_mtime_ns)
