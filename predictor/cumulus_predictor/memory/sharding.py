"""Turns one GPU's timeline into one rank's, under DDP, FSDP or ZeRO."""

from collections import Counter
from dataclasses import replace

from cumulus.units import MIB
from cumulus_predictor.memory.serving import serve
from cumulus_predictor.memory.timeline import (
    COMMUNICATION,
    EMA,
    GRADIENTS,
    OPTIMIZER_SCRATCH,
    OPTIMIZER_STATE,
    ROOT_UNIT,
    WEIGHTS,
    Timeline,
)
from cumulus_predictor.plan import Plan

_DDP_BUCKET = 25 * MIB
_ZERO_BUCKET_ELEMENTS = 500_000_000
_GATHERS_IN_FLIGHT = 2  # FSDP lets the CPU run this many blocks ahead of the GPU.
_GATHER_STREAM, _REDUCE_STREAM = 1, 2


def distribute(timeline: Timeline, plan: Plan) -> Timeline:
    """`timeline` as it is on each of the plan's ranks."""
    if plan.server:
        return serve(timeline, plan.server, plan.workload.gpu_count)
    if plan.workload.sharding in (None, "none"):
        return timeline
    return _ShardedRank(timeline, plan).rewrite()


class _ShardedRank:
    def __init__(self, source: Timeline, plan: Plan) -> None:
        self.source = source
        self.out = replace(
            source, events=[], sizes=source.sizes.copy(), kinds=source.kinds.copy(), phases=[], visits=[], streams={}
        )
        self.ranks = plan.workload.gpu_count
        self.strategy = plan.workload.sharding or "none"
        self.shards_weights = plan.shards_weights
        self.shard_widening = 2 if plan.narrowed and self.strategy == "fsdp" else 1
        self.shards_gradients = self.shards_weights or self.strategy == "zero2"
        self.unit_bytes: Counter[int] = Counter()
        for tensor, unit in source.units.items():
            if source.kinds[tensor] == WEIGHTS:
                self.unit_bytes[unit] += source.sizes[tensor]
        self.phase = "load"
        self.unit = ROOT_UNIT
        self.gathered: dict[int, int] = {}
        self.unreduced: dict[int, list[int]] = {}
        self.gradient_shards: dict[int, int] = {}
        self.replaced: set[int] = set()
        self.buckets: list[int] = []

    def rewrite(self) -> Timeline:
        source = self.source
        self._resize_optimizer()
        if self.shards_weights:
            blocks = [size for unit, size in self.unit_bytes.items() if unit != ROOT_UNIT]
            self.out.delayed_bytes = _GATHERS_IN_FLIGHT * max(blocks, default=0)
        marks: list[tuple[int, int | str]] = [*source.phases, *source.visits]
        marks.sort(key=lambda mark: mark[0])
        ends = [position for position, _ in marks[1:]] + [len(source.events)]
        for index, ((start, mark), end) in enumerate(zip(marks, ends, strict=True)):
            if isinstance(mark, str):
                self._begin(mark)
            else:
                self._visit(mark, upcoming=[unit for _, unit in marks[index + 1 : index + 3]])
            for event in source.events[start:end]:
                self._copy(event)
        return self.out

    def _resize_optimizer(self) -> None:
        if self.strategy == "ddp":
            return
        source = self.source
        # DeepSpeed keeps its state in fp32 whatever the weights are; FSDP keeps its shards' own type.
        widening = 1.0
        if (self.strategy != "fsdp" or self.shard_widening > 1) and source.trained_bytes:
            widening = max(1.0, 4 * source.trained_elements / source.trained_bytes)
        for tensor, kind in enumerate(source.kinds):
            if kind in (OPTIMIZER_STATE, OPTIMIZER_SCRATCH):
                self.out.sizes[tensor] = round(source.sizes[tensor] * widening / self.ranks)
            elif kind == EMA and self.shards_weights:
                self.out.sizes[tensor] //= self.ranks
        self.out.paged_bytes //= self.ranks

    def _copy(self, event: int) -> None:
        tensor = abs(event)
        kind, unit = self.source.kinds[tensor], self.source.units.get(tensor)
        if self.phase == "load" and self.shards_weights and (unit is not None or kind not in (WEIGHTS, EMA)):
            return  # Only this rank's shard of each unit reaches the GPU.
        if tensor in self.replaced:
            if unit in self.gradient_shards:
                self.out.free(self.gradient_shards.pop(unit))
            return
        if event > 0 and kind == GRADIENTS and unit is not None and self.shards_gradients:
            self.unreduced.setdefault(unit, []).append(tensor)
        self.out.events.append(event)

    def _begin(self, phase: str) -> None:
        if self.phase == "load" and phase != "load":
            self._wrap()
        elif self.phase == "backward":
            for unit in list(self.unreduced):
                self._reduce(unit)
            for unit in list(self.gathered):
                self.out.free(self.gathered.pop(unit))
        elif self.phase == "optimizer" and self.buckets:
            self._rebuild_buckets()
        self.phase = phase
        self.out.begin(phase)
        if phase == "forward":
            self._gather(ROOT_UNIT)  # The outermost unit stays whole until the backward pass ends.
        elif phase == "optimizer" and self.strategy.startswith("zero") and self._is_mixed():
            self.out.pulse(OPTIMIZER_SCRATCH, 4 * self.source.trained_elements // self.ranks)  # fp32 gradients.

    def _is_mixed(self) -> bool:
        return self.source.trained_bytes < 4 * self.source.trained_elements

    def _wrap(self) -> None:
        """What the strategy allocates once, when it takes over the model."""
        source = self.source
        if self.shards_weights:
            for size in self.unit_bytes.values():
                self.out.allocate(size * self.shard_widening // self.ranks, WEIGHTS)
        if self.strategy == "ddp":
            self.buckets = [self.out.allocate(source.trained_bytes, COMMUNICATION)]
        elif self.strategy != "fsdp" and source.trained_elements:
            if self._is_mixed():
                self.out.allocate(4 * source.trained_elements // self.ranks, OPTIMIZER_STATE)  # fp32 master weights.
            share = min(1.0, _ZERO_BUCKET_ELEMENTS / source.trained_elements)
            self.out.allocate(round(source.trained_bytes * share), COMMUNICATION)

    def _rebuild_buckets(self) -> None:
        """DDP starts with one bucket for all gradients, and splits it once it has seen their order."""
        self.out.free(self.buckets.pop())
        count = min(1000, 1 + self.source.trained_bytes // _DDP_BUCKET)
        for _ in range(count):
            self.out.allocate(self.source.trained_bytes // count, COMMUNICATION)

    def _visit(self, unit: int, upcoming: list[int | str]) -> None:
        left, self.unit = self.unit, unit
        if left != ROOT_UNIT:
            if left in self.gathered:
                self.out.free(self.gathered.pop(left))
            if left in self.unreduced:
                self._reduce(left)
        self._gather(unit)
        if self.phase == "backward" and unit != ROOT_UNIT:
            for following in upcoming:  # The next block's weights are fetched while this one computes.
                if isinstance(following, int):
                    self._gather(following)

    def _gather(self, unit: int) -> None:
        if self.shards_weights and unit not in self.gathered:
            self.gathered[unit] = self.out.allocate(self.unit_bytes[unit], COMMUNICATION)
            self.out.streams[self.gathered[unit]] = _GATHER_STREAM

    def _reduce(self, unit: int) -> None:
        """A unit's gradients are joined into one flat tensor, of which this rank keeps its share."""
        gradients = self.unreduced.pop(unit)
        size = sum(self.source.sizes[tensor] for tensor in gradients)
        flat = self.out.allocate(size, COMMUNICATION)
        self.out.free(*gradients)
        self.replaced.update(gradients)
        if unit not in self.gradient_shards:
            self.gradient_shards[unit] = self.out.allocate(size * self.shard_widening // self.ranks, GRADIENTS)
            self.out.streams[self.gradient_shards[unit]] = _REDUCE_STREAM
        self.out.free(flat)
