"""Hyperparameters as flat names and values, so that MLflow can sort and compare runs by each."""

import dataclasses
import enum
import inspect
import re
from argparse import Namespace
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

_TARGET = "_target_"
"""Hydra's name for what is called. Other names with an underscore in front are private."""
_ADDRESS = re.compile(r" at 0x[0-9a-f]+")
_DEEPEST = 12


def flattened(values: object) -> dict[str, object]:
    """`{"optimizer": partial(Adam, lr=0.1)}` gives `optimizer/_target_` and `optimizer/lr`.

    It opens mappings, namespaces, dataclasses, OmegaConf's containers, partials, and lists that hold any of these.
    Equal settings give equal values in every process.
    """
    return dict(_leaves(values, (), ())) if _parts(values) else {}


def _leaves(value: object, path: tuple[str, ...], parents: tuple[object, ...]) -> Iterator[tuple[str, object]]:
    if len(path) > _DEEPEST or any(value is parent for parent in parents):
        return
    if not (parts := _parts(value)):
        yield "/".join(path), _plain(value)
    for name, part in parts.items():
        if name == _TARGET or not name.startswith("_"):
            yield from _leaves(part, (*path, name), (*parents, value))


def _parts(value: Any) -> dict[str, object]:
    if isinstance(value, partial):
        return {_TARGET: value.func, **({"args": value.args} if value.args else {}), **value.keywords}
    if isinstance(value, Namespace | SimpleNamespace):
        return vars(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        # A field that is kept out of the repr is often a secret.
        return {item.name: getattr(value, item.name, None) for item in dataclasses.fields(value) if item.repr}
    if isinstance(value, Mapping):
        return {str(name): _item(value, name) for name in value}
    if _is_list(value):
        items = {str(index): _item(value, index) for index in range(len(value))}
        return items if any(not _is_list(item) and _parts(item) for item in items.values()) else {}
    return {}


def _item(container: Any, key: object) -> object:
    try:
        return container[key]
    except Exception:  # OmegaConf raises for a value that is missing or cannot be resolved, and writes it so.
        return "???"


def _is_list(value: object) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, str | bytes | range)


def _plain(value: Any) -> object:
    if isinstance(value, enum.Enum):
        return value.value if isinstance(value, str) else value.name
    if isinstance(value, str | int | float | None):
        return value
    if inspect.isclass(value) or inspect.isroutine(value):
        module = getattr(value, "__module__", None)
        return value.__qualname__ if module in (None, "__main__", "__mp_main__") else f"{module}.{value.__qualname__}"
    if isinstance(value, set | frozenset):
        return sorted(map(_plain, value), key=str)
    if _is_list(value) and not isinstance(value, list | tuple):
        return [_plain(_item(value, index)) for index in range(len(value))]
    return _ADDRESS.sub("", str(value))
