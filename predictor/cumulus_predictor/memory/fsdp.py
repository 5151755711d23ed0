"""One rank under FSDP, which gathers a block's weights while it computes, and keeps only shards between steps."""

from abc import ABC, abstractmethod

from cumulus_predictor.memory.rank import EXIT_UNIT, Rank
from cumulus_predictor.memory.timeline import COMMUNICATION, GRADIENTS, ROOT_UNIT, WEIGHTS, Timeline
from cumulus_predictor.plan import Plan

_GATHERS_IN_FLIGHT = 2  # FSDP lets the CPU run this many blocks ahead of the GPU.
_GATHER_STREAM, _REDUCE_STREAM = 1, 2


class _FullySharded(Rank, ABC):
    """What the two versions have in common."""

    def __init__(self, source: Timeline, plan: Plan, *, splits_root: bool = False) -> None:
        super().__init__(source, plan, splits_root=splits_root)
        self.is_offloaded = plan.workload.offload == "parameters"
        self.gathered: dict[int, int] = {}
        self.deferred: dict[int, list[int]] = {}
        """Whole gradients that wait for the step's last micro-batch."""
        self.shards: dict[int, int] = {}
        # A traced module may be Lightning's, whose gradients go late whatever the workload says.
        self._frees_shards = "backward" if plan.model.is_factory and plan.frees_gradients else plan.frees_gradients
        self.shard_optimizer(in_fp32=plan.has_fp32_shards)
        blocks = [size for unit, size in self.unit_bytes.items() if unit > ROOT_UNIT]
        self.out.delayed_bytes = _GATHERS_IN_FLIGHT * max(blocks, default=0)

    @property
    def defers(self) -> bool:
        return self.plan.habits.defers_reduction and not self.is_last_batch

    def wrap(self) -> None:
        if self.is_offloaded:
            return
        for size in self.unit_bytes.values():
            self.out.allocate(size * (2 if self.plan.narrowed else 1) // self.ranks, WEIGHTS)
        if self.plan.has_fp32_shards and not self.plan.narrowed:
            trained = self.source.trained_bytes
            self.out.allocate((self.fp32_bytes(trained) - trained) // self.ranks, WEIGHTS)

    def begin(self, phase: str) -> None:
        if phase == self._frees_shards and self.is_first_batch:
            self.free_shards()
        if phase == "forward":
            self.gather(ROOT_UNIT)  # The outermost unit stays whole until the backward pass ends.

    def end(self, phase: str) -> None:
        if phase == "backward":
            for unit in sorted({*self.gathered, *self.unreduced}, reverse=True):
                self.finish_backward(unit)

    @abstractmethod
    def gather(self, unit: int) -> None:
        """Make the unit's weights whole, unless they are."""

    @abstractmethod
    def finish_backward(self, unit: int) -> None:
        """Let go of the unit's weights, and reduce its gradients unless that is deferred."""

    def on_stream(self, size_bytes: int, kind: str, stream: int) -> int:
        tensor = self.out.allocate(size_bytes, kind)
        self.out.streams[tensor] = stream
        return tensor

    def reshard(self, unit: int) -> None:
        if unit in self.gathered:
            self.out.free(self.gathered.pop(unit))

    def keep_shard(self, unit: int, whole_bytes: int) -> None:
        if unit not in self.shards:
            size = self.fp32_bytes(whole_bytes) if self.plan.has_fp32_shards else whole_bytes
            self.shards[unit] = self.on_stream(size // self.ranks, GRADIENTS, _REDUCE_STREAM)

    def free_shards(self) -> None:
        self.out.free(*self.shards.values())
        self.shards.clear()


class Fsdp(_FullySharded):
    """The first version: a unit is one flat parameter."""

    def end(self, phase: str) -> None:
        super().end(phase)
        if phase == "backward" and self.is_offloaded:
            self.free_shards()

    def move(self, left: int, following: int | None) -> None:
        # Going backward, each unit fetches the next. Where adapters are units, only a block's last one fetches a block.
        fetches_late = bool(self.plan.lora_rank) and self.plan.habits.shards_adapters_apart
        following = following if self.phase == "backward" else None
        if left != ROOT_UNIT and self.phase == "backward":
            if following is not None and self.unit == ROOT_UNIT:
                self.gather(following)
            self.finish_backward(left)
        elif left != ROOT_UNIT:
            self.reshard(left)
        self.gather(self.unit)
        if following is not None and (self.unit == ROOT_UNIT or not fetches_late):
            self.gather(following)

    def gather(self, unit: int) -> None:
        if unit not in self.gathered:
            self.gathered[unit] = self.on_stream(self.unit_bytes[unit], COMMUNICATION, _GATHER_STREAM)

    def finish_backward(self, unit: int) -> None:
        """Autograd joins the gradients into the flat parameter's, and only then does FSDP's hook run."""
        if not (gradients := self.take_gradients(unit)):
            self.reshard(unit)
            return
        size = self.bytes_of(gradients)
        is_kept = self.defers and unit not in self.deferred
        flat = self.out.allocate(size, GRADIENTS if is_kept else COMMUNICATION)
        self.out.free(*gradients)
        self.reshard(unit)
        if is_kept:
            self.deferred[unit] = [flat]
            return
        if not self.defers:
            self.keep_shard(unit, size)
            self.out.free(*self.deferred.pop(unit, ()))
        self.out.free(flat)


class Fsdp2(_FullySharded):
    """`fully_shard`: parameters are copied out of the buffer that gathers them, and gradients into another."""

    def __init__(self, source: Timeline, plan: Plan) -> None:
        super().__init__(source, plan, splits_root=plan.habits.shards_ends_apart and plan.transformers >= (5, 0))
        self._prefetched: dict[int, int] = {}
        self._last_gather: list[int] = []
        self._last_reduction: list[int] = []

    def keeps_gradient(self) -> bool:
        return self.is_first_batch or not self.plan.habits.defers_reduction

    def end(self, phase: str) -> None:
        super().end(phase)
        if phase == "backward":
            for unit in list(self.deferred):
                self.finish_backward(unit)
        self.out.free(*self._last_gather, *self._last_reduction, *self._prefetched.values())
        self._last_gather, self._last_reduction, self._prefetched = [], [], {}
        if phase == "forward" and self.plan.has_reference_model:
            # TRL shards it as a single unit. It is half of all weights, and is there twice while it is copied out.
            self.out.pulse(COMMUNICATION, *[sum(self.unit_bytes.values()) // 2] * 2)

    def move(self, left: int, following: int | None) -> None:
        if self.phase == "backward" and left != ROOT_UNIT:
            self.finish_backward(left)
        elif left not in (ROOT_UNIT, EXIT_UNIT):
            self.reshard(left)
        self.gather(self.unit)
        fetches = self.phase == "backward" and self.unit != EXIT_UNIT  # The head's hook comes after the loss's peak.
        if fetches and following is not None and following not in {*self.gathered, *self._prefetched}:
            self._prefetched[following] = self.on_stream(self.unit_bytes[following], COMMUNICATION, _GATHER_STREAM)

    def gather(self, unit: int) -> None:
        """Going forward, a buffer lives until the next one has been copied out, so that the two can overlap."""
        if unit in self.gathered or not (size := self.unit_bytes[unit]):
            return
        buffer = self._prefetched.pop(unit, None) or self.on_stream(size, COMMUNICATION, _GATHER_STREAM)
        self.gathered[unit] = self.out.allocate(size, COMMUNICATION)
        if self.phase == "forward":
            self.out.free(*self._last_gather)
            self._last_gather = [buffer]
        else:
            self.out.free(buffer)

    def finish_backward(self, unit: int) -> None:
        self.reshard(unit)
        gradients = self.deferred.pop(unit, []) + self.take_gradients(unit)
        if gradients and self.defers:
            self.deferred[unit] = gradients
        elif gradients:
            size = self.bytes_of(gradients)
            self.out.free(*self._last_reduction)
            self._last_reduction = [self.out.allocate(size, COMMUNICATION)]
            self.out.free(*gradients)
            self.keep_shard(unit, size)
            if self.is_offloaded:
                self.free_shards()
