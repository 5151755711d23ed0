"""Watches every operation on the meta device, and writes the storages that come and go to a timeline."""

import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from cumulus.errors import CumulusError
from cumulus_predictor.memory.timeline import ACTIVATIONS, Timeline
from cumulus_predictor.trace.layouts import Layouts

_aten = torch.ops.aten
_VALUE = "_cumulus_value"
_LARGEST_INTEGER_VALUE = 2**21
_LARGEST_FLOAT_VALUE = 2**10
_UNINITIALISED = ("empty", "new_empty")
_READS_A_NUMBER = (_aten._local_scalar_dense.default, _aten.is_nonzero.default, _aten.equal.default)
_CHOOSES = (_aten.topk.default, _aten.argmax.default, _aten.max.dim)
_TAKES_MASKS = (_aten.index.Tensor, _aten.index_put.default, _aten.index_put_.default)

_GUESSED = "The model reads values that a trace lacks. Flags were taken as false and numbers as 1."
_ROUTED = "The model routes tokens by their values. The trace spread them evenly."
_UNMASKED = "The model indexes with a mask whose values a trace lacks. It was taken to select everything."


class UntraceableError(CumulusError):
    """An operation needs data, which the meta device does not have."""


class Recorder(TorchDispatchMode):
    """Small tensors, such as masks and token ids, carry their real values along, since models branch on them."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call,unused-ignore]
        self.timeline = Timeline()
        self.kind = ACTIVATIONS
        self.notes: set[str] = set()
        """What had to be made up."""
        self._chose = False
        self._numbers: dict[int, int] = {}
        self._layouts = Layouts()

    def number(self, tensor: torch.Tensor, kind: str | None = None) -> int:
        """The timeline's number for the tensor's storage, which is allocated now if it is new."""
        storage = tensor.untyped_storage()
        key = storage._cdata
        if key not in self._numbers:
            self._numbers[key] = self.timeline.allocate(storage.nbytes(), kind or self.kind)
            weakref.finalize(storage, self._free, key).atexit = False
        return self._numbers[key]

    def _free(self, key: int) -> None:
        self.timeline.free(self._numbers.pop(key))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        options = kwargs or {}
        if func in _TAKES_MASKS:
            args = (args[0], self._without_masks(args[1]), *args[2:])
        inputs = list(_tensors((args, options)))
        known = all(not tensor.is_meta or hasattr(tensor, _VALUE) for tensor in inputs)
        try:
            result = self._layouts.run(func, args, options, inputs)
        except (RuntimeError, NotImplementedError) as error:
            result = self._run_with_values(func, args, options, known, error)
        else:
            if known:
                self._carry_values(func, args, options, result)
            elif func in _CHOOSES:
                self._choose_evenly(func, args, options, result)
            elif func._schema.is_mutable and inputs:
                vars(inputs[0]).pop(_VALUE, None)
        for tensor in _tensors(result):
            if tensor.is_meta:
                self.number(tensor)
        if scratch := _hidden_scratch(func, args, result):
            self.timeline.pulse(self.kind, scratch)
        return result

    def _carry_values(self, func: Any, args: Any, options: dict[str, Any], result: Any) -> None:
        outputs = list(_tensors(result))
        if outputs and all(map(_is_small, outputs)) and not func.__name__.startswith(_UNINITIALISED):
            try:
                values = list(_tensors(_on_cpu(func, args, options)))
            except (RuntimeError, IndexError):
                return
            for tensor, value in zip(outputs, values, strict=True):
                setattr(tensor, _VALUE, value)

    def _choose_evenly(self, func: Any, args: Any, options: dict[str, Any], result: Any) -> None:
        """A router's choice of experts decides the shapes that follow. Here each token goes to the next in turn."""
        indices = result if func is _aten.argmax.default else result[1]
        position = 2 if func is _aten.topk.default else 1
        dimension = args[position] if len(args) > position else options.get("dim", -1)
        if _is_small(indices) and args[0].ndim and dimension is not None:
            turns = torch.arange(indices.numel(), device="cpu") % args[0].shape[dimension]
            setattr(indices, _VALUE, turns.view(indices.shape))
            self._chose = True

    def _without_masks(self, indices: Any) -> list[Any]:
        """As CUDA does, turn each mask into the positions that it selects. An unknown mask selects them all."""
        expanded: list[Any] = []
        for index in indices:
            if index is None or not (index.is_meta and index.dtype == torch.bool and index.ndim):
                expanded.append(index)
            elif hasattr(index, _VALUE):
                expanded += map(_to_meta, getattr(index, _VALUE).nonzero().unbind(1))
                if self._chose:
                    self.notes.add(_ROUTED)
            else:
                expanded += [index.new_empty(index.numel(), dtype=torch.long)] * index.ndim
                self.notes.add(_UNMASKED)
        return expanded

    def _run_with_values(self, func: Any, args: Any, options: dict[str, Any], known: bool, error: Exception) -> Any:
        """For operations whose result, or its shape, depends on the data."""
        to_host = str(options.get("device")) == "cpu"
        if known:
            result = _on_cpu(func, args, options)
            if self._chose and func not in _READS_A_NUMBER:
                self.notes.add(_ROUTED)
            return result if to_host else tree_map_only(torch.Tensor, _to_meta, result)
        if func in _READS_A_NUMBER:
            self.notes.add(_GUESSED)
            return 1.0 if func is _READS_A_NUMBER[0] and args[0].is_floating_point() else args[0].dtype != torch.bool
        if to_host and func is _aten._to_copy.default:
            self.notes.add(_GUESSED)
            return torch.zeros(args[0].shape, dtype=options.get("dtype") or args[0].dtype, device="cpu")
        if func is _aten.bincount.default and (bins := args[2] if len(args) > 2 else options.get("minlength")):
            return args[0].new_empty(bins, dtype=torch.long)  # Code that names a number of bins relies on it.
        if torch.Tag.dynamic_output_shape in func.tags and func not in _TAKES_MASKS:
            raise UntraceableError(f"The shape of what {func} returns depends on the data, and a trace has only shapes")
        reason = str(error).strip().splitlines()[0][:200]
        raise UntraceableError(f"{func} failed on the meta device, where tensors have shapes and no data: {reason}")


def _tensors(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _tensors(item)


def _is_small(tensor: torch.Tensor) -> bool:
    inexact = tensor.is_floating_point() or tensor.is_complex()
    return tensor.is_meta and tensor.numel() <= (_LARGEST_FLOAT_VALUE if inexact else _LARGEST_INTEGER_VALUE)


def _on_cpu(func: Any, args: Any, options: dict[str, Any]) -> Any:
    args, options = tree_map_only(torch.Tensor, lambda tensor: getattr(tensor, _VALUE, tensor), (args, options))
    return func(*args, **({**options, "device": "cpu"} if "device" in options else options))


def _to_meta(value: torch.Tensor) -> torch.Tensor:
    tensor = torch.empty_like(value, device="meta")
    setattr(tensor, _VALUE, value)
    return tensor


def _hidden_scratch(func: Any, args: Any, result: Any) -> int:
    """Bytes that a CUDA kernel allocates for itself: `grad * output` for softmax, and cuDNN's workspace."""
    if func is _aten._softmax_backward_data.default:
        involved = args[:1]
    elif func is _aten.mm.default:  # cuBLAS cannot read an expanded operand, such as the gradient of a sum.
        involved = [operand for operand in args if 0 in operand.stride()]
    elif func is _aten.convolution.default:
        involved = (args[0], args[1], result)
    elif func is _aten.convolution_backward.default:
        involved = args[:3]
    else:
        return 0
    return sum(tensor.nbytes for tensor in involved if tensor.is_meta)
