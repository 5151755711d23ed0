"""Weights that `torch.nn.utils.prune` has split into an original and a mask, as `ModelPruning` has it do.

A new process builds its model without them, and `ModelPruning` saves only their product.
"""

from typing import Any

import torch
from torch.nn.utils import prune

Pruned = dict[str, dict[str, torch.Tensor]]


def capture(module: torch.nn.Module) -> Pruned:
    """The product is that of the last forward pass. The next round of pruning ranks by it, however stale it is."""
    return {
        path: {
            kind: getattr(part, name + suffix).detach()
            for kind, suffix in (("original", "_orig"), ("mask", "_mask"), ("product", ""))
        }
        for path, (part, name) in _pruned(module).items()
    }


def prepare(module: torch.nn.Module, state_dict: dict[str, Any], saved: Pruned) -> None:
    """Make `state_dict` fit the module as it is. Pruning reorders parameters, so it waits for the optimizer."""
    already = _pruned(module)
    for path in already.keys() - saved.keys():
        if path in state_dict and _is_pruned(*already[path]):
            prune.remove(*already[path])
    for path, tensors in saved.items():
        for suffix in ("", "_orig", "_mask"):
            state_dict.pop(path + suffix, None)
        if path in already:
            state_dict.update({f"{path}_orig": tensors["original"], f"{path}_mask": tensors["mask"]})
        else:
            state_dict[path] = tensors["original"]


def restore(module: torch.nn.Module, saved: Pruned) -> None:
    for path, tensors in saved.items():
        place, _, name = path.rpartition(".")
        part = module.get_submodule(place)
        if not _is_pruned(part, name):
            prune.identity(part, name)
        original = getattr(part, f"{name}_orig")
        original.detach().copy_(tensors["original"])
        getattr(part, f"{name}_mask").copy_(tensors["mask"])
        setattr(part, name, tensors["product"].to(original.device))


def _pruned(module: torch.nn.Module) -> dict[str, tuple[torch.nn.Module, str]]:
    return {
        f"{place}.{name}".lstrip("."): (part, name)
        for place, part in module.named_modules(remove_duplicate=False)
        for buffer in part._buffers
        if _is_pruned(part, name := buffer.removesuffix("_mask"))
    }


def _is_pruned(part: torch.nn.Module, name: str) -> bool:
    return f"{name}_orig" in part._parameters and f"{name}_mask" in part._buffers
