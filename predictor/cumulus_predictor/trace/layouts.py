"""Remembers what each operation made. Meta kernels are slow Python, and every layer repeats the last one's shapes."""

from collections.abc import Sequence
from typing import Any

import torch

Layout = tuple[torch.Size, tuple[int, ...], torch.dtype]


class Layouts:
    def __init__(self) -> None:
        self._made: dict[object, tuple[type, list[Layout | None]]] = {}
        self._harmless: set[object] = set()

    def run(self, func: Any, args: Any, options: dict[str, Any], inputs: Sequence[torch.Tensor]) -> Any:
        if func.is_view or torch.Tag.inplace_view in func.tags or not inputs or not inputs[0].is_meta:
            return func(*args, **options)
        if func.__name__.startswith("_foreach") and func._schema.is_mutable and not func._schema.returns:
            return None  # Optimizers change their state with these, which on the meta device changes nothing.
        key = func, _signature(args), _signature(tuple(options.items()))
        if key in self._harmless:
            return args[0]
        if key in self._made:
            kind, layouts = self._made[key]
            made = [it and torch.empty_strided(it[0], it[1], dtype=it[2], device="meta") for it in layouts]
            return made[0] if kind is torch.Tensor else kind(made)
        result = func(*args, **options)
        outputs = result if type(result) in (tuple, list) else [result]
        if func._schema.is_mutable:
            if result is args[0]:
                self._harmless.add(key)
        elif result is not None and _are_new([output for output in outputs if output is not None], inputs):
            layouts = [None if it is None else (it.shape, it.stride(), it.dtype) for it in outputs]
            self._made[key] = type(result), layouts
        return result


def _are_new(outputs: Sequence[Any], inputs: Sequence[torch.Tensor]) -> bool:
    """Whether each is a meta tensor with a storage of its own."""
    if not all(type(output) is torch.Tensor and output.is_meta for output in outputs):
        return False
    storages = {output.untyped_storage()._cdata for output in outputs}
    return len(storages) == len(outputs) and not any(tensor.untyped_storage()._cdata in storages for tensor in inputs)


def _signature(value: Any) -> object:
    if isinstance(value, torch.Tensor):
        return value.shape, value.stride(), value.dtype, value.is_meta
    if isinstance(value, list | tuple):
        return tuple(map(_signature, value))
    return type(value), value
