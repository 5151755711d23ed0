"""From a command to an estimate: rehearse, correct, bound."""

import linecache
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any

from cumulus.storage.home import Home
from cumulus_predictor.correction.site import current_site_model
from cumulus_predictor.correction.trees import Correction, log_factor, spread
from cumulus_predictor.experience.rehearsed import RehearsedJob
from cumulus_predictor.memory.allocator import replay, smallest_capacity
from cumulus_predictor.rehearsal.caveats import caveats, is_complete
from cumulus_predictor.rehearsal.correction import Rehearsed, shipped_correction
from cumulus_predictor.rehearsal.observation import Observation, Place
from cumulus_predictor.rehearsal.request import RehearsalRequest
from cumulus_predictor.rehearsal.result import Line, Rehearsal
from cumulus_predictor.rehearsal.runner import observe
from cumulus_predictor.result import ALLOCATOR_CACHE, CONTEXT, LEARNED, PAGED

# Allowances, not calibrated figures: no measurement says how much longer the longest batch is, or what cuDNN takes.
_SHARE_FOR_LONGER_BATCHES = 0.25
_WORKSPACE_PER_CONVOLUTION_BYTE = 1

_MOST_LINES = 5
_MOST_LINES_INSIDE = 3
_SMALLEST_SHARE_SHOWN = 0.01
_OTHERS = "its other processes"
_EARLIER = "earlier tensors"


def rehearse(command: Sequence[str], **options: Any) -> Rehearsal:
    """Peak memory for each GPU of an unchanged command, which runs for a few steps on a stand-in GPU.

    `options` are the fields of `RehearsalRequest`. The command changes none of the user's files. If it fails, so does
    this, with a `RehearsalError` that quotes it.
    """
    return rehearse_request(RehearsalRequest(command, **options))


def rehearse_request(request: RehearsalRequest) -> Rehearsal:
    rehearsed = Rehearsed.of(observe(request), request.stand_in)
    result = _learned(finish(rehearsed, request, shipped_correction()), rehearsed, request)
    if request.plot is not None:
        from cumulus_predictor.rehearsal.plot import draw

        draw(rehearsed.observation.timeline, result, Path(request.plot))
    return result


def _learned(result: Rehearsal, rehearsed: Rehearsed, request: RehearsalRequest) -> Rehearsal:
    seen, home = rehearsed.observation, request.home or Home.locate()
    ranks = "sharded" if rehearsed.is_sharded else "ddp" if seen.uses_nccl else "none"
    job = RehearsedJob(
        estimate=result,
        stack=f"rehearsed {'training' if seen.backward_passes else 'inference'} {ranks}",
        gpu=request.card.model if request.card else None,
        torch=".".join(seen.torch_version.split(".")[:2]),
    )
    if request.fingerprint and result.is_complete:
        job.remember(home, request.fingerprint)
    return job.corrected(result, current_site_model(home))


def finish(rehearsed: Rehearsed, request: RehearsalRequest, correction: Correction) -> Rehearsal:
    """What the allocator really held must be there, so learning only ever adds to it."""
    seen, row = rehearsed.observation, rehearsed.features()
    learned = {name: size * math.exp(log_factor(correction.trees[name], row)) for name, size in rehearsed.sizes.items()}
    reserved = max(seen.reserved_bytes, round(learned["reserved"]))
    certain = reserved + rehearsed.context_bytes + seen.paged_bytes
    device = max(certain, round(learned["device"]))
    learned_bytes, device = device - certain, device + seen.others_bytes
    allowance = _WORKSPACE_PER_CONVOLUTION_BYTE * seen.convolution_bytes
    allowance += round(_SHARE_FOR_LONGER_BATCHES * _per_batch_bytes(rehearsed)) * seen.batches_vary
    rest = {ALLOCATOR_CACHE: reserved - seen.allocated_bytes, CONTEXT: rehearsed.context_bytes}
    outside = {PAGED: seen.paged_bytes, _OTHERS: seen.others_bytes, LEARNED: learned_bytes}
    rest |= {name: size for name, size in outside.items() if size}
    return Rehearsal(
        allocated_bytes=seen.allocated_bytes,
        reserved_bytes=reserved,
        device_bytes=device,
        required_bytes=device + round(correction.margin * spread(device, rehearsed.is_sharded)) + allowance,
        minimum_bytes=min(device, _minimum_bytes(rehearsed, request)),
        breakdown={**_tensors(rehearsed), **rest},
        method="rehearsal",
        peak_phase=seen.peak_phase,
        notes=tuple(caveats(seen, request)),
        lines=tuple(_lines(seen)),
        steps=seen.steps,
        was_stopped=seen.ending != "end",
        is_complete=is_complete(seen),
    )


def _per_batch_bytes(rehearsed: Rehearsed) -> int:
    """The peak may be in the optimizer's step, where no activation is live."""
    return max(rehearsed.transient_bytes, rehearsed.observation.allocated_bytes // 10)


def _minimum_bytes(rehearsed: Rehearsed, request: RehearsalRequest) -> int:
    """By our simulated allocator, except that the real one has said whether the chosen card will do."""
    seen = rehearsed.observation
    unlimited = replay(seen.timeline)
    gaps = smallest_capacity(seen.timeline, unlimited) - unlimited.allocated_bytes
    minimum = min(seen.allocated_bytes + gaps, seen.reserved_bytes) + rehearsed.context_bytes + seen.others_bytes
    if request.card is None:
        return minimum
    usable = request.card.usable_bytes
    return max(minimum, usable + 1) if seen.overflowed else min(minimum, usable)


def _tensors(rehearsed: Rehearsed) -> dict[str, int]:
    """The history has the sizes that were asked for. The counter, which is a little higher, has the blocks'."""
    parts, allocated = dict(Counter(rehearsed.peak.breakdown).most_common()), rehearsed.observation.allocated_bytes
    missing = allocated - sum(parts.values())
    name = _EARLIER if missing > 0.05 * allocated else next(iter(parts))
    return {**parts, name: parts.get(name, 0) + missing}


def _lines(seen: Observation) -> Iterator[Line]:
    timeline = seen.timeline
    levels = list(accumulate(timeline.sizes[abs(event)] * (1 if event > 0 else -1) for event in timeline.events))
    before = set(timeline.events[: levels.index(max(levels)) + 1])
    held: defaultdict[Place, Counter[Place | None]] = defaultdict(Counter)
    for block in (block for block in before if block > 0 and -block not in before):
        user, library = seen.origin(block)
        # A console script such as `trl` has no line of the user's.
        if place := user or library:
            held[place][library if user else None] += timeline.sizes[block]
    smallest = _SMALLEST_SHARE_SHOWN * max(levels)
    for place, parts in sorted(held.items(), key=lambda item: -item[1].total())[:_MOST_LINES]:
        inside = [_line(inner, size) for inner, size in parts.most_common() if inner and size >= smallest]
        if parts.total() >= smallest:
            yield _line(place, parts.total(), tuple(inside[:_MOST_LINES_INSIDE]))


def _line(place: Place, size_bytes: int, inside: tuple[Line, ...] = ()) -> Line:
    linecache.checkcache(place[0])
    return Line(*place, linecache.getline(*place).strip(), size_bytes, inside)
