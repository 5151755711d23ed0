"""What the figures of a profile can be taken to say."""

import statistics
from collections.abc import Mapping

from cumulus.profiles.profile import Profile
from cumulus.units import GIB, MIB
from cumulus_predictor.catalogue.gpus import find_gpu

LARGEST_GPU = 2048 * GIB
SMALLEST_PEAK = MIB
"""Of reserved or device bytes: one segment of the allocator is larger, and so is any context."""
_OUTLIER_RATIO = 2
_OWN_FAULT = 0.8


def is_plausible(profile: Profile) -> bool:
    """Whether the figures could have come from a GPU."""
    counters = [size for size in (profile.allocated_bytes, profile.reserved_bytes) if size is not None]
    others = [size for size in (profile.device_bytes, profile.limit_bytes, profile.gpu_total_bytes) if size is not None]
    if not all(isinstance(size, int) and 0 <= size <= LARGEST_GPU for size in counters + others):
        return False
    held = (profile.reserved_bytes, profile.device_bytes)
    if profile.is_finished and any(0 < (size or 0) < SMALLEST_PEAK for size in held):
        return False
    gpu = find_gpu(str(profile.gpu_name))
    # A name may fit several sizes of one card, of which the largest has twice the memory.
    total = profile.gpu_total_bytes or (2 * gpu.memory_bytes if gpu else LARGEST_GPU)
    largest = max([*counters, profile.device_bytes or 0])
    return counters == sorted(counters) and largest <= total and (largest > 0 or profile.oom)


def figures(profile: Profile) -> list[int]:
    return [size for size in (profile.allocated_bytes, profile.reserved_bytes, profile.device_bytes) if size]


def is_below(profile: Profile, least: int) -> bool:
    """Whether it claims to have finished with less than that. NVML's figure counts only alone, being a sample."""
    return profile.is_finished and any(size < least for size in figures(profile)[:1])


def limit_bytes(profile: Profile) -> int:
    """What a run that ran out of memory was allowed. A record without any figure can only mean its whole GPU."""
    if profile.limit_bytes or profile.allocated_bytes or profile.reserved_bytes or profile.device_bytes:
        return profile.limit_bytes or 0
    gpu = find_gpu(str(profile.gpu_name))
    return profile.gpu_total_bytes or (gpu.usable_bytes if gpu else 0)


def exhausted_bytes(profile: Profile) -> int:
    """What it ran out of, unless it held so little of that that a neighbour may be to blame. Otherwise 0."""
    limit = limit_bytes(profile) if profile.oom else 0
    held = profile.reserved_bytes or profile.device_bytes or profile.allocated_bytes or 0
    return 0 if 0 < held < _OWN_FAULT * limit else limit


def lone_outlier(peaks: Mapping[str, float]) -> str | None:
    """Where several runs agree, a single one far above them is a bad reading."""
    if len(peaks) < 3:
        return None
    limit = _OUTLIER_RATIO * statistics.median(peaks.values())
    far = [run for run, peak in peaks.items() if peak > limit]
    return far[0] if len(far) == 1 else None
