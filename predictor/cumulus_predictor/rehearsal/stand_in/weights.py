"""Keeps a model's weights from filling the host's RAM: nothing initialises, casts or copies them there."""

import weakref
from typing import Any

import torch
from torch import Tensor

from .contents import Filling, is_small, set_state, state_of

_mapped_files: set[range] = set()


def recognise() -> None:
    """Weights are a module's parameters, and the tensors of a safetensors file."""
    torch.nn.modules.module.register_module_parameter_registration_hook(_mark_parameter)
    map_file = torch.UntypedStorage.from_file

    def map_and_remember(filename: Any, *args: Any, **kwargs: Any) -> Any:
        storage: Any = map_file(filename, *args, **kwargs)
        if str(filename).endswith(".safetensors"):
            # Each tensor gets a storage of its own, inside this one.
            addresses = range(storage.data_ptr(), storage.data_ptr() + storage.nbytes())
            _mapped_files.add(addresses)
            weakref.finalize(storage, _mapped_files.discard, addresses)
        return storage

    torch.UntypedStorage.from_file = staticmethod(map_and_remember)  # type: ignore[method-assign]


def _mark_parameter(module: torch.nn.Module, name: str, parameter: Tensor) -> None:
    if type(parameter) is torch.nn.Parameter and parameter.is_cpu and not is_small(parameter):
        set_state(parameter, Filling.WEIGHTS)


def skips(name: str, targets: list[Tensor], arguments: list[Tensor]) -> bool:
    """Whether a CPU kernel that writes `targets` can be left out. What it would have written is weights too."""
    if any(is_small(item) or not item.is_floating_point() for item in targets) or not targets:
        return False
    sources = arguments if name == "copy_" else targets
    if not any(map(_is_weights, sources)):
        return False
    for item in targets:
        set_state(item, Filling.WEIGHTS)
    return True


def _is_weights(tensor: Tensor) -> bool:
    return state_of(tensor) is Filling.WEIGHTS or any(tensor.data_ptr() in file for file in tuple(_mapped_files))
