"""The counters, sums and short lists that a training loop keeps in variables and attributes."""

from collections import defaultdict
from collections.abc import Mapping, MutableMapping
from typing import Any

from cumulus.training.data.randomness import Generators, is_generator
from cumulus.training.state import plain
from cumulus.training.state.outline import outline

_LARGEST_BYTES = 16 * 2**20
_LONGEST = 2**20


class Variables:
    """Only what training has changed is kept: the script sets the rest again, and it may suit one process only.

    A namespace is such as an object's attributes, and has the same name in every attempt.
    """

    def __init__(self) -> None:
        self._first: dict[str, dict[str, int]] = {}
        self._restored: defaultdict[str, set[str]] = defaultdict(set)

    def note(self, namespaces: Mapping[str, Mapping[str, Any]]) -> None:
        """Take how those that are new look before training."""
        for place, values in namespaces.items():
            if place not in self._first:
                self._first[place] = {name: outline(value) for name, value in values.items() if _is_kept(value)}

    def capture(self, namespaces: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
        self.note(namespaces)
        return {
            place: {
                "values": self._changed(place, values),
                "generators": _generators(values).capture_own(),
            }
            for place, values in namespaces.items()
        }

    def restore(self, namespaces: Mapping[str, MutableMapping[str, Any]], saved: Mapping[str, Any]) -> list[str]:
        """Returns the flags that are not what they were. They stay so, since a flag often guards some setting up."""
        self.note(namespaces)
        flags = []
        for place in sorted(namespaces.keys() & saved.keys()):
            values = namespaces[place]
            for name, value in saved[place]["values"].items():
                if not isinstance(value, bool):
                    values[name] = plain.merged(values.get(name), value)
                    self._restored[place].add(name)
                elif values.get(name) is (not value):
                    flags.append(name)
            _generators(values).restore(saved[place]["generators"])
        return flags

    def _changed(self, place: str, values: Mapping[str, Any]) -> dict[str, Any]:
        first, restored = self._first[place], self._restored[place]
        return {
            name: plain.detached(value)
            for name, value in values.items()
            if _is_kept(value)
            and (name in restored or first.get(name) != outline(value))
            and plain.is_plain(value)
            and plain.size_bytes(value) <= _LARGEST_BYTES
        }


def _is_kept(value: Any) -> bool:
    """A quick first look. Text is left out, since it is mostly names and paths of this attempt."""
    if isinstance(value, list | tuple | dict):
        return len(value) <= _LONGEST
    return not isinstance(value, str) and plain.is_plain(value)


def _generators(values: Mapping[str, Any]) -> Generators:
    return Generators({f".{name}": value for name, value in values.items() if is_generator(value)})
