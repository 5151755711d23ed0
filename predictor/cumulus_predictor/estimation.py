"""From a workload to an estimate: compute, correct, bound."""

import math
from collections.abc import Sequence

from cumulus.errors import CumulusError
from cumulus.workload import Workload
from cumulus_predictor import formula, repeats
from cumulus_predictor.learning.correction import Correction, current_correction
from cumulus_predictor.learning.features import features
from cumulus_predictor.memory.footprint import Footprint, footprint
from cumulus_predictor.memory.timeline import ACTIVATIONS, BACKWARD_SCRATCH, KV_CACHE, LOGITS, Timeline
from cumulus_predictor.plan import Plan
from cumulus_predictor.result import ALLOCATOR_CACHE, CONTEXT, Estimate

# How much an assumed value widens the bound, as a share of the memory that grows with the batch. These are
# allowances, not calibrated figures: no measurement says how far off an unknown batch size is.
_WIDENING = {"batch_size": 1.0, "sequence_length": 0.5, "image_size": 0.5, "frames": 0.5, "attention": 0.05}
_WIDENING_FOR_PRECISION = 0.03
_WIDENING_FOR_SKETCH = 0.15


def estimate(workload: Workload) -> Estimate:
    """Peak memory for each GPU. Takes milliseconds, or seconds the first time that a model has to be traced."""
    (result,) = estimate_all([workload])
    if isinstance(result, CumulusError):
        raise result
    return result


def estimate_all(workloads: Sequence[Workload], *, trace: bool = False) -> list[Estimate | CumulusError]:
    """An estimate or an error for each workload. One process does all the tracing."""
    results: dict[int, Estimate | CumulusError] = {}
    plans: dict[int, Plan] = {}
    for index, workload in enumerate(workloads):
        try:
            plans[index] = Plan(workload)
        except CumulusError as error:
            results[index] = error
    correction, history = current_correction(), repeats.history_index()
    for (index, plan), computed in zip(plans.items(), footprints(list(plans.values()), trace=trace), strict=True):
        if isinstance(computed, CumulusError):
            results[index] = computed
            continue
        result = finish(plan, computed, correction)
        results[index] = repeats.from_profiles(repeats.profiles_of(plan, history), result) or result
    return [results[index] for index in range(len(workloads))]


def footprints(plans: Sequence[Plan], *, trace: bool = False) -> list[Footprint | CumulusError]:
    """By the formula where it knows the model, unless `trace` says otherwise."""
    results: dict[int, Footprint | CumulusError] = {}
    for index, plan in enumerate(plans):
        try:
            if not trace and formula.knows(plan):
                results[index] = footprint(plan, formula.timeline(plan), "formula")
        except CumulusError as error:
            results[index] = error
    if untraced := [index for index in range(len(plans)) if index not in results]:
        from cumulus_predictor.trace import timelines

        for index, timeline in zip(untraced, timelines([plans[index] for index in untraced]), strict=True):
            results[index] = footprint(plans[index], timeline, "trace") if isinstance(timeline, Timeline) else timeline
    return [results[index] for index in range(len(plans))]


def finish(plan: Plan, computed: Footprint, correction: Correction) -> Estimate:
    """Apply what was learned from measurements, and add the bound."""
    rows = features(plan, computed, local=bool(correction.profile_ids))
    factor = {quantity: math.exp(correction.log_factor(row)) for quantity, row in rows.items()}
    tensors = {kind: round(size * factor["allocated"]) for kind, size in computed.peak.breakdown.items() if size}
    allocated = sum(tensors.values())
    reserved = max(allocated, round(computed.reserved_bytes * factor["reserved"]))
    outside = max(computed.context_bytes // 2, round(computed.device_bytes * factor["device"]) - reserved)
    device = reserved + outside
    # Paged state moves to the host when the GPU is full, so it is no part of the minimum.
    minimum = min(device, round(computed.capacity_bytes * factor["allocated"]) + computed.context_bytes)
    margin = correction.sweep_margin if computed.method == "sweep" else correction.margin
    breakdown = dict(sorted(tensors.items(), key=lambda item: -item[1]))
    return Estimate(
        allocated_bytes=allocated,
        reserved_bytes=reserved,
        device_bytes=device,
        required_bytes=round(device * math.exp(margin) + _allowance(plan, tensors)),
        minimum_bytes=max(allocated, minimum),
        breakdown={**breakdown, ALLOCATOR_CACHE: reserved - allocated, CONTEXT: outside},
        method=computed.method,
        peak_phase=computed.peak.phase,
        assumed=plan.assumed,
        notes=(*plan.notes, *computed.notes),
    )


def _allowance(plan: Plan, tensors: dict[str, int]) -> float:
    """Extra room for what was assumed."""
    per_batch = sum(tensors.get(kind, 0) for kind in (ACTIVATIONS, LOGITS, KV_CACHE, BACKWARD_SCRATCH))
    widening = sum(share for name, share in _WIDENING.items() if name in plan.assumed)
    overall = _WIDENING_FOR_SKETCH * plan.model.sketched + _WIDENING_FOR_PRECISION * ("weights_dtype" in plan.assumed)
    return widening * per_batch + overall * sum(tensors.values())
