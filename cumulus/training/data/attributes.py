"""What samplers and iterable datasets remember from one epoch to the next, such as a counter or a shuffled list."""

import io
import pickle
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

_LARGEST_VALUE_BYTES = 32 * 2**20
_DEEPEST = 3


class _NotPlainError(Exception):
    """A value is too large, or is more than numbers, text and containers of them."""


class _BoundedBuffer(io.BytesIO):
    def write(self, data: Any) -> int:
        if self.tell() + memoryview(data).nbytes > _LARGEST_VALUE_BYTES:
            raise _NotPlainError
        return super().write(data)


class _PlainPickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor | np.ndarray) and value.nbytes > _LARGEST_VALUE_BYTES:
            raise _NotPlainError
        if isinstance(value, torch.Tensor):
            # A tensor's own pickle holds its address, so equal tensors would not compare equal.
            return torch.tensor, (value.numpy(),)
        if isinstance(value, np.ndarray | np.generic | np.dtype) or value is torch.tensor:
            return NotImplemented
        if callable(value) and getattr(value, "__module__", "").partition(".")[0] in ("numpy", "builtins"):
            return NotImplemented
        raise _NotPlainError


class LoaderAttributes:
    """The plain attributes of `root` and of the iterables inside it, except `opaque`.

    Only those that have changed since this object was made are saved: the script sets the others again by itself.
    """

    def __init__(self, root: object, opaque: object = None) -> None:
        self._root, self._opaque = root, opaque
        self._refused: set[str] = set()
        # An object that loads its own state may already differ from a new one when a resumed run first sees it.
        self._initial = {
            path: hash(data) for path, owner, data in self._pickles() if not hasattr(owner, "load_state_dict")
        }

    def changes(self) -> dict[str, Any]:
        changed = ((path, data) for path, _, data in self._pickles() if hash(data) != self._initial.get(path))
        return {path: pickle.loads(data) for path, data in changed}

    def restore(self, changes: Mapping[str, Any]) -> None:
        owners = dict(self._owners(self._root, ""))
        for path, value in changes.items():
            place, _, name = path.rpartition(".")
            if place in owners:
                vars(owners[place])[name] = pickle.loads(pickle.dumps(value))

    def _pickles(self) -> Iterator[tuple[str, object, bytes]]:
        for place, owner in self._owners(self._root, ""):
            for name, value in vars(owner).items():
                if (path := f"{place}.{name}") in self._refused or (value is self._opaque and value is not None):
                    continue
                buffer = _BoundedBuffer()
                try:
                    _PlainPickler(buffer, protocol=4).dump(value)
                except (_NotPlainError, pickle.PicklingError, TypeError, AttributeError, RuntimeError):
                    self._refused.add(path)
                else:
                    yield path, owner, buffer.getvalue()

    def _owners(self, value: Any, place: str) -> Iterator[tuple[str, object]]:
        if value is self._opaque or not isinstance(getattr(value, "__dict__", None), dict):
            return
        yield place, value
        if place.count(".") < _DEEPEST:
            for name, part in vars(value).items():
                is_collection = hasattr(type(part), "__iter__") or isinstance(part, torch.utils.data.Dataset)
                if is_collection and not isinstance(part, torch.nn.Module | torch.Tensor | torch.utils.data.DataLoader):
                    yield from self._owners(part, f"{place}.{name}")
