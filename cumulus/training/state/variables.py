"""The counters, sums and short lists that a training loop keeps in variables and attributes."""

from collections import defaultdict
from collections.abc import Mapping, MutableMapping
from typing import Any

import torch

from cumulus.training.data.randomness import Generators, is_generator
from cumulus.training.state import plain
from cumulus.training.state.outline import outline

_LARGEST_BYTES = 16 * 2**20
"""A larger value is kept only if its variable was there before training. Otherwise it is such as a step's output."""
_LONGEST = 2**20
_OF_EVERY_MODULE = frozenset(vars(torch.nn.Module()))


class Variables:
    """Only what training has changed is kept: the script sets the rest again, and it may suit one process only.

    A namespace is such as an object's attributes, and has the same name in every attempt.
    """

    def __init__(self, *, text: bool = False) -> None:
        """Without `text` strings are left out, for namespaces where they are mostly the paths of this attempt."""
        self._text = text
        self._first: dict[str, dict[str, int]] = {}
        self._restored: defaultdict[str, set[str]] = defaultdict(set)

    def note(self, namespaces: Mapping[str, Mapping[str, Any]]) -> None:
        """Take how those that are new look before training."""
        for place, values in namespaces.items():
            if place not in self._first:
                self._first[place] = {
                    name: outline(value) for name, value in values.items() if self._is_kept(name, value)
                }

    def capture(self, namespaces: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
        self.note(namespaces)
        return {
            place: {
                "values": self._changed(place, values),
                "generators": _generators(values).capture_own(),
            }
            for place, values in namespaces.items()
        }

    def unsaved(self, namespaces: Mapping[str, Mapping[str, Any]]) -> list[str]:
        """The variables that could have been saved before training, and now hold what cannot, such as a model."""
        return [
            name
            for place, values in namespaces.items()
            for name, first in self._first.get(place, {}).items()
            if (isinstance(value := values.get(name), torch.nn.Module) or isinstance(value, list | tuple | dict))
            and not (self._is_kept(name, value) and plain.is_plain(value))
            and first != outline(value)
        ]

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
            if self._is_kept(name, value)
            and (name in restored or first.get(name) != outline(value))
            and plain.is_plain(value)
            and (name in first or plain.size_bytes(value) <= _LARGEST_BYTES)
        }

    def _is_kept(self, name: str, value: Any) -> bool:
        """A quick first look."""
        if name in _OF_EVERY_MODULE:
            return False
        if isinstance(value, list | tuple | dict):
            return len(value) <= _LONGEST
        return self._text if isinstance(value, str) else plain.is_plain(value)


def _generators(values: Mapping[str, Any]) -> Generators:
    return Generators({f".{name}": value for name, value in values.items() if is_generator(value)})
