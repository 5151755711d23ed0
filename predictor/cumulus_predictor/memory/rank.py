"""The walk over one GPU's timeline that each way of sharing a job rewrites as one rank's."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from cumulus_predictor.memory.timeline import (
    EMA,
    GRADIENTS,
    OPTIMIZER_SCRATCH,
    OPTIMIZER_STATE,
    ROOT_UNIT,
    WEIGHTS,
    Timeline,
)
from cumulus_predictor.plan import Plan

ENTRY_UNIT, EXIT_UNIT = -1, -2
"""The embeddings and the head, where they are sharded apart."""


class Rank:
    """A strategy overrides the hooks. If it is sharded, each micro-batch of the source makes its gradients anew."""

    def __init__(self, source: Timeline, plan: Plan, *, splits_root: bool = False) -> None:
        self.source, self.plan, self.ranks = source, plan, plan.workload.gpu_count
        self.out = replace(
            source, events=[], sizes=source.sizes.copy(), kinds=source.kinds.copy(), phases=[], visits=[], streams={}
        )
        weights = sorted(tensor for tensor in source.units if source.kinds[tensor] == WEIGHTS)
        self.largest_weight_bytes = max((source.sizes[tensor] for tensor in weights), default=0)
        self.unit_bytes = self._unit_bytes(weights, splits_root)
        self.phase, self.unit = "load", ROOT_UNIT
        self.is_first_batch = self.is_last_batch = True
        """Among the micro-batches of one optimizer step."""
        self.unreduced: dict[int, list[int]] = {}
        """The whole gradients that each unit has made in this backward pass."""
        self._taken: set[int] = set()
        self._has_met_a_block = False

    def wrap(self) -> None:
        """Allocate what the strategy needs for good, as it takes over the model."""

    def begin(self, phase: str) -> None:
        """A phase starts."""

    def end(self, phase: str) -> None:
        """A phase is over."""

    def move(self, left: int, following: int | None) -> None:
        """Work has moved from `left` to `self.unit`. `following` is the next unit with weights in this phase."""

    def keeps_gradient(self) -> bool:
        """Whether a gradient that is made now lives on in `unreduced`, or is added to another and freed."""
        return True

    def rewrite(self) -> Timeline:
        marks = self._marks()
        ends = [position for position, _ in marks[1:]] + [len(self.source.events)]
        phases = [phase for _, phase in self.source.phases]
        started = 0
        for index, ((start, mark), end) in enumerate(zip(marks, ends, strict=True)):
            upcoming = next((unit for _, unit in marks[index + 1 : index + 4] if unit != ROOT_UNIT), None)
            following = upcoming if isinstance(upcoming, int) else None
            if isinstance(mark, str):
                self._next_phase(mark, phases[started + 1 : started + 2])
                started += 1
                if mark == "backward":
                    self.move(ROOT_UNIT, following)
            elif mark != self.unit:
                left, self.unit = self.unit, mark
                self._has_met_a_block |= mark > ROOT_UNIT
                self.move(left, following)
            for event in self.source.events[start:end]:
                self._copy(event)
        return self.out

    def shard_optimizer(self, *, in_fp32: bool) -> None:
        source, is_offloaded = self.source, self.plan.workload.offload != "none"
        widening = self.fp32_bytes if in_fp32 and source.trained_bytes else None
        for tensor, kind in enumerate(source.kinds):
            if kind in (OPTIMIZER_STATE, OPTIMIZER_SCRATCH):
                size = widening(source.sizes[tensor]) if widening else source.sizes[tensor]
                self.out.sizes[tensor] = 0 if is_offloaded else size // self.ranks
            elif kind == EMA and self.plan.shards_weights:
                self.out.sizes[tensor] //= self.ranks
        self.out.paged_bytes = 0 if is_offloaded else source.paged_bytes // self.ranks

    def fp32_bytes(self, size_bytes: int) -> int:
        """Of trained tensors that take `size_bytes` in the type that they compute in."""
        return max(size_bytes, size_bytes * 4 * self.source.trained_elements // max(1, self.source.trained_bytes))

    def bytes_of(self, tensors: Sequence[int]) -> int:
        return sum(self.source.sizes[tensor] for tensor in tensors)

    def take_gradients(self, unit: int) -> list[int]:
        """The caller frees them."""
        gradients = self.unreduced.pop(unit, [])
        self._taken.update(gradients)
        return gradients

    def _unit_bytes(self, weights: Sequence[int], splits_root: bool) -> Counter[int]:
        whole: Counter[int] = Counter()
        ends: Counter[int] = Counter()
        for tensor in weights:
            unit = self.source.units[tensor]
            whole[unit] += self.source.sizes[tensor]
            if unit == ROOT_UNIT:
                ends[EXIT_UNIT if len(whole) > 1 else ENTRY_UNIT] += self.source.sizes[tensor]
        # A head that is tied to the embeddings has next to no weights of its own, and keeps the two together.
        if splits_root and 0 < ends[ENTRY_UNIT] <= 2 * ends[EXIT_UNIT]:
            del whole[ROOT_UNIT]
            whole.update(ends)
        return whole

    def _marks(self) -> list[tuple[int, int | str]]:
        marks: list[tuple[int, int | str]] = [*self.source.phases, *self.source.visits]
        marks.sort(key=lambda mark: mark[0])
        if ENTRY_UNIT not in self.unit_bytes:
            return marks
        ways = {"forward": (ENTRY_UNIT, EXIT_UNIT), "backward": (EXIT_UNIT, ENTRY_UNIT)}
        split: list[tuple[int, int | str]] = []
        last = ROOT_UNIT
        for (position, mark), (_, following) in zip(marks, [*marks[1:], (0, "")], strict=True):
            split.append((position, last if mark == ROOT_UNIT and isinstance(following, str) else mark))
            if isinstance(mark, str) and mark in ways:
                first, last = ways[mark]
                split.append((position, first))
        return split

    def _next_phase(self, phase: str, following: Sequence[str]) -> None:
        if self.phase == "load" and phase != "load":
            self.wrap()
        self.end(self.phase)
        if phase == "forward":
            self.is_first_batch = self.phase != "backward"
        self.is_last_batch = "forward" not in following
        self.phase, self.unit, self._has_met_a_block = phase, ROOT_UNIT, False
        self.out.begin(phase)
        self.begin(phase)

    def _copy(self, event: int) -> None:
        tensor = abs(event)
        kind, unit = self.source.kinds[tensor], self.source.units.get(tensor)
        if self.phase == "load" and self.plan.shards_weights and (unit is not None or kind not in (WEIGHTS, EMA)):
            return  # Only this rank's shard of each unit reaches the GPU.
        if tensor in self._taken:
            return
        self.out.events.append(event)
        if kind != GRADIENTS or unit is None or not self.plan.sharded:
            return
        if event < 0:
            for gradients in self.unreduced.values():
                if tensor in gradients:
                    gradients.remove(tensor)
        elif self.keeps_gradient():
            if unit == ROOT_UNIT and ENTRY_UNIT in self.unit_bytes:
                unit = ENTRY_UNIT if self._has_met_a_block else EXIT_UNIT
            self.unreduced.setdefault(unit, []).append(tensor)
        else:
            self._taken.add(tensor)
            self.out.free(tensor)
