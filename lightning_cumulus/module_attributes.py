"""What a LightningModule keeps in plain attributes, such as the step outputs that it averages after each epoch."""

import inspect
from collections import defaultdict
from collections.abc import Callable
from types import CodeType
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

_LARGEST_VALUE_BYTES = 32 * 2**20
_LEAF_TYPES = (np.ndarray, np.generic, int, float, str, type(None))
_EPOCH_END_HOOKS = ("on_train_epoch_end", "on_validation_epoch_end")


class ModuleAttributes:
    """Puts back tensors, and the numbers, lists and dicts that the epoch-end hooks name. Other changes are reported.

    Those may be meant for one process only, as a flag for work that each has to do, or a log of its own steps.
    """

    def __init__(self, module: torch.nn.Module, bare: torch.nn.Module) -> None:
        """`bare` is a new LightningModule, whose attributes are Lightning's and not the script's."""
        self._module, self._lightnings = module, {*vars(bare), "_hparams", "_hparams_initial"}
        items = self._items()
        self._outlines = {name: _outline(value) for name, value in items.items()}
        self._tensors = {name for name, value in items.items() if isinstance(value, torch.Tensor)}
        self._aggregates = {name: tree_leaves(items.get(name)) for name in _names_at_epoch_end(type(module))}

    def capture(self) -> dict[str, Any]:
        values, others = {}, {}
        for name, value in self._items().items():
            if self._is_wanted(name, value) and _is_plain(value):
                values[name] = _copied(value)
            elif (outline := _outline(value)) != self._outlines.get(name):
                others[name] = outline
        return {"values": values, "others": others}

    def restore(self, state: dict[str, Any], differs: Callable[[str], None]) -> None:
        current = vars(self._module)
        for name, value in state["values"].items():
            held = current.get(name)  # Something else may hold it too, so it stays the same object if it can.
            if isinstance(held, list) and isinstance(value, list):
                held[:] = value
            elif isinstance(held, dict) and isinstance(value, dict):
                held.clear()
                held.update(value)
            elif not (torch.is_tensor(held) and torch.is_tensor(value) and torch.equal(held.cpu(), value.cpu())):
                current[name] = value
        if anew := [name for name, outline in state["others"].items() if _outline(current.get(name)) != outline]:
            differs(
                f"plain attributes of the module start anew ({', '.join(anew)}); "
                "if training depends on them, save them in `on_save_checkpoint`"
            )

    def _is_wanted(self, name: str, value: object) -> bool:
        if name in self._tensors:
            return True
        if name not in self._aggregates or isinstance(value, bool | str | None):
            return False
        leaves, initial = tree_leaves(value), self._aggregates[name]
        is_rebound = len(leaves) != len(initial) or any(
            new is not old for new, old in zip(leaves, initial, strict=True)
        )
        return is_rebound or isinstance(value, np.ndarray)

    def _items(self) -> dict[str, Any]:
        # DDP leaves methods there.
        items = vars(self._module).items()
        return {name: value for name, value in items if name not in self._lightnings and not inspect.ismethod(value)}


def _names_at_epoch_end(kind: type) -> set[str]:
    """The names in those hooks' code, and in that of the script's methods that they call."""
    names: set[str] = set()
    pending: list[str | CodeType] = [*_EPOCH_END_HOOKS]
    while pending:
        item = pending.pop()
        if isinstance(item, CodeType):
            pending += [*item.co_names, *(part for part in item.co_consts if isinstance(part, CodeType))]
        elif item not in names:
            names.add(item)
            methods = (vars(base).get(item) for base in kind.__mro__ if not _is_library(base))
            pending += [inspect.unwrap(method).__code__ for method in methods if inspect.isfunction(method)]
    return names


def _is_library(kind: type) -> bool:
    return kind.__module__.partition(".")[0] in ("torch", "lightning", "lightning_fabric", "pytorch_lightning")


def _outline(value: object) -> object:
    """Enough to tell that a value has changed, at no cost even for a large one."""
    if isinstance(value, list | dict | set):
        return len(value)
    return value if type(value) in (bool, int, float, type(None)) else type(value).__name__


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
