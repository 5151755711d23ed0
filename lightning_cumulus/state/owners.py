"""Which plain attributes of one object are saved. That depends on the kind of object."""

import inspect
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from types import CodeType
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader, Dataset, Sampler
from torchmetrics import Metric, MetricCollection

from cumulus.training.state import plain
from cumulus.training.state.outline import is_dense, is_library, outline

MOST_BYTES = 32 * 2**20
"""For each attribute of the module or a callback, and for those of all submodules together."""
_STATE = ".state_dict()"
_EPOCH_END_HOOKS = ("on_train_epoch_end", "on_validation_epoch_end")


class Owner:
    """An object whose attributes are compared with what they were when this was made. None is put back."""

    def __init__(self, owner: object, ignored: Collection[str]) -> None:
        self.owner, self._ignored = owner, ignored
        self._initial = {name: (outline(value), _version(value)) for name, value in self.items().items()}

    def items(self) -> dict[str, Any]:
        items = list(vars(self.owner).items())  # DDP leaves methods there.
        return {name: value for name, value in items if name not in self._ignored and not inspect.ismethod(value)}

    def capture(self) -> dict[str, Any]:
        items = self.items()
        marks = {name: (outline(value), _version(value)) for name, value in items.items()}
        changed = [name for name, mark in marks.items() if mark != self._initial.get(name)]
        values = {name: plain.detached(items[name]) for name in self._choose(items, changed)}
        compared = [name for name in items if name in changed or self._is_always_compared(name)]
        return {"values": values, "others": {name: marks[name][0] for name in compared if name not in values}}

    def restore(self, state: dict[str, Any]) -> list[str]:
        """Returns the names of those that differ from what they were."""
        for name, value in state["values"].items():
            self._put(name, value)
        items = self.items()
        lost = [name for name in state["values"] if name not in items]
        return lost + [name for name, mark in state["others"].items() if outline(items.get(name)) != mark]

    def _choose(self, items: dict[str, Any], changed: list[str]) -> Iterable[str]:
        """Those to save."""
        return ()

    def _is_always_compared(self, name: str) -> bool:
        return False

    def _put(self, name: str, value: Any) -> None:
        vars(self.owner)[name] = plain.merged(vars(self.owner).get(name), value)


class Submodule(Owner):
    """Its attributes are a part of the computation, so all are put back. Or none is: one may stand for another."""

    def __init__(self, owner: torch.nn.Module, ignored: Collection[str]) -> None:
        self._module, self._structure = owner, _structure(owner)
        super().__init__(owner, ignored)

    def items(self) -> dict[str, Any]:
        # Each forward pass makes these again: its own outputs, and a pruned or normalised weight.
        sources = self._module._parameters
        return {
            name: value
            for name, value in super().items().items()
            if not (torch.is_tensor(value) and (value.grad_fn or f"{name}_orig" in sources or f"{name}_v" in sources))
        }

    def _choose(self, items: dict[str, Any], changed: list[str]) -> Iterable[str]:
        is_whole = changed and self._structure == _structure(self._module)
        return changed if is_whole and all(plain.is_plain(items[name]) for name in changed) else ()


class HookOwner(Owner):
    """The module or a callback. Puts back the tensors that it began with, objects that have a `state_dict`, and what
    its epoch-end hooks name. The rest may be meant for one process only, as a clock or a log of its own steps is.
    """

    def __init__(self, owner: object, ignored: Collection[str], saved_elsewhere: Iterable[object]) -> None:
        self._saved_elsewhere = {id(part): part for part in saved_elsewhere if part is not None}
        super().__init__(owner, ignored)
        items = self.items()
        self._arrays = {name for name, value in items.items() if _holds_arrays(value)}
        self._aggregates = {name: tree_leaves(items.get(name)) for name in _own_names(type(owner), _EPOCH_END_HOOKS)}

    def items(self) -> dict[str, Any]:
        items = {name: value for name, value in super().items().items() if id(value) not in self._saved_elsewhere}
        for name, value in list(items.items()):
            if _is_stateful(value):
                with suppress(Exception):  # It is the script's own, and need not work here.
                    items[name + _STATE] = value.state_dict()
                    del items[name]
        return items

    def _choose(self, items: dict[str, Any], changed: list[str]) -> Iterator[str]:
        for name, value in items.items():
            if name in self._arrays or name.endswith(_STATE):
                # An outline can miss a few changed rows.
                is_wanted = name in changed or is_dense(value)
            else:
                is_wanted = name in self._aggregates and _has_grown(value, self._aggregates[name])
            if is_wanted and plain.size_bytes(value) <= MOST_BYTES and plain.is_plain(value):
                yield name

    def _is_always_compared(self, name: str) -> bool:
        """A start hook's copy of the first weights never changes, but a resumed run's is one of later weights."""
        return name in self._arrays or name.endswith(_STATE)

    def _put(self, name: str, value: Any) -> None:
        if not name.endswith(_STATE):
            super()._put(name, value)
        elif _is_stateful(held := vars(self.owner).get(name.removesuffix(_STATE))):
            held.load_state_dict(value)  # type: ignore[union-attr]


def inherited_names(kind: type) -> set[str]:
    """The names in the code of a class's library bases. What those need, they save."""
    return _names_in([base for base in kind.__mro__ if is_library(base)], dir(kind)) - _own_names(kind, dir(kind))


def _own_names(kind: type, methods: Iterable[str]) -> set[str]:
    return _names_in([base for base in kind.__mro__ if not is_library(base)], methods)


def _names_in(bases: list[type], methods: Iterable[str]) -> set[str]:
    """The names in the code of those methods, and in that of the methods that they call."""
    names: set[str] = set()
    visited: set[str] = set()
    pending: list[str | CodeType] = [*methods]
    while pending:
        item = pending.pop()
        if isinstance(item, CodeType):
            names.update(item.co_names)
            pending += [*item.co_names, *(part for part in item.co_consts if isinstance(part, CodeType))]
        elif item not in visited:
            visited.add(item)
            found = (vars(base).get(item) for base in bases)
            functions = (method.fget if isinstance(method, property) else method for method in found)
            pending += [inspect.unwrap(method).__code__ for method in functions if inspect.isfunction(method)]
    return names


def _is_stateful(value: object) -> bool:
    """Metrics and what loads data are saved in their own ways."""
    kind = type(value)
    has_state = hasattr(kind, "state_dict") and hasattr(kind, "load_state_dict")
    return has_state and not isinstance(value, Metric | MetricCollection | DataLoader | Dataset | Sampler)


def _holds_arrays(value: Any) -> bool:
    """Whether it is an array or a tensor, or a list or dict of them."""
    if isinstance(value, list | tuple | dict):
        value = next(iter(value.values() if isinstance(value, dict) else value), None)
    return isinstance(value, torch.Tensor | np.ndarray)


def _has_grown(value: object, initial: list[Any]) -> bool:
    """Whether a number or a collection is no longer the one that the script set up."""
    if isinstance(value, bool | str | None):
        return False
    leaves = tree_leaves(value)
    return len(leaves) != len(initial) or any(new is not old for new, old in zip(leaves, initial, strict=True))


def _version(value: Any) -> int | None:
    """It counts a tensor's changes in place."""
    return value._version if is_dense(value) and not value.is_inference() else None


def _structure(module: torch.nn.Module) -> object:
    shapes = {name: getattr(value, "shape", None) for name, value in module._buffers.items()}
    return shapes, list(module._parameters), list(module._modules), len(module._forward_hooks)
