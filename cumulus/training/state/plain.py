"""Values made of numbers, text, arrays and tensors, in lists and dicts: those that can be saved and put back."""

from collections import OrderedDict, defaultdict
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from cumulus.training.state.outline import is_dense

_LEAF_TYPES = (np.ndarray, np.generic, int, float, str, type(None))


def is_plain(value: Any) -> bool:
    if type(value) in (dict, defaultdict, OrderedDict):
        return all(isinstance(key, int | str) and is_plain(item) for key, item in value.items())
    if type(value) in (list, tuple):
        return all(map(is_plain, value))
    if isinstance(value, torch.Tensor):  # One that an optimizer trains must stay the object that it knows.
        return is_dense(value) and not (value.is_leaf and value.requires_grad)
    return isinstance(value, _LEAF_TYPES) and getattr(value, "dtype", None) != np.dtype(object)


def size_bytes(value: Any) -> int:
    return sum(getattr(leaf, "nbytes", 8) for leaf in tree_leaves(value))


def detached(value: Any) -> Any:
    """Without the graph behind a loss, and without the function that fills a defaultdict, which cannot be saved."""
    if isinstance(value, dict):
        return {key: detached(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map(detached, value))
    return value.detach() if isinstance(value, torch.Tensor) else value


def merged(held: Any, saved: Any) -> Any:
    """`saved`, in the objects of `held` where that can be, since something else may hold those too."""
    if isinstance(held, list) and isinstance(saved, list):
        held[:] = [*map(merged, held, saved), *saved[len(held) :]]
        return held
    if isinstance(held, dict) and isinstance(saved, dict):
        items = {key: merged(held.get(key), item) for key, item in saved.items()}
        held.clear()
        held.update(items)
        return held
    is_same = is_dense(held) and is_dense(saved) and held.dtype == saved.dtype and torch.equal(held.cpu(), saved.cpu())
    return held if is_same else saved
