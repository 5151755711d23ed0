"""Every allocation of a few training steps, in order. The formula and the trace each produce one."""

from bisect import bisect_right
from dataclasses import dataclass, field
from itertools import accumulate
from operator import neg

WEIGHTS = "weights"
GRADIENTS = "gradients"
OPTIMIZER_STATE = "optimizer state"
OPTIMIZER_SCRATCH = "optimizer scratch"
EMA = "EMA weights"
ACTIVATIONS = "activations"
LOGITS = "logits and loss"
KV_CACHE = "KV cache"
BACKWARD_SCRATCH = "backward scratch"
COMMUNICATION = "communication buffers"
WORKSPACE = "cuBLAS workspace"
PER_BATCH = (ACTIVATIONS, LOGITS, KV_CACHE, BACKWARD_SCRATCH)

ROOT_UNIT = 0


@dataclass(frozen=True)
class Peak:
    """The moment when most bytes are live."""

    size_bytes: int
    phase: str
    breakdown: dict[str, int]


@dataclass
class Timeline:
    """Tensors are numbered from 1. In `events`, n allocates tensor n and -n frees it."""

    events: list[int] = field(default_factory=list)
    sizes: list[int] = field(default_factory=lambda: [0])
    kinds: list[str] = field(default_factory=lambda: [""])
    phases: list[tuple[int, str]] = field(default_factory=lambda: [(0, "load")])
    """Where in `events` each phase starts: load, forward, backward or optimizer."""
    visits: list[tuple[int, int]] = field(default_factory=list)
    """Where in `events` work moves to another unit. A unit is one of the repeated blocks, or the rest of the model."""
    units: dict[int, int] = field(default_factory=dict)
    """The unit of each weight and gradient that can be sharded."""
    streams: dict[int, int] = field(default_factory=dict)
    """Tensors made on another CUDA stream than the default one. Streams share no cached memory."""
    interior: list[range] = field(default_factory=list, compare=False)
    """The tensors of blocks that are known to lie between two others that do just the same."""
    trained_elements: int = 0
    trained_bytes: int = 0
    paged_bytes: int = 0
    """Optimizer state in unified memory, which PyTorch does not count."""
    delayed_bytes: int = 0
    """Freed memory that the allocator cannot reuse yet, because another stream may still be reading it."""
    notes: tuple[str, ...] = ()
    """What the user should know about how it was made."""

    def number(self, size_bytes: int, kind: str) -> int:
        """A new tensor, not allocated yet."""
        self.sizes.append(size_bytes)
        self.kinds.append(kind)
        return len(self.sizes) - 1

    def allocate(self, size_bytes: int, kind: str) -> int:
        tensor = len(self.sizes)
        self.sizes.append(size_bytes)
        self.kinds.append(kind)
        self.events.append(tensor)
        return tensor

    def free(self, *tensors: int) -> None:
        self.events.extend([-tensor for tensor in tensors])

    def pulse(self, kind: str, *sizes: int) -> None:
        """Scratch tensors that are all live for one moment."""
        self.free(*[self.allocate(size, kind) for size in sizes])

    def begin(self, phase: str) -> None:
        self.phases.append((len(self.events), phase))

    def visit(self, unit: int) -> None:
        self.visits.append((len(self.events), unit))

    def phase_at(self, position: int) -> str:
        return self.phases[bisect_right(self.phases, position, key=lambda phase: phase[0]) - 1][1]

    def peak(self) -> Peak:
        sizes = self.sizes
        live = list(accumulate([sizes[event] if event > 0 else -sizes[-event] for event in self.events]))
        position = live.index(max(live))
        breakdown: dict[str, int] = {}
        before = self.events[: position + 1]
        for tensor in set(before).difference(map(neg, before)):
            if tensor > 0:
                kind = self.kinds[tensor]
                breakdown[kind] = breakdown.get(kind, 0) + self.sizes[tensor]
        return Peak(live[position], self.phase_at(position), breakdown)
