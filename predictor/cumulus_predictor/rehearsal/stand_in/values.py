"""Real values where a script branches on them, and a record of where it branched on others.

Each CUDA kernel runs as it is, which allocates and computes nothing. Where its results are small, the CPU's kernel
then fills them in. This sits at the dispatcher's last key before the device, so unlike a dispatch mode it holds in
every thread, sees what kernels call in turn, leaves `torch.compile` on, and makes PyTorch take no other path.
"""

import math
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet

from . import weights
from .contents import State, can_invent, fills_storage, invent, is_number_like, is_small, on_host, set_state, state_of
from .operators import Operator, tensors_in
from .places import innermost, stack
from .sightings import seen

_CHANGES_NO_VALUE = ("resize_", "resize_as_", "set_", "record_stream", "is_set_to", "is_pinned", "_pin_memory")
_OVERWRITES = ("copy_", "fill_", "zero_", "normal_", "uniform_", "random_", "bernoulli_", "exponential_")
_DECIDES_SHAPE = ("nonzero", "_unique", "_unique2", "unique_dim", "unique_consecutive", "unique_dim_consecutive")
_READS = ("_local_scalar_dense", "equal")
_CONVOLUTIONS = ("cudnn_convolution", "cudnn_convolution_transpose")
_LAYERS = ("mm", "addmm", "bmm", "index_select", *_CONVOLUTIONS)
_LACKING = (State.BLANK, State.FRESH)
_MOST_GUESSES = 100

_libraries: list[torch.library.Library] = []


class _Thread(threading.local):
    depth = 0
    is_in_collective = False


_thread = _Thread()


def install(*, computes_everything: bool) -> None:
    registered = torch._C._dispatch_get_registrations_for_dispatch_key
    names = {*registered("CUDA"), "aten::copy_"} - set(registered("BackendSelect"))
    for namespace, kind in (("aten", _Kernel), ("c10d", _Collective)):
        _libraries.append(library := torch.library.Library(namespace, "IMPL"))
        for name in (name.partition("::")[2] for name in names if name.startswith(f"{namespace}::")):
            base, _, overload = name.partition(".")
            operator = getattr(getattr(getattr(torch.ops, namespace), base), overload or "default")
            if not operator.is_view and base not in _CHANGES_NO_VALUE:
                kernel = kind(base, operator, computes_everything)
                library.impl(name, kernel.run, "BackendSelect", with_keyset=True)
    if not computes_everything:
        weights.recognise()


def _note_guess() -> None:
    if len(seen.guesses) < _MOST_GUESSES and (place := innermost(stack(), "user", "library")):
        seen.guesses["{}:{}".format(*place)] = None


class _Kernel:
    def __init__(self, name: str, operator: Any, computes_everything: bool) -> None:
        self._name, self._operator, self._computes_everything = name, Operator(operator), computes_everything

    def run(self, keys: DispatchKeySet, *args: Any, **kwargs: Any) -> Any:
        operator = self._operator
        args = operator.with_tensors(args)
        if keys.has(DispatchKey.PythonDispatcher):
            return operator.trace(keys, args, kwargs)
        key = keys.remove(DispatchKey.BackendSelect).highestPriorityTypeId()
        if key == DispatchKey.CUDA:
            _thread.depth += 1
            try:
                return self._on_gpu(args, kwargs)
            finally:
                _thread.depth -= 1
        if key == DispatchKey.CPU and operator.written and not self._computes_everything:
            targets = operator.targets(args, kwargs)
            if weights.skips(self._name, targets, tensors_in(args)):
                return operator.returned(targets)
        return operator.call(key, *args, **kwargs)

    def _on_gpu(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name = self._name
        if name in _DECIDES_SHAPE or name in _READS:
            return self._read(args, kwargs)
        if name in _LAYERS:
            seen.on_layer()
        elif name == "copy_" and args[0].is_cuda != (isinstance(args[1], Tensor) and args[1].is_cuda):
            self._cross(*args[:2])
        targets = self._operator.targets(args, kwargs)
        sources = args[1:] if name in _OVERWRITES else args
        inputs = tensors_in(
            [*sources, *(value for key, value in kwargs.items() if key not in self._operator.written.values())]
        )
        states, earlier_states = list(map(state_of, inputs)), list(map(state_of, targets))
        if _thread.is_in_collective:  # It copies out of buffers that NCCL has filled.
            states = [State.REAL if state is State.FRESH else state for state in states]
        # What the kernel calls in turn is computed too, and must not be applied twice.
        earlier = [(item, on_host(item).clone()) for item in targets if self._will_compute(item, states, inputs)]
        seed = _seed(inputs + targets, kwargs) if self._operator.is_random else None

        result = self._operator.call(DispatchKey.CUDA, *args, **kwargs)

        if name == "_amp_foreach_non_finite_check_and_unscale_" and not self._computes_everything:
            return result  # The gradients count as finite, or a GradScaler would never step.
        outputs = targets + [item for item in tensors_in([result]) if not any(item is target for target in targets)]
        if name in _CONVOLUTIONS:
            seen.convolution_bytes = max(seen.convolution_bytes, sum(item.nbytes for item in inputs + outputs))
        for item, values in earlier:
            if item.shape == values.shape:
                on_host(item).copy_(values)
        with nullcontext() if seed is None else _seeded(seed):
            state = self._fill_in(args, kwargs, inputs, states, outputs, result)
        for index, item in enumerate(outputs):
            is_partial = index < len(targets) and not fills_storage(item)
            if item.is_cuda and not (is_partial and state is State.REAL and earlier_states[index] is not State.FRESH):
                set_state(item, state)
            elif is_partial and item.is_cuda:
                set_state(item, earlier_states[index])
        return result

    def _will_compute(self, target: Tensor, states: list[State], inputs: list[Tensor]) -> bool:
        """Whether the CPU may need that target's present values."""
        is_read = any(target is item for item in inputs)
        return is_read and (self._computes_everything or (is_small(target) and State.BLANK not in states))

    def _cross(self, target: Tensor, source: Any) -> None:
        """A copy between the host and the GPU."""
        if target.is_cuda:
            if target.dim() > 1 and isinstance(source, Tensor) and state_of(source) is State.REAL:
                seen.batch_shapes.add(tuple(target.shape))
        elif is_small(source):
            self._prepare_to_read([source], is_guess=is_number_like(source))

    def _fill_in(
        self,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        inputs: list[Tensor],
        states: list[State],
        outputs: list[Tensor],
        result: Any,
    ) -> State:
        """Give the outputs values if they deserve some, and say what those are worth."""
        lacking = [item for item, state in zip(inputs, states, strict=True) if state in _LACKING and item.is_cuda]
        is_real = all(state is State.REAL for state in states)
        if not self._computes_everything:
            numbers = [item for item in outputs if is_number_like(item)]
            if not outputs or not all(map(is_small, numbers or outputs)) or State.WEIGHTS in states:
                return State.BLANK
            if not is_real and (answer := self._if_finite(args)) is not None:
                on_host(outputs[0]).fill_(answer)
                return State.REAL
            if not numbers and (lacking or not all(map(can_invent, inputs))):
                return State.BLANK
            if not all(map(can_invent, lacking + outputs)):
                return State.BLANK
            for item in lacking:
                invent(item)
        try:
            host_kwargs = {name: on_host(value) for name, value in kwargs.items()}
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                computed = self._operator.call(DispatchKey.CPU, *on_host(args), **host_kwargs)
            for wanted, found in zip(tensors_in([result]), tensors_in([computed]), strict=False):
                if wanted.shape == found.shape and wanted.data_ptr() != found.data_ptr():
                    on_host(wanted).copy_(found)
        except (RuntimeError, IndexError, TypeError):
            return State.BLANK  # The CPU has no such kernel, or cannot make sense of what was invented.
        return State.REAL if is_real or self._computes_everything else State.INVENTED

    def _if_finite(self, args: tuple[Any, ...]) -> bool | None:
        """What a check for NaN or infinity says of a healthy run, or None for any other kernel."""
        if self._name in ("isnan", "isposinf", "isneginf"):
            return False
        if self._name in ("eq", "ne"):
            if args[0] is args[1]:
                return self._name == "eq"
            if isinstance(args[1], float) and math.isinf(args[1]):
                return self._name == "ne"
        return None

    def _prepare_to_read(self, tensors: list[Tensor], *, is_guess: bool) -> None:
        if self._computes_everything:
            return
        for item in tensors:
            if (state := state_of(item)) is not State.REAL:
                if state in _LACKING and can_invent(item):
                    invent(item)
                if is_guess:
                    _note_guess()

    def _read(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """For a kernel whose answer, or the shape of it, depends on the values."""
        inputs = tensors_in(args)
        is_real = all(state_of(item) is State.REAL for item in inputs)
        # Kernels check their arguments this way, and a script reads a float mostly to log it.
        steers = self._name in _DECIDES_SHAPE or (_thread.depth == 1 and is_number_like(inputs[0]))
        self._prepare_to_read(inputs, is_guess=steers)
        if self._name == "_local_scalar_dense":
            return self._operator.call(DispatchKey.CUDA, *args)
        torch.cuda.current_stream(inputs[0].device).synchronize()
        computed = getattr(torch.ops.aten, self._name).default(*on_host(args))
        if isinstance(computed, bool):
            return computed
        found = tensors_in([computed])
        outputs = self._operator.targets(args, kwargs) or [item.new_empty(0, device=inputs[0].device) for item in found]
        for output, values in zip(outputs, found, strict=True):
            on_host(output.resize_(values.shape)).copy_(values)
            set_state(output, State.REAL if is_real else State.INVENTED)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)


class _Collective(_Kernel):
    """NCCL's stand-in delivers the values, so what is received is worth as much as what was sent."""

    def _on_gpu(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        tensors = tensors_in(args)
        states = set(map(state_of, tensors))
        _thread.is_in_collective = True
        try:
            result = self._operator.call(DispatchKey.CUDA, *args, **kwargs)
        finally:
            _thread.is_in_collective = False
        state = next((state for state in (State.BLANK, State.INVENTED, State.REAL) if state in states), State.BLANK)
        for item in tensors:
            set_state(item, state if is_small(item) else State.BLANK)
        return result


def _seed(tensors: list[Tensor], kwargs: dict[str, Any]) -> int:
    """As on a GPU, the values follow from the seed and the offset of the device's generator."""
    device = next(item.device.index for item in tensors if item.is_cuda)
    generator = kwargs.get("generator") or torch.cuda.default_generators[device]
    if torch.cuda.is_current_stream_capturing():
        return 0
    return hash((generator.initial_seed(), generator.get_offset())) % 2**32


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    earlier = torch.default_generator.get_state()
    torch.default_generator.manual_seed(seed)
    try:
        yield
    finally:
        torch.default_generator.set_state(earlier)
