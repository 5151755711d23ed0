"""Sizes a job that has run before from its own measurements."""

from collections.abc import Sequence
from dataclasses import replace

from cumulus.profiles.history import History
from cumulus.profiles.profile import Profile
from cumulus.storage.home import Home
from cumulus.units import MIB
from cumulus_predictor.experience.readings import exhausted_bytes, is_plausible, limit_bytes, lone_outlier
from cumulus_predictor.result import ALLOCATOR_CACHE, CONTEXT, MOST_RUNS_NAMED, Estimate

_USUAL_CONTEXT = 600 * MIB
_NEWEST_PROFILES = 64
_HEADROOM = 1.05
_HEADROOM_BYTES = 128 * MIB
_GROWTH_AFTER_CUT = 1.25
_GROWTH_AFTER_OOM = 1.5


def estimate_repeat(fingerprint: str, prior: Estimate | None = None, *, home: Home | None = None) -> Estimate | None:
    """From the history's profiles with this fingerprint, or None if there are none.

    Runs that ran out of memory or were cut short are lower bounds: they can raise `prior`, and never lower it.
    """
    return from_profiles(History((home or Home.locate()).history).profiles(fingerprint), prior)


def was_measured(fingerprint: str, home: Home) -> bool:
    """Whether a run with this fingerprint finished, so that no prediction counts any more."""
    return any(item.is_finished and is_plausible(item) for item in History(home.history).profiles(fingerprint))


def from_profiles(profiles: Sequence[Profile], prior: Estimate | None) -> Estimate | None:
    profiles = _without_outliers([profile for profile in profiles if is_plausible(profile)][-_NEWEST_PROFILES:])
    finished = [profile for profile in profiles if profile.is_finished]
    result = as_estimate(max(finished, key=_device_bytes), len(finished), prior) if finished else prior
    for index, profile in enumerate(profiles):
        if not profile.is_finished:
            # Once a later run has finished, an early stop no longer suggests that much more was to come.
            settled = any(later.is_finished for later in profiles[index:]) or (finished and not profile.oom)
            growth = _HEADROOM if settled else _GROWTH_AFTER_OOM if profile.oom else _GROWTH_AFTER_CUT
            result = _raised(result, profile, growth)
            if profile.oom and not settled:
                result = _beyond_limit(result, profile)
    if not profiles or result is None:
        return None
    ids = tuple(profile.id for profile in profiles[-MOST_RUNS_NAMED:])
    return result if result is prior else replace(result, learned_from=ids)


def _without_outliers(profiles: list[Profile]) -> list[Profile]:
    peaks: dict[str, int] = {}
    for profile in (profile for profile in profiles if profile.is_finished):
        run = profile.run_id or profile.id
        peaks[run] = max(peaks.get(run, 0), _device_bytes(profile))
    outlier = lone_outlier(peaks)
    return [profile for profile in profiles if (profile.run_id or profile.id) != outlier]


def _device_bytes(profile: Profile) -> int:
    held = profile.reserved_bytes or profile.allocated_bytes or 0
    # NVML is sampled, so it can miss the peak that PyTorch's counters saw.
    return profile.device_bytes if profile.device_bytes and profile.device_bytes > held else held + _USUAL_CONTEXT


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
    passed = max(reached.device_bytes, limit_bytes(profile) if profile.oom else 0)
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
