"""PyTorch's CUDA caching allocator, without the memory: which segments it would ask the driver for."""

from bisect import bisect_left, insort
from collections import defaultdict
from dataclasses import dataclass

from cumulus.units import MIB
from cumulus_predictor.memory.timeline import Timeline

_ROUNDING = 512
_LARGEST_SMALL_REQUEST = MIB
_SMALL_SEGMENT = 2 * MIB
_SHARED_SEGMENT = 20 * MIB
_SMALLEST_OWN_SEGMENT = 10 * MIB
_OWN_SEGMENT_ROUNDING = 2 * MIB
_TOP_ADDRESS = 2**120
_WORTH_SEARCHING = 0.99


class _Pool:
    """The free blocks of one size class on one stream."""

    def __init__(self) -> None:
        self.by_size: list[tuple[int, int]] = []
        self.size_at: dict[int, int] = {}
        self.start_of: dict[int, int] = {}
        """A free block's address, by the address just past its end."""

    def add(self, address: int, size: int) -> None:
        insort(self.by_size, (size, address))
        self.size_at[address] = size
        self.start_of[address + size] = address

    def remove(self, address: int) -> int:
        size = self.size_at.pop(address)
        del self.start_of[address + size]
        del self.by_size[bisect_left(self.by_size, (size, address))]
        return size


Block = tuple[_Pool, int, int]
"""Pool, address and size."""


class Allocator:
    """Best fit among cached blocks; else a new segment; and when `capacity` is reached, the cache goes back first.

    Where the real allocator would then run out of memory, this one goes on, so `peak_reserved` above `capacity`
    means that the job did not fit, and tells how much would have got it past that point.
    """

    def __init__(self, capacity: int | None = None) -> None:
        self.capacity = capacity
        self.allocated = self.reserved = self.peak_allocated = self.peak_reserved = 0
        self._pools: defaultdict[tuple[int, bool], _Pool] = defaultdict(_Pool)
        self._segments: dict[int, tuple[_Pool, int]] = {}
        self._lowest_address = _TOP_ADDRESS

    def allocate(self, request: int, stream: int = 0) -> Block:
        size = -(-request // _ROUNDING) * _ROUNDING
        small = size <= _LARGEST_SMALL_REQUEST
        pool = self._pools[stream, small]
        index = bisect_left(pool.by_size, (size, 0))
        if index < len(pool.by_size):
            found, address = pool.by_size.pop(index)
            del pool.size_at[address], pool.start_of[address + found]
        else:
            found = _segment_size(size)
            address = self._new_segment(pool, found)
        if found - size > (0 if small else _LARGEST_SMALL_REQUEST):
            pool.add(address + size, found - size)
        else:
            size = found
        self.allocated += size
        if self.allocated > self.peak_allocated:
            self.peak_allocated = self.allocated
        return pool, address, size

    def free(self, block: Block) -> None:
        pool, address, size = block
        self.allocated -= size
        if address + size in pool.size_at:
            size += pool.remove(address + size)
        if address in pool.start_of:
            address = pool.start_of[address]
            size += pool.remove(address)
        pool.add(address, size)

    def empty_cache(self) -> None:
        """Give back every segment that holds no live tensor."""
        for address, (pool, size) in list(self._segments.items()):
            if pool.size_at.get(address) == size:
                pool.remove(address)
                del self._segments[address]
                self.reserved -= size

    def restore(self, size: int, occupied: list[tuple[int, int]]) -> list[Block]:
        """Add a segment from a snapshot, with live blocks at these offsets and of these sizes, in order."""
        pool = self._pools[0, size <= _SMALL_SEGMENT]
        start = self._new_segment(pool, size)
        cursor = 0
        for offset, length in [*occupied, (size, 0)]:
            if offset > cursor:
                pool.add(start + cursor, offset - cursor)
            cursor = offset + length
            self.allocated += length
        self.peak_allocated = max(self.peak_allocated, self.allocated)
        return [(pool, start + offset, length) for offset, length in occupied]

    def _new_segment(self, pool: _Pool, size: int) -> int:
        if self.capacity is not None and self.reserved + size > max(self.capacity, self.peak_reserved):
            self.empty_cache()
        # The driver hands out falling addresses. The gap keeps blocks of different segments from merging.
        self._lowest_address -= size + _ROUNDING
        self._segments[self._lowest_address] = pool, size
        self.reserved += size
        self.peak_reserved = max(self.peak_reserved, self.reserved)
        return self._lowest_address


def _segment_size(size: int) -> int:
    if size <= _LARGEST_SMALL_REQUEST:
        return _SMALL_SEGMENT
    if size < _SMALLEST_OWN_SEGMENT:
        return _SHARED_SEGMENT
    return -(-size // _OWN_SEGMENT_ROUNDING) * _OWN_SEGMENT_ROUNDING


@dataclass(frozen=True)
class Replay:
    allocated_bytes: int
    reserved_bytes: int


def replay(timeline: Timeline, capacity: int | None = None) -> Replay:
    """The two peaks that PyTorch would report for `timeline`."""
    allocator = Allocator(capacity)
    sizes, streams = timeline.sizes, timeline.streams
    blocks: dict[int, Block] = {}
    for event in timeline.events:
        if event < 0:
            if block := blocks.pop(-event, None):
                allocator.free(block)
        elif sizes[event]:
            blocks[event] = allocator.allocate(sizes[event], streams.get(event, 0))
    return Replay(allocator.peak_allocated, allocator.peak_reserved)


def smallest_capacity(timeline: Timeline, unlimited: Replay, room: int = 0) -> int:
    """The fewest bytes in which `timeline` runs, when the allocator gives its cache back under pressure.

    Each failed attempt shows how much more it needed, and the next starts from there. The search ends once
    there is less than 1% to gain, unless that decides whether it fits in `room`.
    """
    capacity = unlimited.allocated_bytes
    while capacity < _WORTH_SEARCHING * unlimited.reserved_bytes or capacity <= room < unlimited.reserved_bytes:
        needed = replay(timeline, capacity).reserved_bytes
        if needed <= capacity:
            return capacity
        capacity = needed
    return unlimited.reserved_bytes
