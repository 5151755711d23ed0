"""What a timeline comes to on a GPU, before anything is learned from measurements."""

from dataclasses import dataclass

from cumulus.units import MIB
from cumulus_predictor.memory.allocator import replay, smallest_capacity
from cumulus_predictor.memory.sharding import distribute
from cumulus_predictor.memory.timeline import EMA, OPTIMIZER_STATE, WEIGHTS, Peak, Timeline
from cumulus_predictor.plan import Plan

_NCCL_BYTES = 500 * MIB
_LASTING = (WEIGHTS, OPTIMIZER_STATE, EMA)
_CACHE_SHARE = 0.2


@dataclass(frozen=True)
class Footprint:
    peak: Peak
    reserved_bytes: int
    capacity_bytes: int
    """The least that the allocator can make do with."""
    context_bytes: int
    """Outside the allocator: the CUDA context and NCCL's buffers."""
    paged_bytes: int
    delayed_bytes: int
    method: str
    notes: tuple[str, ...] = ()

    @property
    def allocated_bytes(self) -> int:
        return self.peak.size_bytes

    @property
    def device_bytes(self) -> int:
        return self.reserved_bytes + self.context_bytes + self.paged_bytes


def context_bytes(plan: Plan) -> int:
    distributed = plan.workload.sharding not in (None, "none")
    return plan.gpu.context_bytes + (_NCCL_BYTES if distributed else 0)


def footprint(plan: Plan, timeline: Timeline, method: str) -> Footprint:
    timeline = distribute(timeline, plan)
    peak, context = timeline.peak(), context_bytes(plan)
    unlimited = replay(timeline)
    room = plan.gpu.usable_bytes - context
    reserved, capacity = unlimited.reserved_bytes, smallest_capacity(timeline, unlimited, room)
    if plan.workload.expandable_segments:
        reserved = capacity = min(capacity, _expandable(peak.size_bytes))
    if capacity <= room < reserved:  # The named card fills up, so the allocator gives its cache back on the way.
        reserved = replay(timeline, room).reserved_bytes
    reserved += timeline.delayed_bytes
    if capacity <= room:
        reserved = min(room, reserved)
    return Footprint(
        peak, reserved, capacity, context, timeline.paged_bytes, timeline.delayed_bytes, method, timeline.notes
    )


def _expandable(allocated: int) -> int:
    """Expandable segments are not simulated. They map 20 MiB pages, so allow a few of those and 2% for gaps."""
    return round(1.02 * allocated) + 100 * MIB


def without_replay(plan: Plan, peak: Peak, paged_bytes: int, delayed_bytes: int) -> Footprint:
    """A footprint from the peak alone, with the cache taken as a share of the tensors that come and go."""
    transient = peak.size_bytes - sum(peak.breakdown.get(kind, 0) for kind in _LASTING)
    capacity = _expandable(peak.size_bytes)
    reserved = capacity if plan.workload.expandable_segments else capacity + round(_CACHE_SHARE * transient)
    reserved += delayed_bytes
    context = context_bytes(plan)
    if capacity <= (room := plan.gpu.usable_bytes - context):
        reserved = min(reserved, room)
    return Footprint(peak, reserved, capacity, context, paged_bytes, delayed_bytes, "sweep")
