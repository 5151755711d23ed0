"""How much of a run MLflow has received. Asking does not load MLflow."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from cumulus.storage.files import read_as, sync_folder, write_record
from cumulus.storage.run_folder import RunFolder
from cumulus.tracking.ending import was_killed
from cumulus.tracking.events import Cursor, read_events

FORMAT_VERSION = 2


@dataclass
class Sent:
    """What one MLflow run has."""

    mlflow_run_id: str | None = None
    params: dict[str, str] = field(default_factory=dict)
    """A digest of each value sent."""
    last_steps: dict[str, list[Any]] = field(default_factory=dict)
    """For each metric, the source, the step and the value of its last point. Version 1 has no value."""
    files: dict[str, list[int]] = field(default_factory=dict)
    """The size and modification time of each file sent."""
    ended: list[Any] | None = None
    """The status, the time and the attempt with which its fit ended."""
    shown: list[Any] | None = None
    """The status that MLflow has, and its time."""


@dataclass
class Shipped(Sent):
    """Saved after each batch. A batch that is sent twice does no harm: MLflow ignores a point that it has."""

    cursor: Cursor = field(default_factory=dict)
    status: list[Any] | None = None
    """The latest, and its time."""
    peaks: dict[str, float] = field(default_factory=dict)
    """The predicted and the measured VRAM."""
    moments: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    announced: list[str] = field(default_factory=list)
    folders: dict[str, list[str]] = field(default_factory=dict)
    """For each that the script gave to MLflow, its fit's key and its place among the artifacts."""
    files_due: bool = False
    plot_due: bool = False
    only_fit: list[str] | None = None
    is_parent: bool = False
    children: dict[str, Sent] = field(default_factory=dict)
    """By the keys of their fits."""

    @classmethod
    def load(cls, folder: RunFolder) -> "Shipped":
        def build(**record: Any) -> Shipped:
            children = {key: Sent(**child) for key, child in record.pop("children", {}).items()}
            return cls(**record, children=children)

        return read_as(build, folder.shipped, FORMAT_VERSION) or cls()

    def save(self, folder: RunFolder) -> None:
        write_record(folder.shipped, asdict(self), FORMAT_VERSION)


def has_news(folder: RunFolder) -> bool:
    progress = Shipped.load(folder)
    is_unsent = progress.files_due or bool(progress.announced)
    return is_unsent or any(read_events(folder, progress.cursor)) or was_killed(folder)


def mark_as_new(folder: RunFolder) -> None:
    """Say that no MLflow has this run yet, which saves a search that grows with the number of runs there."""
    _mark(folder).touch()


def take_new_mark(folder: RunFolder) -> bool:
    """True once at most, since whoever asks is about to make the run."""
    if not _mark(folder).exists():
        return False
    _mark(folder).unlink()
    sync_folder(folder.path)
    return True


def _mark(folder: RunFolder) -> Path:
    return folder.shipped.with_name("never-shipped")
