"""Sizes a job that has run before from its own measurements."""

import statistics
from collections.abc import Sequence
from dataclasses import replace

from cumulus.errors import CumulusError
from cumulus.profiles.history import History
from cumulus.profiles.profile import Profile
from cumulus.storage.home import Home
from cumulus.units import GIB, MIB
from cumulus_predictor.catalogue.gpus import find_gpu
from cumulus_predictor.catalogue.models import is_at_hand
from cumulus_predictor.correction.evidence import CHOICES, SIZES, guessed, least_bytes
from cumulus_predictor.kinds.model import Model
from cumulus_predictor.kinds.workload import Workload
from cumulus_predictor.plan import Plan
from cumulus_predictor.result import ALLOCATOR_CACHE, CONTEXT, MOST_RUNS_NAMED, Estimate

_LARGEST_GPU = 2048 * GIB
SMALLEST_PEAK = MIB
"""Of reserved or device bytes: one segment of the allocator is larger, and so is any context."""
_USUAL_CONTEXT = 600 * MIB
_NEWEST_PROFILES = 64
_NEWEST_CANDIDATES = 500
_OUTLIER_RATIO = 2
_HEADROOM = 1.05
_HEADROOM_BYTES = 128 * MIB
_GROWTH_AFTER_CUT = 1.25
_GROWTH_AFTER_OOM = 1.5
_OWN_FAULT = 0.8

# A query that leaves these open matches a run with any value for them.
_CIRCUMSTANCES = ("torch_version", "transformers_version", "config", "trainer")


def estimate_repeat(fingerprint: str, prior: Estimate | None = None, *, home: Home | None = None) -> Estimate | None:
    """From the history's profiles with this fingerprint, or None if there are none.

    Runs that ran out of memory or were cut short are lower bounds: they can raise `prior`, and never lower it.
    """
    return from_profiles(History((home or Home.locate()).history).profiles(fingerprint), prior)


def was_measured(fingerprint: str, home: Home) -> bool:
    """Whether a run with this fingerprint finished, so that no prediction counts any more."""
    return any(_is_finished(item) and is_plausible(item) for item in History(home.history).profiles(fingerprint))


def is_plausible(profile: Profile) -> bool:
    """Whether the figures could have come from a GPU."""
    counters = [size for size in (profile.allocated_bytes, profile.reserved_bytes) if size is not None]
    others = [size for size in (profile.device_bytes, profile.limit_bytes, profile.gpu_total_bytes) if size is not None]
    if not all(isinstance(size, int) and 0 <= size <= _LARGEST_GPU for size in counters + others):
        return False
    held = (profile.reserved_bytes, profile.device_bytes)
    if _is_finished(profile) and any(0 < (size or 0) < SMALLEST_PEAK for size in held):
        return False
    gpu = find_gpu(str(profile.gpu_name))
    # A name may fit several sizes of one card, of which the largest has twice the memory.
    total = profile.gpu_total_bytes or (2 * gpu.memory_bytes if gpu else _LARGEST_GPU)
    largest = max([*counters, profile.device_bytes or 0])
    return counters == sorted(counters) and largest <= total and (largest > 0 or profile.oom)


def figures(profile: Profile) -> list[int]:
    return [size for size in (profile.allocated_bytes, profile.reserved_bytes, profile.device_bytes) if size]


def is_below(profile: Profile, least: int) -> bool:
    """Whether it claims to have finished with less than that. NVML's figure counts only alone, being a sample."""
    return _is_finished(profile) and any(size < least for size in figures(profile)[:1])


def plan_of(profile: Profile, model: Model | None = None, *, offline: bool = False) -> Plan | None:
    """What it ran, with the GPU and the releases that it recorded. None if that is not a usable workload."""
    if not isinstance(profile.workload, dict):
        return None
    versions = profile.versions if isinstance(profile.versions, dict) else {}
    recorded = {f"{library}_version": versions.get(library) for library in ("torch", "transformers")}
    try:
        workload = Workload.from_dict({"gpu": profile.gpu_name, **recorded, **profile.workload})
        return Plan(workload, model) if model or not offline or is_at_hand(workload) else None
    except (CumulusError, ArithmeticError, AttributeError, LookupError, OSError, TypeError, ValueError):
        return None  # A config can hold anything, and one odd profile must not stop every estimate.


def from_profiles(profiles: Sequence[Profile], prior: Estimate | None) -> Estimate | None:
    profiles = _without_outliers([profile for profile in profiles if is_plausible(profile)][-_NEWEST_PROFILES:])
    finished = [profile for profile in profiles if _is_finished(profile)]
    result = as_estimate(max(finished, key=_device_bytes), len(finished), prior) if finished else prior
    for index, profile in enumerate(profiles):
        if not _is_finished(profile):
            # Once a later run has finished, an early stop no longer suggests that much more was to come.
            settled = any(map(_is_finished, profiles[index:])) or (finished and not profile.oom)
            growth = _HEADROOM if settled else _GROWTH_AFTER_OOM if profile.oom else _GROWTH_AFTER_CUT
            result = _raised(result, profile, growth)
            if profile.oom and not settled:
                result = _beyond_limit(result, profile)
    if not profiles or result is None:
        return None
    return result if result is prior else replace(result, learned_from=newest_ids(profiles))


def newest_ids(profiles: Sequence[Profile]) -> tuple[str, ...]:
    return tuple(profile.id for profile in profiles[-MOST_RUNS_NAMED:])


def _is_finished(profile: Profile) -> bool:
    return profile.complete and not profile.oom


def _without_outliers(profiles: list[Profile]) -> list[Profile]:
    """Where several finished runs agree, a lone one far above them is a bad reading."""
    peaks: dict[str, int] = {}
    for profile in filter(_is_finished, profiles):
        run = profile.run_id or profile.id
        peaks[run] = max(peaks.get(run, 0), _device_bytes(profile))
    if len(peaks) < 3:
        return profiles
    far = [run for run, peak in peaks.items() if peak > _OUTLIER_RATIO * statistics.median(peaks.values())]
    return [profile for profile in profiles if [profile.run_id or profile.id] != far]


def _device_bytes(profile: Profile) -> int:
    held = profile.reserved_bytes or profile.allocated_bytes or 0
    # NVML is sampled, so it can miss the peak that PyTorch's counters saw.
    return profile.device_bytes if profile.device_bytes and profile.device_bytes > held else held + _USUAL_CONTEXT


def _limit_bytes(profile: Profile) -> int:
    """What a run that ran out of memory was allowed. A record without any figure can only mean its whole GPU."""
    if profile.limit_bytes or profile.allocated_bytes or profile.reserved_bytes or profile.device_bytes:
        return profile.limit_bytes or 0
    gpu = find_gpu(str(profile.gpu_name))
    return profile.gpu_total_bytes or (gpu.usable_bytes if gpu else 0)


def exhausted_bytes(profile: Profile) -> int:
    """What it ran out of, unless it held so little of that that a neighbour may be to blame. Otherwise 0."""
    limit = _limit_bytes(profile) if profile.oom else 0
    held = profile.reserved_bytes or profile.device_bytes or profile.allocated_bytes or 0
    return 0 if 0 < held < _OWN_FAULT * limit else limit


def as_estimate(profile: Profile, count: int, prior: Estimate | None = None) -> Estimate:
    """The quantities that the profile lacks are in the proportions of `prior`."""
    cache_factor = prior.reserved_bytes / max(1, prior.allocated_bytes) if prior else 1.0
    headroom = _HEADROOM
    if prior and profile.allocated_bytes and not (profile.reserved_bytes or profile.device_bytes):
        profile = replace(profile, reserved_bytes=round(profile.allocated_bytes * cache_factor))
        headroom = prior.required_bytes / prior.device_bytes  # The cache is still only predicted.
    device = _device_bytes(profile)
    reserved = profile.reserved_bytes or max(device - _USUAL_CONTEXT, profile.allocated_bytes or 0)
    allocated = profile.allocated_bytes or round(reserved / cache_factor)
    return Estimate(
        allocated_bytes=allocated,
        reserved_bytes=reserved,
        device_bytes=device,
        required_bytes=round(device * headroom) + _HEADROOM_BYTES,
        minimum_bytes=device - (reserved - allocated),
        breakdown={"tensors": allocated, ALLOCATOR_CACHE: reserved - allocated, CONTEXT: device - reserved},
        method="history",
        peak_phase=profile.peak_phase,
        notes=(f"The largest of {count} measured profile(s) of this job.",),
    )


def _raised(estimate: Estimate | None, profile: Profile, growth: float) -> Estimate:
    reached = as_estimate(profile, 1)
    # The allocation that failed is in no figure, so what the job was allowed says more than what it had.
    passed = max(reached.device_bytes, _limit_bytes(profile) if profile.oom else 0)
    bound = round(passed * growth)
    if estimate and estimate.required_bytes >= bound:
        return estimate
    larger = estimate if estimate and estimate.device_bytes >= reached.device_bytes else reached
    note = f"Raised because a run {'ran out of memory' if profile.oom else 'was cut short'} near this size."
    return replace(larger, required_bytes=bound, method="history", notes=(note,))


def _beyond_limit(estimate: Estimate, profile: Profile) -> Estimate:
    """The job needs more than it ran out of."""
    if estimate.minimum_bytes > (limit := exhausted_bytes(profile)):
        return estimate
    missing = max(0, limit + MIB - estimate.device_bytes)
    return replace(
        estimate,
        allocated_bytes=estimate.allocated_bytes + missing,
        reserved_bytes=estimate.reserved_bytes + missing,
        device_bytes=estimate.device_bytes + missing,
        minimum_bytes=limit + MIB,
        breakdown={**estimate.breakdown, "not accounted for": missing} if missing else estimate.breakdown,
    )


class MeasuredJobs:
    """The history, searched by workload. Only the lines that name a model are read, and only once."""

    def __init__(self, home: Home | None = None) -> None:
        self._history = History((home or Home.locate()).history)
        self._by_model: dict[str, dict[object, list[Profile]]] = {}

    def estimate(self, plan: Plan, prior: Estimate) -> Estimate:
        """From the runs of the plan itself, or else `prior`."""
        least = least_bytes(plan, prior.breakdown)
        runs = [profile for profile in self._runs_of(plan) if is_plausible(profile) and not is_below(profile, least)]
        result = from_profiles(runs, prior) or prior
        if not guessed(plan, SIZES):
            return result
        # Nobody knows that those runs were as large as this one will be.
        return replace(result, assumed=prior.assumed) if result.required_bytes > prior.required_bytes else prior

    def of_model(self, plan: Plan) -> list[Profile]:
        """The profiles that name the plan's model, in no order."""
        groups = (group for name in _spellings(plan) for group in self._by_batch_size(name).values())
        return [profile for group in groups for profile in group]

    def _runs_of(self, plan: Plan) -> list[Profile]:
        size = plan.workload.batch_size
        candidates = [profile for name in _spellings(plan) for profile in self._by_batch_size(name).get(size, [])]
        return [profile for profile in candidates[-_NEWEST_CANDIDATES:] if _is_run_of(plan, profile)]

    def _by_batch_size(self, model: str) -> dict[object, list[Profile]]:
        if model not in self._by_model:
            index = self._by_model.setdefault(model, {})
            for profile in self._history.profiles(containing=model):
                workload = profile.workload if isinstance(profile.workload, dict) else {}
                if workload.get("model") == model and isinstance(workload.get("batch_size"), int):
                    index.setdefault(workload["batch_size"], []).append(profile)
        return self._by_model[model]


def _spellings(plan: Plan) -> list[str]:
    return list(dict.fromkeys([plan.model.name, plan.workload.model] if plan.workload.model else []))


def _is_run_of(plan: Plan, profile: Profile) -> bool:
    """Whether its workload, with the gaps filled, is the plan's. A guess is no match for what the plan states."""
    wanted = plan.workload
    if wanted.gpu and find_gpu(wanted.gpu) != find_gpu(str(profile.gpu_name)):
        return False
    try:
        ran = Plan(Workload.from_dict(profile.workload or {}), plan.model)
    except CumulusError:
        return False
    if not plan.assumed.keys() >= set(guessed(ran, (*SIZES, *CHOICES))):
        return False
    other = vars(ran.workload)
    ignored = {"model", "gpu", *(name for name in _CIRCUMSTANCES if getattr(wanted, name) is None)}
    return all(value == other[name] for name, value in vars(wanted).items() if name not in ignored)
