"""What a timeline comes to on a GPU, before anything is learned from measurements."""

from dataclasses import dataclass

from cumulus.units import MIB
from cumulus_predictor.memory.allocator import replay, smallest_capacity
from cumulus_predictor.memory.sharding import distribute
from cumulus_predictor.memory.timeline import EMA, OPTIMIZER_STATE, WEIGHTS, Peak, Timeline
from cumulus_predictor.plan import Plan

NCCL_BYTES = 500 * MIB
_SERVER_BYTES = 1024 * MIB
"""For a server's CUDA graphs and its kernels' workspaces. It is an allowance, and no measurement stands behind it."""
_LASTING = (WEIGHTS, OPTIMIZER_STATE, EMA)
# What the simulated allocator typically loses to gaps: a share of the tensors that come and go, and one segment.
_GAP_SHARE = 0.04
_GAP_BYTES = 20 * MIB
# Small tensors that settle in a large idle segment keep it from its next use, so idle bytes cost more than their size.
_IDLE_WEIGHT = 1.5


@dataclass(frozen=True)
class Footprint:
    peak: Peak
    reserved_bytes: int
    capacity_bytes: int
    """The least that the allocator can make do with."""
    context_bytes: int
    """Outside the allocator: the CUDA context and NCCL's buffers."""
    paged_bytes: int
    method: str
    notes: tuple[str, ...] = ()

    @property
    def allocated_bytes(self) -> int:
        return self.peak.size_bytes

    @property
    def device_bytes(self) -> int:
        return self.reserved_bytes + self.context_bytes + self.paged_bytes


def _context_bytes(plan: Plan) -> int:
    distributed = plan.workload.gpu_count > 1 if plan.server else plan.workload.sharding not in (None, "none")
    return plan.gpu.context_bytes + (NCCL_BYTES if distributed else 0) + (_SERVER_BYTES if plan.server else 0)


def _room(plan: Plan) -> int:
    """What the plan's card leaves to the allocator. It is below zero if no card is named."""
    return plan.gpu.usable_bytes - _context_bytes(plan)


def footprint(plan: Plan, timeline: Timeline, method: str) -> Footprint:
    timeline = distribute(timeline, plan)
    peak, unlimited, room = timeline.peak(), replay(timeline), _room(plan)
    reserved, capacity = unlimited.reserved_bytes, smallest_capacity(timeline, unlimited, room)
    if plan.workload.expandable_segments:
        reserved = capacity = min(capacity, _expandable(peak.size_bytes))
    if capacity <= room < reserved:  # The named card fills up, so the allocator gives its cache back on the way.
        reserved = replay(timeline, room).reserved_bytes
    return _on_card(plan, timeline, peak, reserved, capacity, method)


def tensors_only(plan: Plan, timeline: Timeline, method: str) -> Footprint:
    """As if the allocator wasted nothing, so no figure is above those of `footprint`."""
    timeline = distribute(timeline, plan)
    peak = timeline.peak()
    return _on_card(plan, timeline, peak, peak.size_bytes, peak.size_bytes, method)


def _expandable(allocated: int) -> int:
    """Expandable segments are not simulated. They map 20 MiB pages, so allow a few of those and 2% for gaps."""
    return round(1.02 * allocated) + 100 * MIB


def without_replay(plan: Plan, timeline: Timeline, peak: Peak, segment_bytes: int) -> Footprint:
    """A footprint from the peak, and from the segments of an allocator that wastes no gaps."""
    transient = peak.size_bytes - sum(peak.breakdown.get(kind, 0) for kind in _LASTING)
    gaps = round(_GAP_SHARE * transient) + _GAP_BYTES
    capacity = peak.size_bytes + gaps
    reserved = capacity + round(_IDLE_WEIGHT * max(0, segment_bytes - peak.size_bytes))
    if plan.workload.expandable_segments:
        reserved = capacity = min(capacity, _expandable(peak.size_bytes))
    return _on_card(plan, timeline, peak, reserved, capacity, "sweep")


def _on_card(plan: Plan, timeline: Timeline, peak: Peak, reserved: int, capacity: int, method: str) -> Footprint:
    reserved += timeline.delayed_bytes
    if capacity <= (room := _room(plan)):
        reserved = min(room, reserved)
    return Footprint(peak, reserved, capacity, _context_bytes(plan), timeline.paged_bytes, method, timeline.notes)
