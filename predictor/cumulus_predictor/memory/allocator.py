"""PyTorch's CUDA caching allocator, without the memory: which segments it would ask the driver for."""

from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from cumulus.units import MIB
from cumulus_predictor.memory.timeline import Timeline

_ROUNDING = 512
_LARGEST_SMALL_REQUEST = MIB
_SMALL_SEGMENT = 2 * MIB
_SHARED_SEGMENT = 20 * MIB
SMALLEST_OWN_SEGMENT = 10 * MIB
_OWN_SEGMENT_ROUNDING = 2 * MIB
_WORTH_SEARCHING = 0.99
_EVENTS_BETWEEN_LOOKS = 1000

Pool = list[int]
"""The free blocks of one size class on one stream, in order. Each is one number: its size, then its address."""


class Allocator:
    """Best fit among cached blocks; else a new segment; and when `capacity` is reached, the cache goes back first.

    Where the real allocator would then run out of memory, this one goes on, so `peak_reserved` above `capacity`
    means that the job did not fit, and tells how much would have got it past that point.
    """

    def __init__(self, timeline: Timeline, capacity: int | None = None) -> None:
        self.capacity = capacity
        self.allocated = self.reserved = self.peak_allocated = self.peak_reserved = 0
        rounded = {size: -(-size // _ROUNDING) * _ROUNDING for size in set(timeline.sizes)}
        self._sizes = list(map(rounded.__getitem__, timeline.sizes))
        self._streams = timeline.streams
        # Enough addresses for a segment of its own for every tensor.
        self._address_bits = (sum(self._sizes) + 2 * _SHARED_SEGMENT * len(self._sizes)).bit_length()
        self._lowest_address = 1 << self._address_bits
        self._pools: defaultdict[int, tuple[Pool, Pool]] = defaultdict(lambda: ([], []))
        """For each stream, the large and the small pool."""
        self._segments: dict[int, tuple[Pool, int]] = {}
        self._blocks: list[tuple[Pool, int, int] | None] = [None] * len(self._sizes)
        """Each live tensor's pool, start and end."""
        self._free_from: dict[int, int] = {}
        """The end of each free block by its start, as `_free_until` holds the start by the end."""
        self._free_until: dict[int, int] = {}

    def run(self, events: Iterable[int]) -> None:
        """Most of an estimate's time is spent here, so it is one loop over local names."""
        sizes, streams, blocks, bits = self._sizes, self._streams, self._blocks, self._address_bits
        free_from, free_until, pools = self._free_from, self._free_until, self._pools[0]
        allocated, peak, address_mask = self.allocated, self.peak_allocated, (1 << bits) - 1
        for event in events:
            if event > 0 and (size := sizes[event]):
                small = size <= _LARGEST_SMALL_REQUEST
                pool = (self._pools[streams[event]] if event in streams else pools)[small]
                index = bisect_left(pool, size << bits)
                if index < len(pool):
                    start = pool.pop(index) & address_mask
                    end = free_from.pop(start)
                    del free_until[end]
                else:
                    start, end = self._new_segment(pool, _segment_size(size))
                cut = start + size
                if end - cut > (0 if small else _LARGEST_SMALL_REQUEST):
                    insort(pool, (end - cut) << bits | cut)
                    free_from[cut], free_until[end], end = end, cut, cut
                blocks[event] = pool, start, end
                allocated += end - start
                if allocated > peak:
                    peak = allocated
            elif event < 0 and (block := blocks[-event]):
                pool, start, end = block
                allocated -= end - start
                if end in free_from:
                    cut, end = end, free_from.pop(end)
                    del pool[bisect_left(pool, (end - cut) << bits | cut)]
                if start in free_until:
                    cut, start = start, free_until.pop(start)
                    del pool[bisect_left(pool, (cut - start) << bits | start)]
                insort(pool, (end - start) << bits | start)
                free_from[start], free_until[end] = end, start
        self.allocated, self.peak_allocated = allocated, peak

    def empty_cache(self) -> None:
        """Give back every segment that holds no live tensor."""
        for start in [start for start, end in self._free_from.items() if self._segments.get(start, (0, 0))[1] == end]:
            pool, end = self._segments.pop(start)
            del self._free_from[start], self._free_until[end]
            del pool[bisect_left(pool, (end - start) << self._address_bits | start)]
            self.reserved -= end - start

    def restore(self, tensors: Sequence[int]) -> None:
        """Add a segment from a snapshot, which these tensors fill, in this order."""
        size = sum(self._sizes[tensor] for tensor in tensors)
        pool = self._pools[0][size <= _SMALL_SEGMENT]
        start, _ = self._new_segment(pool, size)
        for tensor in tensors:
            self._blocks[tensor] = pool, start, start + self._sizes[tensor]
            start += self._sizes[tensor]
        self.allocated += size

    def _new_segment(self, pool: Pool, size: int) -> tuple[int, int]:
        if self.capacity is not None and self.reserved + size > max(self.capacity, self.peak_reserved):
            self.empty_cache()
        # The driver hands out falling addresses. The gap keeps blocks of different segments from merging.
        end = self._lowest_address - _ROUNDING
        self._lowest_address = start = end - size
        self._segments[start] = pool, end
        self.reserved += size
        self.peak_reserved = max(self.peak_reserved, self.reserved)
        return start, end


def _segment_size(size: int) -> int:
    if size <= _LARGEST_SMALL_REQUEST:
        return _SMALL_SEGMENT
    if size < SMALLEST_OWN_SEGMENT:
        return _SHARED_SEGMENT
    return -(-size // _OWN_SEGMENT_ROUNDING) * _OWN_SEGMENT_ROUNDING


@dataclass(frozen=True)
class Replay:
    allocated_bytes: int
    reserved_bytes: int


def replay(timeline: Timeline, capacity: int | None = None) -> Replay:
    """The two peaks that PyTorch would report for `timeline`."""
    allocator = Allocator(timeline, capacity)
    allocator.run(timeline.events)
    return Replay(allocator.peak_allocated, allocator.peak_reserved)


def smallest_capacity(timeline: Timeline, unlimited: Replay, room: int = 0) -> int:
    """The fewest bytes in which `timeline` runs, when the allocator gives its cache back under pressure.

    Each failed attempt shows how much more it needed, and the next starts from there. The search ends once
    there is less than 1% to gain, unless that decides whether it fits in `room`.
    """

    def is_worth_trying(size: int) -> bool:
        return size < _WORTH_SEARCHING * unlimited.reserved_bytes or size <= room < unlimited.reserved_bytes

    capacity, events = unlimited.allocated_bytes, timeline.events
    while is_worth_trying(capacity):
        allocator = Allocator(timeline, capacity)
        for start in range(0, len(events), _EVENTS_BETWEEN_LOOKS):
            allocator.run(events[start : start + _EVENTS_BETWEEN_LOOKS])
            if not is_worth_trying(allocator.peak_reserved):
                return unlimited.reserved_bytes
        if allocator.peak_reserved <= capacity:
            return capacity
        capacity = allocator.peak_reserved
    return unlimited.reserved_bytes
