"""What a LightningModule keeps in plain attributes, such as a warm-up counter or the epoch's step outputs."""

from collections import defaultdict
from collections.abc import Callable
from types import MethodType
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

_LARGEST_VALUE_BYTES = 32 * 2**20
_LARGEST_CONSTANT_ITEMS = 10_000
_LEAF_TYPES = (torch.Tensor, np.ndarray, np.generic, int, float, str, type(None))


class ModuleAttributes:
    """Saves the numbers, tensors, lists and dicts that have changed since this object was made.

    Flags and other objects are not put back: a flag often stands for work that a new process has to do again.
    """

    def __init__(self, module: torch.nn.Module, bare: torch.nn.Module) -> None:
        """`bare` is a new LightningModule, whose attributes are Lightning's and not the script's."""
        self._module, self._ignored = module, {*vars(bare), "_hparams", "_hparams_initial"}
        # What is long from the start is a vocabulary or the like, and looking through it would slow every save.
        sizes = {name: len(value) for name, value in self._items().items() if isinstance(value, list | tuple | dict)}
        self._ignored |= {name for name, size in sizes.items() if size > _LARGEST_CONSTANT_ITEMS}
        self._initial = {name: tree_leaves(value) for name, value in self._items().items()}

    def capture(self) -> dict[str, Any]:
        values, flags = {}, {}
        lost: list[str] = []
        built: list[str] = []
        for name, value in self._items().items():
            leaves, initial = tree_leaves(value), self._initial.get(name, [None])
            is_same = len(leaves) == len(initial) and all(map(_is_same, leaves, initial))
            if isinstance(value, torch.Tensor | np.ndarray) and _is_plain(value):  # It may have changed in place.
                values[name] = _copied(value)
            elif is_same or isinstance(value, str | MethodType | None):  # DDP leaves methods there.
                continue
            elif isinstance(value, bool):
                flags[name] = value
            elif _is_plain(value):
                values[name] = _copied(value)
            else:
                (lost if isinstance(value, list | dict) else built).append(name)
        return {"values": values, "flags": flags, "lost": lost, "built": built}

    def restore(self, state: dict[str, Any], differs: Callable[[str], None]) -> None:
        current = vars(self._module)
        missing = [name for name in state["built"] if current.get(name) is None]
        anew = [*state["lost"], *missing, *(name for name, flag in state["flags"].items() if current.get(name) != flag)]
        for name, value in state["values"].items():
            held = current.get(name)  # Something else may hold it too, so it stays the same object if it can.
            if isinstance(held, list) and isinstance(value, list):
                held[:] = value
            elif isinstance(held, dict) and isinstance(value, dict):
                held.clear()
                held.update(value)
            elif missing:  # A count of zero may be what has the script build the missing object.
                anew.append(name)
            elif not _is_equal_array(held, value):
                current[name] = value
        if anew:
            differs(f"the module's {', '.join(sorted(anew))} could not be put back (use `on_save_checkpoint`)")

    def _items(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self._module).items() if name not in self._ignored}


def _is_same(leaf: object, other: object) -> bool:
    return leaf is other or (type(leaf) is type(other) and isinstance(leaf, int | float | str) and leaf == other)


def _is_equal_array(held: Any, value: Any) -> bool:
    if type(held) is not type(value) or not isinstance(value, torch.Tensor | np.ndarray):
        return False
    return bool(torch.equal(held.cpu(), value.cpu()) if torch.is_tensor(value) else np.array_equal(held, value))


def _is_plain(value: Any) -> bool:
    def is_plain_part(part: Any) -> bool:
        if type(part) in (dict, defaultdict):
            return all(isinstance(key, int | str) and is_plain_part(item) for key, item in part.items())
        if type(part) in (list, tuple):
            return all(map(is_plain_part, part))
        if isinstance(part, torch.Tensor):  # One that an optimizer trains must stay the object that it knows.
            is_trained = part.is_leaf and part.requires_grad
            return type(part) is torch.Tensor and part.layout == torch.strided and not (is_trained or part.is_meta)
        return isinstance(part, _LEAF_TYPES) and getattr(part, "dtype", None) != np.dtype(object)

    sizes = (getattr(leaf, "nbytes", 0) for leaf in tree_leaves(value))
    return is_plain_part(value) and sum(sizes) <= _LARGEST_VALUE_BYTES


def _copied(value: Any) -> Any:
    """Without the graph behind a loss, and without the function that fills a defaultdict, which cannot be saved."""
    if isinstance(value, dict):
        return {key: _copied(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map(_copied, value))
    return value.detach() if isinstance(value, torch.Tensor) else value
