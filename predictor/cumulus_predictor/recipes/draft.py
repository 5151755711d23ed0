"""A recipe while it is being read."""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from importlib import metadata
from pathlib import Path
from typing import Any, NoReturn

from cumulus.errors import CumulusError, InputError
from cumulus_predictor.kinds.workload import SETTINGS
from cumulus_predictor.recipes.gaps import UNKNOWN, Effect, Gap
from cumulus_predictor.recipes.keys import KeyEntry, Keys


@dataclass
class RecipeDraft:
    command: Sequence[str]
    """What runs it. A submitted job gives none, since its messages reach MLflow and its flags may hold a token."""
    folders: Sequence[Path]
    """Where a relative path is looked for."""
    runs_here: bool = True
    """Whether the packages and the Accelerate defaults of this process are the job's."""
    values: dict[str, Any] = field(default_factory=dict)
    sources: dict[str, str] = field(default_factory=dict)
    gaps: list[Gap] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    files: list[Path] = field(default_factory=list)
    config: Mapping[str, Any] = field(default_factory=dict)
    """The model's, or that of its language model."""
    evaluation: KeyEntry | None = None
    """The size of its batches, if the job evaluates."""

    def set(self, setting: str, value: Any, source: KeyEntry | str) -> None:
        label = source.label if isinstance(source, KeyEntry) else setting
        self.values[setting] = SETTINGS[setting].read(label, value)
        self.sources[setting] = source.source if isinstance(source, KeyEntry) else source

    def copy(self, setting: str, entry: KeyEntry, default: Any = None) -> None:
        if entry or default is not None:
            self.set(setting, entry.value if entry else default, entry)

    def shard(self, sharding: str, source: KeyEntry) -> None:
        """In place of whatever an earlier file said."""
        for setting in ("offload", "zero_bucket_size"):
            self.values.pop(setting, None)
            self.sources.pop(setting, None)
        self.set("sharding", sharding, source)

    def leave_out(self, what: KeyEntry | str, effect: Effect) -> None:
        self.gaps.append(Gap(what.source if isinstance(what, KeyEntry) else what, effect))

    def leave_out_rest(self, keys: Keys, harmless: str, effects: Mapping[Effect, str]) -> None:
        """Every key that has not been read, unless it is harmless. Names are parted by spaces, and may have a `*`."""
        for name, entry in keys.unread():
            effect = next((effect for effect, patterns in effects.items() if _is_among(name, patterns)), None)
            if effect or not _is_among(name, harmless):
                self.leave_out(entry, effect or UNKNOWN)

    def refuse(self, what: str) -> NoReturn:
        raise CumulusError(f"Only a rehearsal can size {what}. Run `{self.rehearsal()}`.")

    def rehearsal(self, gpu_count: int = 1) -> str:
        if not self.command:
            return "cumulus submit --rehearse ..."
        count = ["--gpu-count", str(gpu_count)] if gpu_count > 1 else []
        return shlex.join(["cumulus", "rehearse", *count, "--", *self.command])

    def find(self, name: object) -> Path | None:
        try:
            return next(filter(Path.exists, (folder / Path(str(name)).expanduser() for folder in self.folders)), None)
        except (OSError, RuntimeError, ValueError):
            return None

    def open(self, entry: KeyEntry) -> Keys:
        """The file that the key names, or the settings that stand under it."""
        if not isinstance(entry.value, str):
            return Keys.from_entry(entry)
        if (path := self.find(entry.value)) is None:
            raise InputError(entry.label, entry.value, "does not exist", "Start in the folder that the job runs in.")
        self.files.append(path)
        return Keys.from_file(path)

    def installed(self, package: str) -> str | None:
        """Its version, if the job would use it."""
        try:
            return metadata.version(package) if self.runs_here else None
        except metadata.PackageNotFoundError:
            return None


def _is_among(name: str, patterns: str) -> bool:
    return any(fnmatchcase(name, pattern) if "*" in pattern else name == pattern for pattern in patterns.split())
