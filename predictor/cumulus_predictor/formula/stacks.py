"""Writes out the repeated blocks that the formula skipped.

Of a stack of like blocks, the formula runs five. The outer two meet the rest of the model. The middle one meets only
blocks like itself, so each skipped block does just what it does, to tensors whose numbers are moved on by one block.
The result is the timeline that running every block would give.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import NamedTuple

from cumulus_predictor.memory.timeline import ROOT_UNIT, Timeline

BLOCKS_RUN = 5
MIDDLE = 2


class Mark(NamedTuple):
    """The lengths of a timeline's lists at one moment."""

    events: int
    tensors: int
    visits: int
    phases: int

    @classmethod
    def of(cls, timeline: Timeline) -> "Mark":
        return cls(len(timeline.events), len(timeline.sizes), len(timeline.visits), len(timeline.phases))


@dataclass
class Crossing:
    """One way through a stack, with a mark at each of the four gaps between the blocks that ran."""

    skipped: int
    backward: bool = False
    marks: list[Mark] = field(default_factory=list)

    def inner_blocks(self) -> Iterable[tuple[Mark, Mark, Sequence[int]]]:
        """Where each starts and ends, and the depths that it is seen from, counted from the middle block's own."""
        depths = range(self.skipped, -1, -1) if self.backward else range(self.skipped + 1)
        return zip(self.marks, self.marks[1:], (depths[:1], depths, depths[-1:]), strict=False)


class Expansion:
    """Seen from a depth, tensor n of `source` is `_numbers[n] + depth * _steps[n]` of `timeline`."""

    def __init__(self, source: Timeline, crossings: Iterable[Crossing]) -> None:
        self._source = source
        self._crossings = sorted(crossings, key=lambda crossing: crossing.marks)
        self.timeline = replace(source, events=[], sizes=[], kinds=[], phases=[], visits=[], units={}, interior=[])
        self._numbers: list[int] = []
        self._steps: list[int] = []
        self._depths: dict[int, Sequence[int]] = {}
        """For the tensors that the inner blocks made."""
        self._write_tensors()
        self._write_events()

    def loading(self, events: Iterable[int]) -> list[int]:
        """For events that load the weights, block after block."""
        whole: list[int] = []
        for depths, run in groupby(events, key=lambda event: self._depths.get(abs(event), (0,))):
            whole += self._seen_from(depths, run)
        return whole

    def _write_tensors(self) -> None:
        done = 0
        for crossing in self._crossings:
            first, second = crossing.marks[0].tensors, crossing.marks[1].tensors
            self._copy_tensors(done, first)
            period, done = second - first, crossing.marks[-1].tensors
            start = len(self.timeline.sizes) + crossing.backward * crossing.skipped * period
            middle = len(self.timeline.sizes) + period
            self.timeline.interior.append(range(middle, middle + (crossing.skipped + 1) * period))
            self._numbers += range(start, start + 3 * period)
            self._steps += [-period if crossing.backward else period] * (3 * period)
            for before, after, depths in crossing.inner_blocks():
                self._depths.update(dict.fromkeys(range(before.tensors, after.tensors), depths))
                self.timeline.sizes += self._source.sizes[before.tensors : after.tensors] * len(depths)
                self.timeline.kinds += self._source.kinds[before.tensors : after.tensors] * len(depths)
        self._copy_tensors(done, len(self._source.sizes))
        for tensor, unit in self._source.units.items():
            depths = self._depths.get(tensor, (0,))
            for depth in depths:
                number = self._numbers[tensor] + depth * self._steps[tensor]
                self.timeline.units[number] = unit + depth if len(depths) > 1 else unit
        # Indexing from the end makes one look-up serve both signs of an event.
        self._numbers += [-number for number in self._numbers[:0:-1]]
        self._steps += [-step for step in self._steps[:0:-1]]

    def _copy_tensors(self, start: int, end: int) -> None:
        whole = self.timeline
        self._numbers += range(len(whole.sizes), len(whole.sizes) + end - start)
        self._steps += [0] * (end - start)
        whole.sizes += self._source.sizes[start:end]
        whole.kinds += self._source.kinds[start:end]

    def _write_events(self) -> None:
        done = Mark(0, 0, 0, 0)
        for crossing in self._crossings:
            self._write_outer(done, crossing.marks[0])
            for before, after, depths in crossing.inner_blocks():
                self._write_inner(before, after, depths)
            done = crossing.marks[-1]
        self._write_outer(done, Mark.of(self._source))

    def _write_inner(self, before: Mark, after: Mark, depths: Sequence[int]) -> None:
        whole, events = self.timeline, self._source.events[before.events : after.events]
        for index, depth in enumerate(depths):
            offset, deeper = len(whole.events) + index * len(events) - before.events, depth if len(depths) > 1 else 0
            for position, unit in self._source.visits[before.visits : after.visits]:
                whole.visits.append((position + offset, unit if unit == ROOT_UNIT else unit + deeper))
        whole.events += self._seen_from(depths, events)

    def _write_outer(self, before: Mark, after: Mark) -> None:
        """Here the middle block's tensors are only ever freed, and each stands for one in every skipped block."""
        source, whole, positions = self._source, self.timeline, []
        for event in source.events[before.events : after.events]:
            positions.append(len(whole.events))
            if self._steps[event]:
                whole.events += self._seen_from(self._depths[-event], (event,))
            else:
                whole.events.append(self._numbers[event])
        positions.append(len(whole.events))
        whole.visits += [(positions[at - before.events], it) for at, it in source.visits[before.visits : after.visits]]
        whole.phases += [(positions[at - before.events], it) for at, it in source.phases[before.phases : after.phases]]

    def _seen_from(self, depths: Sequence[int], events: Iterable[int]) -> list[int]:
        pairs = [(self._numbers[event], self._steps[event]) for event in events]
        return [number + depth * step for depth in depths for number, step in pairs]
