"""Real values where a script branches on them, and a record of where it branched on others.

Each CUDA kernel runs as it is, which allocates and computes nothing. Where its results are small, the CPU's kernel
then fills them in.
"""

import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey

from .contents import Filling, can_invent, fills_storage, invent, is_number_like, is_small, on_host, set_state, state_of
from .operators import Operator, tensors_in
from .places import innermost, stack
from .sightings import seen

Arguments = tuple[Any, ...]
Keywords = dict[str, Any]

_OVERWRITES = ("copy_", "fill_", "zero_", "normal_", "uniform_", "random_", "bernoulli_", "exponential_")
_DECIDES_SHAPE = ("nonzero", "_unique", "_unique2", "unique_dim", "unique_consecutive", "unique_dim_consecutive")
_READS = ("_local_scalar_dense", "equal", *_DECIDES_SHAPE)
_CONVOLUTIONS = ("cudnn_convolution", "cudnn_convolution_transpose")
_LAYERS = ("mm", "addmm", "bmm", "index_select", *_CONVOLUTIONS)
_LACKING = (Filling.BLANK, Filling.FRESH)
_MOST_GUESSES = 100


class _Thread(threading.local):
    depth = 0
    is_in_collective = False


_thread = _Thread()


class Kernel:
    def __init__(self, operator: Operator, computes_everything: bool) -> None:
        self.operator, self.computes_everything = operator, computes_everything

    def run(self, args: Arguments, kwargs: Keywords) -> Any:
        name = self.operator.name
        if name in _LAYERS:
            seen.on_layer()
        elif name == "copy_" and isinstance(args[1], Tensor) and args[0].is_cuda != args[1].is_cuda:
            self._before_transfer(*args[:2])
        elif name == "_amp_foreach_non_finite_check_and_unscale_" and not self.computes_everything:
            return None  # The gradients count as finite, or a GradScaler would never step.
        elif name == "pow" and not isinstance(args[0], Tensor):
            # PyTorch's kernel would wrap the base on the GPU, and such a tensor cannot pass through Python.
            base = torch.full((), args[0], dtype=torch.result_type(args[1], args[0]), device=args[1].device)
            return torch.pow(base, args[1], **kwargs)
        _thread.depth += 1
        try:
            return self._read(args, kwargs) if name in _READS else self._write(args, kwargs)
        finally:
            _thread.depth -= 1

    def _before_transfer(self, target: Tensor, source: Tensor) -> None:
        if source.is_cuda:
            self._before_reading([source], steers=is_number_like(source))
        elif target.dim() > 1 and state_of(source) is Filling.REAL:
            seen.batch_shapes.add(tuple(target.shape))

    def _write(self, args: Arguments, kwargs: Keywords) -> Any:
        operator = self.operator
        targets = operator.targets(args, kwargs)
        named = (value for name, value in kwargs.items() if name not in operator.written.values())
        inputs = tensors_in([*args[operator.name in _OVERWRITES :], *named])
        states, earlier_states = list(map(state_of, inputs)), list(map(state_of, targets))
        if _thread.is_in_collective:  # It copies out of buffers that NCCL has filled.
            states = [Filling.REAL if state is Filling.FRESH else state for state in states]
        seed = _seed(inputs + targets, kwargs) if operator.is_random else None
        updated = [item for item in targets if any(item is other for other in inputs)]
        if not self.computes_everything:
            updated = [item for item in updated if is_small(item) and Filling.BLANK not in states]

        with _undone(updated) if updated else nullcontext():
            result = operator.call(DispatchKey.CUDA, *args, **kwargs)

        outputs = targets + [item for item in tensors_in([result]) if not any(item is other for other in targets)]
        if operator.name in _CONVOLUTIONS:
            seen.convolution_bytes = max(seen.convolution_bytes, sum(item.nbytes for item in inputs + outputs))
        state = Filling.REAL if all(state is Filling.REAL for state in states) else Filling.INVENTED
        if state is Filling.INVENTED and (answer := self._if_finite(args)) is not None and is_small(outputs[0]):
            on_host(outputs[0]).fill_(answer)
            state = Filling.REAL
        elif not (self.computes_everything or _prepare_inputs(inputs, states, outputs)):
            state = Filling.BLANK
        else:
            with nullcontext() if seed is None else _seeded(seed):
                state = state if self._compute(args, kwargs, result) else Filling.BLANK
        _mark(outputs, earlier_states, state)
        return result

    def _compute(self, args: Arguments, kwargs: Keywords, result: Any) -> bool:
        try:
            named = {name: on_host(value) for name, value in kwargs.items()}
            computed = self.operator.call(DispatchKey.CPU, *on_host(args), **named)
            for wanted, found in zip(tensors_in([result]), tensors_in([computed]), strict=False):
                if wanted.shape == found.shape and wanted.data_ptr() != found.data_ptr():
                    on_host(wanted).copy_(found)
        except (RuntimeError, IndexError, TypeError):
            return False  # The CPU has no such kernel, or cannot make sense of what was invented.
        return True

    def _if_finite(self, args: Arguments) -> bool | None:
        """What a check for NaN or infinity says of a healthy run, or None for any other kernel."""
        name = self.operator.name
        if self.computes_everything:
            return None
        if name in ("eq", "ne") and args[0] is args[1]:
            return name == "eq"
        if name in ("eq", "ne") and isinstance(args[1], float) and math.isinf(args[1]):
            return name == "ne"
        return False if name in ("isnan", "isposinf", "isneginf") else None

    def _before_reading(self, tensors: list[Tensor], *, steers: bool) -> None:
        for item in () if self.computes_everything else tensors:
            if (state := state_of(item)) in _LACKING and (can_invent(item) if steers else is_small(item)):
                invent(item)
            is_news = steers and state is not Filling.REAL and len(seen.guesses) < _MOST_GUESSES
            if is_news and (place := innermost(stack(), "user", "library")):
                seen.guesses["{}:{}".format(*place)] = None

    def _read(self, args: Arguments, kwargs: Keywords) -> Any:
        """For a kernel whose answer, or the shape of it, depends on the values."""
        name, inputs = self.operator.name, tensors_in(args)
        state = Filling.REAL if all(state_of(item) is Filling.REAL for item in inputs) else Filling.INVENTED
        # Kernels check their arguments this way, and a script reads a float mostly to log it.
        self._before_reading(inputs, steers=name in _DECIDES_SHAPE or (_thread.depth == 1 and is_number_like(args[0])))
        if name == "_local_scalar_dense":
            return self.operator.call(DispatchKey.CUDA, *args)
        torch.cuda.current_stream(inputs[0].device).synchronize()
        computed = getattr(torch.ops.aten, name).default(*on_host(args))
        if isinstance(computed, bool):
            return computed
        found = tensors_in([computed])
        outputs = self.operator.targets(args, kwargs) or [item.new_empty(0, device=inputs[0].device) for item in found]
        for output, contents in zip(outputs, found, strict=True):
            on_host(output.resize_(contents.shape)).copy_(contents)
            set_state(output, state)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)


class Collective(Kernel):
    """NCCL's stand-in delivers the values, so what is received is worth as much as what was sent."""

    def run(self, args: Arguments, kwargs: Keywords) -> Any:
        tensors = tensors_in(args)
        states = set(map(state_of, tensors))
        _thread.is_in_collective = True
        try:
            result = self.operator.call(DispatchKey.CUDA, *args, **kwargs)
        finally:
            _thread.is_in_collective = False
        state = next(
            (state for state in (Filling.BLANK, Filling.INVENTED, Filling.REAL) if state in states), Filling.BLANK
        )
        for item in tensors:
            set_state(item, state if is_small(item) else Filling.BLANK)
        return result


def _prepare_inputs(inputs: list[Tensor], states: list[Filling], outputs: list[Tensor]) -> bool:
    """Whether the outputs are worth computing. Indices and masks are even where their inputs must be invented."""
    numbers = [item for item in outputs if is_number_like(item)]
    if not outputs or not all(map(is_small, numbers or outputs)) or Filling.WEIGHTS in states:
        return False
    lacking = [item for item, state in zip(inputs, states, strict=True) if state in _LACKING and item.is_cuda]
    if not numbers:
        return not lacking and all(map(can_invent, inputs))
    if not all(map(can_invent, lacking + outputs)):
        return False
    for item in lacking:
        invent(item)
    return True


def _mark(outputs: list[Tensor], earlier_states: list[Filling], state: Filling) -> None:
    """The first outputs existed before. Real values in a part of one make the rest no better than it was."""
    for index, item in enumerate(outputs):
        earlier = earlier_states[index] if index < len(earlier_states) else Filling.FRESH
        if item.is_cuda:
            is_partial = state is Filling.REAL and earlier is not Filling.FRESH and not fills_storage(item)
            set_state(item, earlier if is_partial else state)


@contextmanager
def _undone(tensors: list[Tensor]) -> Iterator[None]:
    """What a kernel calls in turn is computed too, and an update must not be applied twice."""
    copies = [on_host(item).clone() for item in tensors]
    yield
    for item, copy in zip(tensors, copies, strict=True):
        if item.shape == copy.shape:
            on_host(item).copy_(copy)


def _seed(tensors: list[Tensor], kwargs: Keywords) -> int:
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
