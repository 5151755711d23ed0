"""The keys of a config file or a command, and which of them have been read."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cumulus.errors import InputError, suggest
from cumulus.text.documents import json_documents, yaml_documents
from cumulus.text.user_files import read_user_text
from cumulus_predictor.kinds.readers import read_count, read_flag

_LARGEST_COUNT = 2**40
_OFF = ("false", "no", "none", "null", "off", "0", "0.0", "[]", "{}")


@dataclass(frozen=True)
class KeyEntry:
    """One key. It is false if it was left out or left empty."""

    name: str
    value: Any = None
    origin: str = ""

    def __bool__(self) -> bool:
        return self.value is not None

    @property
    def source(self) -> str:
        return f"{self.name} in {self.origin}" if self else f"the default of {self.name}"

    @property
    def label(self) -> str:
        """What an error calls it."""
        return f"{self.origin}: {self.name}" if self.origin else self.name

    @property
    def is_on(self) -> bool:
        """For a key of any type."""
        return bool(self) and self.word() not in _OFF

    def word(self, default: str = "") -> str:
        return str(self.value).strip().lower() if self else default

    def flag(self, default: bool = False) -> bool:
        return read_flag(self.label, self.value) if self else default

    def count(self, default: int) -> int:
        return read_count(self.label, self.value, _LARGEST_COUNT) if self else default

    def choice(self, choices: str, default: str) -> str:
        if (word := self.word(default).removesuffix(".0")) not in choices.split():
            raise InputError(self.label, self.value, "is not known", suggest(word, choices.split()))
        return word


class Keys:
    def __init__(self, values: Mapping[Any, Any], origin: str, prefix: str = "") -> None:
        self._entries: dict[str, KeyEntry] = {}
        self._read: set[str] = set()
        self._prefix = prefix
        self.override(values, origin)

    @classmethod
    def from_file(cls, path: Path) -> "Keys":
        text = read_user_text(path)
        documents = list(json_documents(text, path) if path.suffix.lower() == ".json" else yaml_documents(text, path))
        if len(documents) != 1 or not isinstance(documents[0], dict):
            fix = "Give a file of `name: value` lines. A list of workloads goes after --from."
            raise InputError("file", str(path), "is not one set of settings", fix)
        return cls(documents[0], path.name)

    @classmethod
    def from_entry(cls, entry: KeyEntry) -> "Keys":
        """The keys that stand under another."""
        if entry and not isinstance(entry.value, dict):
            raise InputError(
                entry.label, entry.value, "is not a set of settings", "Indent `name: value` lines under it."
            )
        return cls(entry.value or {}, entry.origin, f"{entry.name}.")

    def override(self, values: Mapping[Any, Any], origin: str) -> None:
        for key, value in values.items():
            self._entries[str(key)] = KeyEntry(f"{self._prefix}{key}", None if value == "" else value, origin)

    def __contains__(self, name: str) -> bool:
        return name in self._entries

    def __getitem__(self, names: str) -> KeyEntry:
        """The first that is given of the names, which spaces part. All of them then count as read."""
        self._read.update(names.split())
        given = (entry for name in names.split() if (entry := self._entries.get(name)))
        return next(given, KeyEntry(self._prefix + names.split()[0]))

    def unread(self) -> Iterator[tuple[str, KeyEntry]]:
        """Those that nobody has asked for, and that are not switched off."""
        return ((name, entry) for name, entry in self._entries.items() if name not in self._read and entry.is_on)
