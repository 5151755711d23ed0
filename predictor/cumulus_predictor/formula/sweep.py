"""The formula for many batch sizes and lengths at once: the same live tensors, without the allocator's replay."""

from collections.abc import Hashable, Iterator, Sequence

import numpy as np

from cumulus_predictor.formula.polynomials import ScalableTimeline
from cumulus_predictor.memory.allocator import SMALLEST_OWN_SEGMENT
from cumulus_predictor.memory.footprint import Footprint, without_replay
from cumulus_predictor.memory.timeline import Peak
from cumulus_predictor.plan import Plan

_CELLS_AT_A_TIME = 15_000
"""Rows times moments. Larger arrays are slower, since each one takes fresh pages from the kernel."""


class Sweep:
    """Tensors of one size on one stream are a class, and `_counts` says how many of each are live at each moment."""

    def __init__(self, plan: Plan) -> None:
        self._scalable = ScalableTimeline(plan)
        self._timeline = timeline = self._scalable.timeline
        keys: list[Hashable] = [*timeline.sizes]
        for tensor, stream in timeline.streams.items():
            keys[tensor] = timeline.sizes[tensor], stream
        examples, classes = _classify(keys)
        self._streams = np.array([timeline.streams.get(tensor, 0) for tensor in examples])
        self._columns = np.array([timeline.sizes[tensor] for tensor in examples])
        examples, kinds = _classify(timeline.kinds)
        self._kind_names = [timeline.kinds[tensor] for tensor in examples]
        events = np.array(timeline.events)
        self._signs, self._classes, self._kinds = np.sign(events), classes[np.abs(events)], kinds[np.abs(events)]
        self._moments, self._counts = self._possible_peaks(events)
        self._counts_by_kind: dict[int, np.ndarray] = {}

    def footprints(self, plans: Sequence[Plan]) -> Iterator[Footprint]:
        rows = 1 + _CELLS_AT_A_TIME // len(self._moments)
        for start in range(0, len(plans), rows):
            some = plans[start : start + rows]
            sizes = self._scalable.sizes(some)[:, self._columns]
            positions = self._moments[(sizes @ self._counts).argmax(axis=1)]
            streams = (self._streams == stream for stream in set(self._streams.tolist()))
            segments = np.sum([_segment_bytes(sizes[:, own], self._counts[own]) for own in streams], axis=0)
            for plan, own_sizes, position, held in zip(some, sizes, positions.tolist(), segments, strict=True):
                yield without_replay(plan, self._timeline, self._peak(own_sizes, position), int(held))

    def _possible_peaks(self, events: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The positions at which memory is highest for some batch and length, and the counts there."""
        # Through the blocks between two that are alike, memory changes at an even rate, so no peak is there.
        outer = np.ones(len(self._timeline.sizes), bool)
        for between in self._timeline.interior:
            outer[between.start : between.stop] = False
        last_of_a_rise = (events > 0) & (np.append(events[1:], -1) < 0) & outer[np.abs(events)]
        moments = np.flatnonzero(last_of_a_rise)
        changes = self._tally(last_of_a_rise.cumsum() - last_of_a_rise, len(moments), moments[-1])
        grew, shrank = (changes > 0).any(axis=1), (changes < 0).any(axis=1)
        outdone_by_next = np.append(grew & ~shrank, False)[1:]
        kept = grew & ~outdone_by_next
        return moments[kept], np.ascontiguousarray(changes.cumsum(axis=0)[kept].T)

    def _peak(self, sizes: np.ndarray, position: int) -> Peak:
        if position not in self._counts_by_kind:
            self._counts_by_kind[position] = self._tally(self._kinds, len(self._kind_names), position)
        totals = map(round, (self._counts_by_kind[position] @ sizes).tolist())
        breakdown = {kind: size for kind, size in zip(self._kind_names, totals, strict=True) if size > 0}
        return Peak(sum(breakdown.values()), self._timeline.phase_at(position), breakdown)

    def _tally(self, groups: np.ndarray, group_count: int, last: int) -> np.ndarray:
        """The net number of tensors of each class that each group of events made, up to the event at `last`."""
        width = len(self._columns)
        cells = (groups * width + self._classes)[: last + 1]
        return np.bincount(cells, self._signs[: last + 1], group_count * width).reshape(group_count, width)


def _classify(keys: Sequence[Hashable]) -> tuple[list[int], np.ndarray]:
    """One position of each distinct key, and for every position, which of those keys it has."""
    positions = dict(zip(keys, range(len(keys)), strict=True))
    ranks = {key: rank for rank, key in enumerate(positions)}
    return list(positions.values()), np.fromiter(map(ranks.__getitem__, keys), int, len(keys))


def _segment_bytes(sizes: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """For each row of `sizes`, what an allocator would hold that never wasted a gap.

    A large tensor fits only in a segment that was made for one at least as large. So from the largest class down, each
    makes segments for whatever its own and the larger tensors need beyond those made so far. The rest share segments.
    """
    large = np.where(sizes < SMALLEST_OWN_SEGMENT, 0, sizes)
    order = np.argsort(-large, axis=1)[:, : np.count_nonzero(large, axis=1).max()]
    shortfall = np.zeros((len(sizes), counts.shape[1]))
    held = np.zeros(len(sizes))
    for classes, size in zip(order.T, np.take_along_axis(large, order, axis=1).T, strict=True):
        shortfall += size[:, None] * counts[classes]
        made = np.maximum.accumulate(np.maximum(shortfall, 0), axis=1)
        shortfall -= made
        held += made[:, -1]
    shortfall += (sizes - large) @ counts
    held += shortfall.max(axis=1, initial=0)
    return held
