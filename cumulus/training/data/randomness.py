"""Random generators: finding them, saving them, and repeating what an iterator drew from them."""

import array
import ctypes
import inspect
import itertools
import marshal
import random
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch

States = dict[str, bytes]
SEEDS_EACH_PASS = "SeedableRandomSampler"
"""Accelerate's. Its generator follows from its `initial_seed` and the epoch."""

_GENERATOR_TYPES = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)
_LOADING_METHODS = ("__getitem__", "__getitems__", "__iter__", "__call__")
_NOT_SEARCHED = ("trainer", "_iterator")
_LIBRARIES = ("torch", "lightning", "pytorch_lightning", "numpy", "builtins")
_MOST_OBJECTS_SEARCHED = 2000
_MOST_ITEMS_SEARCHED = 32
_DEEPEST_SEARCH = 8
_MOST_TAPED_STATES = 2048
_TWISTER_BYTES = 625 * 4


def _read(generator: Any) -> bytes:
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes()
    if isinstance(generator, np.random.MT19937):
        return ctypes.string_at(generator.ctypes.state_address, _TWISTER_BYTES)
    # Unlike pickle, marshal runs no code when it loads. Its version 2 gives equal bytes for equal values.
    if isinstance(generator, np.random.Generator):
        return marshal.dumps(_as_lists(generator.bit_generator.state), 2)
    if generator is np.random or isinstance(generator, np.random.RandomState):
        return marshal.dumps(_as_lists(generator.get_state(legacy=False)), 2)
    version, words, spare_normal = generator.getstate()
    return marshal.dumps((version, array.array("I", words).tobytes(), spare_normal), 2)


def _write(generator: Any, state: bytes) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
    elif isinstance(generator, np.random.MT19937):
        ctypes.memmove(generator.ctypes.state_address, state[:_TWISTER_BYTES].ljust(_TWISTER_BYTES), _TWISTER_BYTES)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = marshal.loads(state)
    elif generator is np.random or isinstance(generator, np.random.RandomState):
        generator.set_state(marshal.loads(state))
    else:
        version, words, spare_normal = marshal.loads(state)
        generator.setstate((version, tuple(array.array("I", words)), spare_normal))


def _as_lists(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _as_lists(item) for name, item in value.items()}
    return value.tolist() if isinstance(value, np.ndarray) else value


class Generators:
    """The global generators of torch, NumPy and Python, and the given others, by name."""

    def __init__(self, own: Mapping[str, Any] | None = None) -> None:
        self.own = dict(own or {})
        self._all = {"torch": torch.default_generator, "numpy": np.random, "random": random, **self.own}

    def quick(self) -> "Generators":
        """For use at every batch. NumPy's own `get_state` takes longer than all the others together, so this reads
        its twister directly, and leaves out the spare normal variate that NumPy keeps beside it."""
        twister = np.random.mtrand.get_bit_generator()
        return Generators({**self.own, "numpy": twister} if isinstance(twister, np.random.MT19937) else self.own)

    def capture(self) -> States:
        return {name: _read(generator) for name, generator in self._all.items()}

    def capture_own(self) -> States:
        return {name: _read(generator) for name, generator in self.own.items()}

    def restore(self, states: States) -> None:
        for name, state in states.items():
            if name in self._all:
                _write(self._all[name], state)

    def missing(self, states: States) -> list[str]:
        return [name for name in states if name not in self._all]

    @contextmanager
    def preserved(self) -> Iterator[None]:
        states = self.capture()
        try:
            yield
        finally:
            self.restore(states)


class RandomState:
    """Host generators, and that of the device which a rank trains on."""

    def __init__(self, device: torch.device, own: Mapping[str, Any] | None = None) -> None:
        self._device, self._generators = device, Generators(own)

    def capture(self) -> dict[str, Any]:
        on_gpu = torch.cuda.get_rng_state(self._device) if self._device.type == "cuda" else None
        return {"host": self._generators.capture(), "gpu": on_gpu}

    def restore(self, state: dict[str, Any]) -> None:
        self._generators.restore(state["host"])
        if state["gpu"] is None or self._device.type != "cuda":
            return
        # Setting it, even to what it is, makes cuDNN seed the dropout of its recurrent layers anew.
        if not torch.equal(state["gpu"], torch.cuda.get_rng_state(self._device)):
            torch.cuda.set_rng_state(state["gpu"], self._device)


def chosen_seed() -> int | None:
    """None if the script has set none. torch then makes up one of 64 bits."""
    seed = torch.initial_seed()
    return seed if seed < 2**32 else None


def has_cudnn_dropout(module: torch.nn.Module, device: torch.device) -> bool:
    """cuDNN keeps a generator of its own for that, which PyTorch gives no way to read."""
    layers = (part for part in module.modules() if isinstance(part, torch.nn.RNNBase))
    uses_cudnn = device.type == "cuda" and torch.backends.cudnn.enabled
    return bool(uses_cudnn) and any(layer.dropout and layer.training for layer in layers)


def is_generator(value: object) -> bool:
    return isinstance(value, _GENERATOR_TYPES) and not isinstance(value, random.SystemRandom)


def find_generators(**roots: object) -> dict[str, Any]:
    """Generator objects in the attributes of `roots`, or in the closures and globals that their code names."""
    found = {}
    seen: dict[int, object] = {}
    queue = deque((name, root, 0) for name, root in roots.items())
    while queue and len(seen) < _MOST_OBJECTS_SEARCHED:
        path, value, depth = queue.popleft()
        if id(value) in seen or isinstance(value, str | bytes | int | float | torch.Tensor | np.ndarray | None):
            continue
        seen[id(value)] = value
        if is_generator(value):
            found[path] = value
        elif depth < _DEEPEST_SEARCH:
            queue.extend((f"{path}.{name}", part, depth + 1) for name, part in _parts(value))
    return found


def _parts(value: Any) -> Iterator[tuple[object, object]]:
    if isinstance(value, list | tuple):
        yield from enumerate(value[:_MOST_ITEMS_SEARCHED])
    elif isinstance(value, dict):
        yield from itertools.islice(value.items(), _MOST_ITEMS_SEARCHED)
    elif isinstance(value, partial):
        yield from {"func": value.func, "args": value.args, "keywords": value.keywords}.items()
    elif inspect.ismethod(value):
        yield from {"self": value.__self__, "function": value.__func__}.items()
    elif inspect.isfunction(value):
        if (value.__module__ or "").partition(".")[0] not in _LIBRARIES:
            yield from ((name, value.__globals__.get(name)) for name in value.__code__.co_names)
            for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
                with suppress(ValueError):  # The variable has not been assigned yet.
                    yield name, cell.cell_contents
    elif not (inspect.ismodule(value) or inspect.isclass(value) or type(value).__name__ == SEEDS_EACH_PASS):
        # What a trainer or a running iterator leads to differs between a fresh and a resumed run.
        yield from (item for item in getattr(value, "__dict__", {}).items() if not item[0].endswith(_NOT_SEARCHED))
        yield from ((name, getattr(type(value), name, None)) for name in _LOADING_METHODS)


@dataclass
class DrawLog:
    """What it takes to make an iterator repeat its items, although training uses the same generators in between.

    A draw is noted only if it used a generator that something else had moved since the last draw that used it.
    """

    watch_every_draw: bool = True
    """If False, the iterator is known to take all of its randomness at the first draw."""
    entries: dict[int, States] = field(default_factory=dict)
    left_at: States = field(default_factory=dict)
    length: int = 0
    overflowed: bool = False
    cursor: int = 0

    def draw(self, iterator: Iterator[Any], generators: Generators) -> Any:
        """The next item: repeated while the cursor is behind the end of the tape, and recorded after that."""
        number = self.cursor
        self.cursor += 1
        if number < self.length:
            generators.restore(self.entries.get(number, {}))
            return next(iterator)
        self.length = self.cursor
        if number and (self.overflowed or not self.watch_every_draw):
            return next(iterator)
        before = generators.capture()
        try:
            return next(iterator)
        finally:
            self._note(number, before, generators.capture())

    def skip(self, iterator: Iterator[Any], generators: Generators, count: int) -> None:
        """Repeat the draws before number `count`, and drop their items."""
        for stop in sorted({*(number for number in self.entries if self.cursor < number < count), count}):
            if stop > self.cursor:
                generators.restore(self.entries.get(self.cursor, {}))
                deque(itertools.islice(iterator, stop - self.cursor), maxlen=0)
                self.cursor = stop

    def cut(self) -> None:
        """Forget what lies beyond the cursor, so that the next draw is a new one."""
        self.entries = {number: states for number, states in self.entries.items() if number < self.cursor}
        self.length = self.cursor

    def _note(self, number: int, before: States, after: States) -> None:
        used = [name for name in after if after[name] != before[name]]
        if moved := {name: before[name] for name in used if before[name] != self.left_at.get(name)}:
            self.entries[number] = moved
            self.overflowed = len(self.entries) >= _MOST_TAPED_STATES
        self.left_at.update({name: after[name] for name in used})
