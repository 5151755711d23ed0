"""From a workload to an estimate: compute, correct, bound."""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

from cumulus.errors import CumulusError, InputError
from cumulus.storage.home import Home
from cumulus_predictor import formula
from cumulus_predictor.correction.evidence import Scope
from cumulus_predictor.correction.features import features, setting_features
from cumulus_predictor.correction.site import current_site_model
from cumulus_predictor.correction.trees import Correction, log_factor, shipped_correction, spread
from cumulus_predictor.experience.measured import MeasuredJobs
from cumulus_predictor.experience.misses import RecentRuns, widened
from cumulus_predictor.kinds.factory.model import factory_model
from cumulus_predictor.kinds.model import ODD_CONFIG_ERRORS
from cumulus_predictor.kinds.workload import Workload
from cumulus_predictor.memory.footprint import Footprint, footprint, tensors_only
from cumulus_predictor.memory.timeline import PER_BATCH, Timeline
from cumulus_predictor.plan import Plan
from cumulus_predictor.result import ALLOCATOR_CACHE, CONTEXT, LEARNED, PAGED, Estimate

_Result = TypeVar("_Result")

# How much an assumed value widens the bound, as a share of the memory that grows with the batch. These are
# allowances, not calibrated figures: no measurement says how far off an unknown batch size is.
_WIDENING = {"batch_size": 1.0, "sequence_length": 0.5, "image_size": 0.5, "frames": 0.5, "attention": 0.05}
_WIDENING_FOR_PRECISION = 0.03
_WIDENING_FOR_SKETCH = 0.15

_MOST_REPLAYED = 600


def estimate(workload: Workload, *, home: Home | None = None) -> Estimate:
    """Peak memory for each GPU. Takes under a second, or seconds the first time that a job is traced.

    The profiles and the refitted model are those in `home`, by default `CUMULUS_HOME`.
    """
    (result,) = estimate_all([workload], home=home)
    if isinstance(result, CumulusError):
        raise result
    return result


def estimate_all(
    workloads: Sequence[Workload],
    *,
    trace: bool = False,
    factory: str | None = None,
    quick: bool = False,
    home: Home | None = None,
) -> list[Estimate | CumulusError]:
    """An estimate or an error for each workload. Those that need a trace share the processes that do it.

    `factory` is FILE.py:FACTORY, the model of every workload. With `quick`, or among more than 600 workloads, those
    that differ only in batch size and length share one run of the formula, and skip the allocator's replay.
    """
    model = factory_model(factory) if factory else None
    prepared = {workload: guarded(Plan, workload, model) for workload in dict.fromkeys(workloads)}
    results: dict[Workload, Estimate | CumulusError] = {}
    plans: dict[Workload, Plan] = {}
    for workload, plan in prepared.items():
        if isinstance(plan, Plan):
            plans[workload] = plan
        else:
            results[workload] = plan
    site, history = current_site_model(home), MeasuredJobs(home)
    recent = RecentRuns(home or Home.locate(), history, unlearned)
    computed = footprints(list(plans.values()), trace=trace, quick=quick or len(plans) > _MOST_REPLAYED)
    for (workload, plan), item in zip(plans.items(), computed, strict=True):
        if isinstance(item, CumulusError):
            results[workload] = item
        else:
            base, scope = finish(plan, item, shipped_correction()), Scope.of(plan)
            learned = site.corrected(base, scope, setting_features(plan))
            results[workload] = history.estimate(plan, widened(learned, base, recent.ratios(plan, scope)))
    return [results[workload] for workload in workloads]


def unlearned(plans: Sequence[Plan]) -> list[Estimate | None]:
    """Estimates that owe nothing to this site's history. None where there is none."""
    pairs = zip(plans, footprints(plans), strict=True)
    return [finish(plan, item, shipped_correction()) if isinstance(item, Footprint) else None for plan, item in pairs]


def floor(workload: Workload) -> Estimate | CumulusError | None:
    """The least that its estimate can be, in a fraction of the time: the same tensors, without the allocator's replay.

    None if only a trace can tell.
    """
    plan = guarded(Plan, workload)
    return guarded(_floor, plan) if isinstance(plan, Plan) else plan


def _floor(plan: Plan) -> Estimate | None:
    if not formula.knows(plan):
        return None
    return finish(plan, tensors_only(plan, formula.timeline(plan, abridged=True), "formula"), shipped_correction())


def guarded(compute: Callable[..., _Result], subject: Workload | Plan, *more: Any) -> _Result | CumulusError:
    """One odd config must not cost a table its other rows."""
    try:
        return compute(subject, *more)
    except CumulusError as error:
        return error
    except ODD_CONFIG_ERRORS as error:
        name = subject.model.name if isinstance(subject, Plan) else subject.model or "the given config"
        problem = f"has a config that cannot be used ({type(error).__name__}: {error})"
        return InputError("model", name, problem, "Use the config as transformers or diffusers saved it.")


def footprints(plans: Sequence[Plan], *, trace: bool = False, quick: bool = False) -> list[Footprint | CumulusError]:
    """By the formula where it knows the model, unless `trace` says otherwise."""
    results: dict[Plan, Footprint | CumulusError | None] = _swept(plans) if quick and not trace else {}
    for plan in plans:
        if not trace and plan not in results:
            results[plan] = guarded(_by_formula, plan)
    if untraced := [plan for plan in plans if results.get(plan) is None]:
        from cumulus_predictor.trace import timelines

        for plan, timeline in zip(untraced, timelines(untraced), strict=True):
            results[plan] = footprint(plan, timeline, "trace") if isinstance(timeline, Timeline) else timeline
    return [result for plan in plans if (result := results[plan])]


def _by_formula(plan: Plan) -> Footprint | None:
    return footprint(plan, formula.timeline(plan), "formula") if formula.knows(plan) else None


def _swept(plans: Sequence[Plan]) -> dict[Plan, Footprint | CumulusError | None]:
    from cumulus_predictor.formula.polynomials import family_of
    from cumulus_predictor.formula.sweep import Sweep

    groups: dict[Hashable, list[Plan]] = {}
    for plan in plans:
        if not plan.model.is_factory:
            groups.setdefault(guarded(family_of, plan), []).append(plan)
    results: dict[Plan, Footprint | CumulusError | None] = {}
    for group in groups.values():
        if guarded(formula.knows, group[0]) is True:
            sweep = guarded(Sweep, group[0])
            found = sweep.footprints(group) if isinstance(sweep, Sweep) else [sweep] * len(group)
            results.update(zip(group, found, strict=True))
    return results


def finish(plan: Plan, computed: Footprint, correction: Correction) -> Estimate:
    """Apply what was learned from measurements, and add the bound."""
    factor = {name: math.exp(log_factor(correction.trees[name], row)) for name, row in features(plan, computed).items()}
    tensors = {kind: size for kind, size in computed.peak.breakdown.items() if size}
    # The tensors that were computed must be there, so learning only ever adds to them.
    added = max(0, round(sum(tensors.values()) * (factor["allocated"] - 1)))
    allocated = sum(tensors.values()) + added
    reserved = max(allocated, round(computed.reserved_bytes * factor["reserved"]))
    outside = max(computed.context_bytes // 2, round(computed.device_bytes * factor["device"]) - reserved)
    device = reserved + outside
    # Paged state moves to the host when the GPU is full, so it is no part of the minimum.
    minimum = min(device, computed.capacity_bytes + added + computed.context_bytes)
    margin = correction.sweep_margin if computed.method == "sweep" else correction.margin
    breakdown = dict(sorted(tensors.items(), key=lambda item: -item[1]))
    context = min(outside, computed.context_bytes)
    paged = min(outside - context, computed.paged_bytes)
    rest = {name: size for name, size in ((PAGED, paged), (LEARNED, added + outside - context - paged)) if size}
    return Estimate(
        allocated_bytes=allocated,
        reserved_bytes=reserved,
        device_bytes=device,
        required_bytes=device + round(margin * spread(device, plan.sharded) + _allowance(plan, tensors)),
        minimum_bytes=max(allocated, minimum),
        breakdown={**breakdown, ALLOCATOR_CACHE: reserved - allocated, CONTEXT: context, **rest},
        method=computed.method,
        peak_phase=computed.peak.phase,
        assumed=plan.assumed,
        notes=(*plan.notes, *computed.notes),
    )


def _allowance(plan: Plan, tensors: dict[str, int]) -> float:
    """Extra room for what was assumed."""
    per_batch = sum(tensors.get(kind, 0) for kind in PER_BATCH)
    # The peak may be in the optimizer's step, where none of that is live.
    per_batch = max(per_batch, sum(tensors.values()) // 10)
    guessed = plan.assumed.keys() - plan.model.settled
    widening = sum(share for name, share in _WIDENING.items() if name in guessed)
    overall = _WIDENING_FOR_SKETCH * plan.model.sketched + _WIDENING_FOR_PRECISION * ("weights_dtype" in plan.assumed)
    return widening * per_batch + overall * sum(tensors.values())
