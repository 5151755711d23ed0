"""Telling whether a value has changed, at little cost however large it is, and across processes."""

import sys
import zlib
from collections import deque
from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset, IterableDataset, Sampler

_DEEPEST = 3
_ITEMS_AT_EACH_END = 8
_ELEMENTS_SAMPLED = 64
_CHARACTERS_SAMPLED = 256
_LIBRARIES = {
    "torch",
    "torchmetrics",
    "numpy",
    "pandas",
    "lightning",
    "lightning_fabric",
    "pytorch_lightning",
    "lightning_cumulus",
}


def is_library(code: object) -> bool:
    """Whether a class or a function is Python's or of the libraries under every script."""
    package = str(getattr(code, "__module__", "")).partition(".")[0]
    return package in _LIBRARIES or (package in sys.stdlib_module_names and package != "__main__")


def outline(value: object) -> int:
    """A checksum of its sizes and of a sample of its content. Equal values have the same one in every process."""
    try:
        return zlib.crc32(repr(list(_marks(value, _DEEPEST))).encode())
    except Exception:  # The script's objects may be anything, and looking at one must not end the training.
        return 0


def _marks(value: Any, depth: int) -> Iterator[object]:
    if isinstance(value, int | float | np.generic | None):
        yield value
    elif isinstance(value, str | bytes):
        yield len(value), value[:_CHARACTERS_SAMPLED]
    elif isinstance(value, np.ndarray) or is_dense(value):
        yield tuple(value.shape), _sample(value)
    elif isinstance(value, set | frozenset):
        yield len(value)
    else:
        yield len(value) if isinstance(value, list | tuple | dict | deque) else type(value).__name__
        for part in _parts(value) if depth else ():
            yield from _marks(part, depth - 1)


def is_dense(value: object) -> bool:
    """Whether it is an ordinary tensor with data: no parameter, shard, or sparse or nested tensor."""
    return type(value) is torch.Tensor and value.layout == torch.strided and not (value.is_meta or value.is_nested)


def _sample(array: Any) -> object:
    if isinstance(array, np.ndarray) and array.dtype == object:
        return None
    per_axis = max(1, int(_ELEMENTS_SAMPLED ** (1 / max(1, array.ndim))))
    return array[tuple(slice(None, None, max(1, -(-size // per_axis))) for size in array.shape)].tolist()


def _parts(value: Any) -> list[object]:
    if isinstance(value, list | tuple | dict | deque):
        items = value.values() if isinstance(value, dict) else value
        return [*islice(items, _ITEMS_AT_EACH_END), *islice(reversed(items), _ITEMS_AT_EACH_END)]
    # Streams and samplers are put back with their loader.
    if isinstance(value, IterableDataset | Sampler | torch.nn.Module) or not hasattr(value, "__dict__"):
        return []
    return list(vars(value).values()) if isinstance(value, Dataset) or not is_library(type(value)) else []
