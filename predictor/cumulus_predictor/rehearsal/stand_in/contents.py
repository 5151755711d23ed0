"""What a tensor's bytes are worth. The stand-in's device memory is host memory, so the CPU can compute in place."""

import ctypes
from enum import Enum
from functools import cache
from typing import Any

import torch
from torch import Tensor


class Filling(Enum):
    REAL = "what a GPU would have computed"
    INVENTED = "valid values, but not the true ones"
    BLANK = "whatever was there before"
    FRESH = "blank, and written by no kernel that we saw"
    WEIGHTS = "a model's weights on the host, which nobody needs"


# Indices and masks decide shapes and branches. Floats and bytes are mostly weights and activations.
_MOST_ELEMENTS = {torch.int64: 2**23, torch.bool: 2**24, torch.int32: 2**20, torch.int16: 2**20, torch.uint8: 2**20}
_MOST_FLOATS = 2**15
_MOST_INVENTED = 2**22


def state_of(tensor: Tensor) -> Filling:
    default = Filling.FRESH if tensor.is_cuda else Filling.REAL
    return getattr(tensor.untyped_storage(), "stand_in_state", default) if tensor.numel() else Filling.REAL


def set_state(tensor: Tensor, state: Filling) -> None:
    tensor.untyped_storage().stand_in_state = state  # type: ignore[attr-defined]


def is_small(tensor: Tensor) -> bool:
    return tensor.numel() <= _MOST_ELEMENTS.get(tensor.dtype, _MOST_FLOATS)


def is_number_like(tensor: Tensor) -> bool:
    """Whether it can serve as a count, an index or a truth value."""
    return tensor.dtype in _MOST_ELEMENTS


def fills_storage(tensor: Tensor) -> bool:
    return tensor.numel() * tensor.element_size() >= tensor.untyped_storage().nbytes()


def on_host(value: Any) -> Any:
    """The same bytes as a CPU tensor, for an argument of any kind."""
    if isinstance(value, Tensor) and value.is_cuda:
        storage = value.untyped_storage()
        if not (value.numel() and storage.nbytes()):
            return torch.empty(value.shape, dtype=value.dtype, device="cpu")
        memory = (ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr())
        flat = torch.frombuffer(memory, dtype=value.dtype, count=storage.nbytes() // value.element_size())
        return flat.as_strided(value.shape, value.stride(), value.storage_offset())
    if isinstance(value, list | tuple):
        return [on_host(item) for item in value]
    if isinstance(value, torch.device):
        return torch.device("cpu")
    return None if isinstance(value, torch.Generator) else value


def can_invent(tensor: Tensor) -> bool:
    return tensor.numel() <= _MOST_INVENTED or is_small(tensor)


def invent(tensor: Tensor) -> None:
    """Zeros for integers. Floats are spread between 0 and 1, so that a router spreads its tokens over all experts."""
    host = on_host(tensor)
    # An expanded tensor repeats its elements, and cannot be written as it is.
    host = host[tuple(slice(None if stride else 1) for stride in host.stride())]
    if host.is_floating_point():
        host.copy_(_noise(1 << host.numel().bit_length())[: host.numel()].view(host.shape))
    else:
        host.zero_()
    if fills_storage(host) and fills_storage(tensor):
        set_state(tensor, Filling.INVENTED)


@cache
def _noise(count: int) -> Tensor:
    numbers = torch.empty(count, dtype=torch.float32, device="cpu")
    return numbers.uniform_(0.01, 1, generator=torch.Generator().manual_seed(0))
