"""How much of a run MLflow has received. Asking does not load MLflow."""

from dataclasses import asdict, dataclass, field
from pathlib import Path

from cumulus.storage.files import read_as, sync_folder, write_record
from cumulus.storage.run_folder import RunFolder
from cumulus.tracking.events import Cursor, read_events

FORMAT_VERSION = 1


@dataclass
class Shipped:
    """Saved after each batch. A batch that is sent twice does no harm: MLflow ignores a point that it has."""

    mlflow_run_id: str | None = None
    cursor: Cursor = field(default_factory=dict)
    params: dict[str, str] = field(default_factory=dict)
    """A digest of each value sent."""
    last_steps: dict[str, list[int]] = field(default_factory=dict)
    """For each metric, the attempt and step of its last point."""
    peaks: dict[str, float] = field(default_factory=dict)
    """The predicted and the measured VRAM."""
    moments: list[str] = field(default_factory=list)
    files: dict[str, list[int]] = field(default_factory=dict)
    """The size and modification time of each file sent."""
    announced: list[str] = field(default_factory=list)
    files_due: bool = False
    plot_due: bool = False

    @classmethod
    def load(cls, folder: RunFolder) -> "Shipped":
        return read_as(cls, folder.shipped, FORMAT_VERSION) or cls()

    def save(self, folder: RunFolder) -> None:
        write_record(folder.shipped, asdict(self), FORMAT_VERSION)


def has_news(folder: RunFolder) -> bool:
    progress = Shipped.load(folder)
    return progress.files_due or bool(progress.announced) or any(read_events(folder, progress.cursor))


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
