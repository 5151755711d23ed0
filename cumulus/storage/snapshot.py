"""Copies of training state that later steps cannot change, and their form on disk."""

import copy
import mmap
import pickle
import sys
from contextlib import suppress
from typing import IO, Any

from cumulus.errors import InputError

_IMMUTABLE = (type(None), bool, int, float, complex, str, bytes)
_HUGE_PAGE_BYTES = 2 * 2**20
_MADV_HUGEPAGE, _MADV_WIPEONFORK = 14, 18  # Linux's numbers. Python has no name for the second.


def snapshot(value: Any, name: str = "state", buffers: dict[str, Any] | None = None) -> Any:
    """A deep copy with every tensor in host memory. What could not be saved is refused now, not at the eviction.

    `buffers` keeps the copied tensors for the next call, which overwrites them instead of allocating more.
    """
    return _Copier(buffers).copy(value, name)


class _Copier:
    def __init__(self, buffers: dict[str, Any] | None) -> None:
        self._torch: Any = sys.modules.get("torch")
        self._reuses = buffers is not None
        self._spare = dict(buffers or {})
        self._kept = {} if buffers is None else buffers
        self._kept.clear()
        self._by_view: dict[tuple[Any, ...], Any] = {}

    def copy(self, item: Any, path: str) -> Any:
        if type(item) in _IMMUTABLE:
            return item
        if self._torch is not None and isinstance(item, self._torch.Tensor):
            return self._copy_tensor(item, path)
        if type(item) in (list, tuple):
            return type(item)(self.copy(part, f"{path}[{index}]") for index, part in enumerate(item))
        if not isinstance(item, dict):
            return _round_trip(item, path)
        # A shallow copy keeps the class, and the module versions that a state dict carries as an attribute.
        copied = copy.copy(item)
        if type(item) is not dict:
            copied.clear()
            copied = _round_trip(copied, path)
        for key, part in item.items():
            copied[key] = self.copy(part, f"{path}[{key!r}]")
        return copied

    def _copy_tensor(self, tensor: Any, path: str) -> Any:
        if hasattr(type(tensor), "local_shards"):  # The first FSDP's ShardedTensor, which it gives in host memory.
            return copy.deepcopy(tensor)
        is_plain = type(tensor) in (self._torch.Tensor, self._torch.nn.Parameter)
        if tensor.layout != self._torch.strided or tensor.is_quantized or not (is_plain or hasattr(tensor, "to_local")):
            return tensor.detach().to("cpu", copy=True)
        # Tied weights appear in a state dict as several views of the same memory.
        local = _local(tensor)
        view = (local.device, local.data_ptr(), local.dtype, local.shape, local.stride(), tensor.shape)
        if view not in self._by_view:
            buffer = self._spare.pop(path, None)
            if buffer is not None and (buffer.dtype, buffer.shape) == (tensor.dtype, tensor.shape):
                _local(buffer).copy_(local)
            elif self._reuses and is_plain and tensor.nbytes >= _HUGE_PAGE_BYTES and sys.platform == "linux":
                buffer = _lasting_buffer(self._torch, tensor).copy_(local)
            else:
                buffer = tensor.detach().to("cpu", copy=True)
            self._by_view[view] = self._kept[path] = buffer
        return self._by_view[view]


def _lasting_buffer(torch: Any, like: Any) -> Any:
    """Host memory that is quick to fill the first time, and that loader workers do not inherit.

    A worker forked between two saves would keep the old pages, and the next save would have to take new ones.
    """
    memory = mmap.mmap(-1, like.nbytes, flags=mmap.MAP_PRIVATE)
    for advice in (_MADV_HUGEPAGE, _MADV_WIPEONFORK):
        with suppress(OSError):
            memory.madvise(advice)
    strides = torch.empty_like(like, device="meta").stride()
    return torch.frombuffer(memory, dtype=like.dtype).as_strided(like.shape, strides)


def _local(tensor: Any) -> Any:
    """This rank's shard, if the tensor is spread over several."""
    return tensor.detach().to_local() if hasattr(tensor, "to_local") else tensor.detach()


def _round_trip(item: Any, path: str) -> Any:
    try:
        return pickle.loads(pickle.dumps(item))
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        fix = "Store plain data instead, such as the object's state_dict()."
        raise InputError(path, item, f"cannot be saved ({error})", fix) from error


def serializer() -> str:
    """Scripts that do not use torch need not have it."""
    return "torch" if "torch" in sys.modules else "pickle"


def dump(value: Any, stream: IO[bytes], serializer: str) -> None:
    if serializer != "torch":
        pickle.dump(value, stream)
        return
    import torch

    try:
        torch.save(value, stream)
    except RuntimeError as error:
        # After a failed write torch still tries to finish its archive, and reports only that this failed too.
        if isinstance(error.__context__, OSError):
            raise error.__context__ from None
        raise


def load(stream: IO[bytes], serializer: str) -> Any:
    """Loading runs code from the file, so the store must be trusted: weights-only mode refuses even a NumPy float."""
    if serializer == "torch":
        import torch

        return torch.load(stream, map_location="cpu", weights_only=False)
    return pickle.load(stream)
