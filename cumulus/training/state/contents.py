"""A checksum of what data and settings hold, which is the same in each attempt of a run."""

import enum
import os
import re
import zlib
from argparse import Namespace
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, Sampler

from cumulus.training.identity import MACHINE_SETTINGS, digest
from cumulus.training.state.outline import is_dense, is_library

_DEEPEST = 8
_MOST_VALUES = 50_000
_ITEMS_SAMPLED = 256
_ELEMENTS_SAMPLED = 2**16
_LONGEST_TEXT = 1024
_OF_ONE_ATTEMPT = re.compile(rf"{MACHINE_SETTINGS.pattern}|_?trainer|(.*_)?ckpt_path|resume(_.*)?")
_MADE_UP = re.compile(
    r"20\d\d[-_]?\d\d[-_]?\d\d[-_/T ]?\d\d[-_:]?\d\d([-_:]?\d\d)?(\.\d+)?"  # The time, as in Hydra's folders.
    r"|(?<=/tmp)[a-z0-9_]{8}\b|[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}"
)
_CHOSEN_TIME = re.compile(r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d(:\d\d)?")


Scope = Literal["all", "arrays", "settings"]
"""Of an array, "settings" takes only the shape. "arrays" takes nothing else than arrays and lists of indices."""


def contents(value: object, scope: Scope = "all") -> int:
    """Large values are sampled evenly. Time stamps, scratch folders and the machine's settings do not count."""
    return _Reader(scope).checksum(value)


class _Reader:
    def __init__(self, scope: Scope) -> None:
        self._only_arrays, self._only_shapes, self._left = scope == "arrays", scope == "settings", _MOST_VALUES
        self._seen: dict[int, object] = {}
        folders = (os.environ.get(name, "") for name in ("SLURM_TMPDIR", "TMPDIR", "HOME"))
        self._folders = [f"{folder}/" for folder in (str(Path.cwd()), *folders) if len(folder) > 1]
        self._slurm_job = re.compile(rf"(?<=[/_.-]){re.escape(os.environ.get('SLURM_JOB_ID', '/'))}\b")

    def checksum(self, value: object) -> int:
        total = 0
        for mark in self._marks(value, _DEEPEST):
            total = zlib.crc32(mark if isinstance(mark, bytes) else ascii(mark).encode(), total)
        return total

    def _marks(self, value: Any, depth: int) -> Iterator[object]:
        self._left -= 1
        try:
            if (array := _as_array(value)) is not None:
                yield from [array.shape] if self._only_shapes and array is value else _sample(array)
            elif isinstance(value, int | float | str | np.generic | os.PathLike | enum.Enum | range | type | None):
                yield from () if self._only_arrays else [self._lasting(value)]
            elif depth and self._left > 0 and id(value) not in self._seen:
                self._seen[id(value)] = value
                for name, part in _parts(value):
                    yield from () if self._only_arrays else [name]
                    yield from self._marks(part, depth - 1)
        except Exception:  # The script's objects may be anything, and looking at one must not end the training.
            yield "unreadable"

    def _lasting(self, value: Any) -> object:
        if isinstance(value, type):
            return value.__qualname__
        if isinstance(value, float) and 1.5e9 < value < 4e9 and not value.is_integer():
            return "the clock"
        if not isinstance(value, str | os.PathLike):
            return value
        text = str(value)[:_LONGEST_TEXT]
        for folder in self._folders:
            text = text.removeprefix(folder)
        return text if _CHOSEN_TIME.fullmatch(text) else _MADE_UP.sub("", self._slurm_job.sub("", text))


def _as_array(value: Any) -> Any:
    if is_dense(value) or (isinstance(value, np.ndarray) and value.dtype != object):
        return value
    # A list of indices, where every one counts.
    if isinstance(value, list) and len(value) > 1 and all(isinstance(item, int | np.integer) for item in value):
        return np.array(value, dtype=np.int64)
    return None


def _sample(array: Any) -> Iterator[object]:
    yield tuple(array.shape)
    steps = [1] * array.ndim
    while np.prod(sizes := np.ceil(np.divide(tuple(array.shape), steps))) > _ELEMENTS_SAMPLED:
        steps[int(np.argmax(sizes))] *= 2
    part = array[tuple(slice(None, None, step) for step in steps)]
    if isinstance(part, torch.Tensor):
        part = part.detach().cpu().reshape(-1).contiguous().view(torch.uint8).numpy()
    yield part.tobytes()


def _parts(value: Any) -> Iterator[tuple[object, object]]:
    if isinstance(value, DataLoader):
        sampler = value.sampler if value.batch_size else value.batch_sampler
        yield from {"dataset": value.dataset, "indices": getattr(sampler, "indices", None)}.items()
    elif type(value).__module__.startswith("pandas") and hasattr(value, "iloc"):
        yield "index", value.index.to_numpy()
        yield "rows", value.iloc[:: max(1, len(value) // _ITEMS_SAMPLED)].to_numpy().tolist()
    elif isinstance(value, Mapping):
        names = sorted((name for name in value if isinstance(name, str | int)), key=str)
        yield from ((name, _item(value, name)) for name in _spread(names) if not _OF_ONE_ATTEMPT.fullmatch(str(name)))
    elif isinstance(value, set | frozenset):
        yield "set", sorted((item for item in value if isinstance(item, str | int)), key=str)
    elif isinstance(value, Sequence | np.ndarray) and not isinstance(value, Dataset):
        yield from ((len(value), item) for item in _spread(value))
    elif isinstance(value, partial):
        yield "partial", (value.func, value.args, value.keywords)
    elif isinstance(value, torch.nn.Module) or not hasattr(value, "__dict__"):
        yield type(value).__qualname__, None if isinstance(value, torch.device) else digest(value)
    else:
        is_open = isinstance(value, Dataset | Sampler | Namespace) or not is_library(type(value))
        yield getattr(value, "__qualname__", type(value).__qualname__), vars(value) if is_open else None


def _item(mapping: Mapping[Any, Any], name: object) -> object:
    try:
        return mapping[name]
    except Exception:  # OmegaConf works a value out when it is read, and some cannot be.
        return None


def _spread(items: Any) -> Iterator[Any]:
    return (items[index] for index in range(0, len(items), max(1, len(items) // _ITEMS_SAMPLED)))
