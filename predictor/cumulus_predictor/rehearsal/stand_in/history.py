"""The allocator's history, condensed: each block's size, what it was for, and which lines asked for it."""

from bisect import bisect_right
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple

from .places import Place, owner

_ROUNDING = 512
_NEVER = 2**62


class Milestone(NamedTuple):
    """Where the script was after so many allocations."""

    allocations: int
    phase: str
    ends_step: bool
    place: Place | None


@dataclass
class _Block:
    address: int
    size: int
    stream: int
    frames: list[dict[str, Any]]
    born: int | None
    """The number of allocations before it, or None if it is older than the history."""
    freed: int = _NEVER


def condense(
    snapshot: dict[str, Any],
    device: int,
    allocations: int,
    marks: list[Milestone],
    *,
    gradients: set[int],
    optimizer_state: set[int],
) -> dict[str, Any]:
    """Blocks are numbered from 1. In `events`, n allocates block n and -n frees it."""
    trace = snapshot["device_traces"][device]
    blocks, events, moments = _follow(trace, allocations - sum(entry["action"] == "alloc" for entry in trace))
    older = _older_blocks(snapshot, device, blocks)
    blocks += older
    first = [number for number, block in enumerate(blocks, start=1) if block.born is None]
    lifetimes = _Lifetimes(marks, gradients, optimizer_state)
    places: dict[tuple[Place | None, Place | None], int] = {}
    phases = [(0, lifetimes.mark_at(moments[0] if moments else 0).phase)]
    for position, moment in enumerate(moments, start=len(first)):
        if (phase := lifetimes.mark_at(moment).phase) != phases[-1][1]:
            phases.append((position, phase))
    return {
        "events": first + events,
        "sizes": [-(-block.size // _ROUNDING) * _ROUNDING for block in blocks],
        "streams": [block.stream for block in blocks],
        "uses": [lifetimes.use(block) for block in blocks],
        "origins": [places.setdefault(_origin(block, lifetimes), len(places)) for block in blocks],
        "places": list(places),
        "phases": phases,
    }


def _follow(trace: list[dict[str, Any]], count: int) -> tuple[list[_Block], list[int], list[int]]:
    """The blocks that the trace names, its events, and the number of allocations before each event."""
    blocks: list[_Block] = []
    events, moments = [], []
    live: dict[int, int] = {}
    for entry in trace:
        if entry["action"] == "alloc":
            blocks.append(_Block(entry["addr"], entry["size"], entry["stream"], entry["frames"], count))
            live[entry["addr"]] = len(blocks)
            events.append(len(blocks))
            moments.append(count)
            count += 1
        elif entry["action"] == "free_requested":
            if entry["addr"] not in live:
                blocks.append(_Block(entry["addr"], entry["size"], entry["stream"], [], None))
            number = live.pop(entry["addr"], len(blocks))
            blocks[number - 1].freed = count
            events.append(-number)
            moments.append(count)
    return blocks, events, moments


def _older_blocks(snapshot: dict[str, Any], device: int, traced: list[_Block]) -> list[_Block]:
    """Those that were live from before the history began until its end."""
    known = {block.address for block in traced if block.freed == _NEVER}
    older = []
    for segment in (segment for segment in snapshot["segments"] if segment["device"] == device):
        addresses = accumulate((block["size"] for block in segment["blocks"]), initial=segment["address"])
        for address, block in zip(addresses, segment["blocks"], strict=False):
            if block["state"] == "active_allocated" and address not in known:
                older.append(_Block(address, block["size"], segment["stream"], block.get("frames", []), None))
    return older


class _Lifetimes:
    """Tells what a block was for from when it came and went, which holds for any framework."""

    def __init__(self, marks: list[Milestone], gradients: set[int], optimizer_state: set[int]) -> None:
        self._marks, self._gradients, self._optimizer_state = (
            [Milestone(0, "load", False, None), *marks],
            gradients,
            optimizer_state,
        )
        self._counts = [mark.allocations for mark in self._marks]
        self._step_ends = [mark.allocations for mark in marks if mark.ends_step]
        self._others = [mark.allocations for mark in marks if mark.phase != "backward"]

    def mark_at(self, moment: int) -> Milestone:
        return self._marks[bisect_right(self._counts, moment) - 1]

    def place_at(self, moment: int) -> Place | None:
        """A phase's mark is exact. Within the loading, the next look is as near as the last."""
        index = bisect_right(self._counts, moment)
        mark = self._marks[index - 1]
        return self._marks[index].place if mark.phase == "load" and index < len(self._marks) else mark.place

    def use(self, block: _Block) -> str:
        is_kept = block.freed == _NEVER
        if is_kept and block.address in self._optimizer_state:
            return "optimizer state"
        if block.born is None:
            return "gradients" if block.address in self._gradients else "weights" if is_kept else "activations"
        phase = self.mark_at(block.born).phase
        steps = bisect_right(self._step_ends, block.freed - 1) - bisect_right(self._step_ends, block.born)
        if phase == "optimizer":
            return "optimizer state" if steps else "optimizer scratch"
        if phase == "backward" and bisect_right(self._others, block.freed) > bisect_right(self._others, block.born):
            return "gradients"
        if phase == "load" or steps > 1:
            return "weights"
        return "communication buffers" if block.stream else "backward scratch" if phase == "backward" else "activations"


def _origin(block: _Block, lifetimes: _Lifetimes) -> tuple[Place | None, Place | None]:
    """The innermost line of the user's, and the innermost line of a library that it called."""
    library = None
    for frame in block.frames:
        if (whose := owner(frame["filename"])) == "user":
            return (frame["filename"], frame["line"]), library
        if whose == "library" and library is None:
            library = frame["filename"], frame["line"]
    return None if block.born is None else lifetimes.place_at(block.born), library
