"""Sizes a script that has no workload from its own runs at other batch sizes and lengths."""

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

from cumulus.errors import CumulusError, NewerFormatError
from cumulus.profiles.history import History
from cumulus.profiles.profile import Profile
from cumulus.storage.files import append_lines, decode_record, encode_record
from cumulus.storage.home import Home
from cumulus_predictor.experience import repeats
from cumulus_predictor.experience.arguments import BATCH
from cumulus_predictor.experience.readings import is_plausible
from cumulus_predictor.result import MOST_RUNS_NAMED, Estimate

FORMAT_VERSION = 1

_FEWEST_RUNS = 2
_NEWEST_RUNS = 64
_HEADROOM = 1.1
_FARTHEST = 4

Sizes = Mapping[str, int]


@dataclass(frozen=True)
class _PastRun:
    sizes: Sizes
    estimate: Estimate

    def growth(self, sizes: Sizes) -> float:
        """Memory grows at most in step with the batch, and with the square of a length or of an image's side."""
        powers = {name: 1 if BATCH.fullmatch(name) else 2 for name in sizes}
        return math.prod(max(1, sizes[name] / self.sizes[name]) ** power for name, power in powers.items())

    def ceiling(self, sizes: Sizes) -> float:
        return self.estimate.device_bytes + (self.growth(sizes) - 1) * self.estimate.reserved_bytes


class ScriptHistory:
    """The submissions that differ only in their sizes and in harmless options. `key` stands for all that they share."""

    def __init__(self, home: Home, key: str) -> None:
        self._home, self._path = home, home.predictor / "scripts" / f"{key}.jsonl"

    def remember(self, fingerprint: str, sizes: Sizes) -> None:
        """Only what ran is noted here. What it used is in the history, so a removed profile counts no more."""
        if fingerprint not in self._submitted:
            append_lines(self._path, encode_record({"fingerprint": fingerprint, "sizes": sizes}, FORMAT_VERSION))

    def estimate(self, sizes: Sizes) -> Estimate | None:
        """None unless its runs agree with each other, and one of them is near enough."""
        runs, unfinished = self._runs
        if len(runs) < _FEWEST_RUNS or any(run.sizes.keys() != sizes.keys() for run in runs):
            return None
        if any(all(other.get(name, 0) <= size for name, size in sizes.items()) for other in unfinished):
            return None
        if any(other.estimate.device_bytes > _HEADROOM * run.ceiling(other.sizes) for run in runs for other in runs):
            return None  # Something else decides its memory, such as the data.
        nearest = min(runs, key=lambda run: run.ceiling(sizes))
        if nearest.growth(sizes) > _FARTHEST:
            return None
        device = min([nearest.ceiling(sizes), *(_between(low, high, sizes) for low in runs for high in runs)])
        smaller = [run.estimate for run in runs if all(run.sizes[name] <= size for name, size in sizes.items())]
        device = max([device, *(estimate.device_bytes for estimate in smaller)])
        ids = tuple(name for run in runs for name in run.estimate.learned_from)[-MOST_RUNS_NAMED:]
        result = _resized(nearest.estimate, round(device))
        note = f"An upper estimate from {len(runs)} runs of this script with other arguments."
        return replace(result, notes=(note,), learned_from=ids)

    def has_room_for(self, estimate: Estimate) -> bool:
        """Whether a GPU that it has run on holds that much. An upper estimate is no reason to refuse a job."""
        totals = [profile.gpu_total_bytes for own in self._profiles.values() for profile in own]
        return estimate.required_bytes < 0.95 * max(filter(None, totals), default=0)

    @cached_property
    def _submitted(self) -> dict[str, Sizes]:
        found = {}
        with suppress(FileNotFoundError):
            for line in self._path.read_bytes().splitlines():
                try:
                    record = decode_record(line, FORMAT_VERSION, self._path)
                    found[record["fingerprint"]] = record["sizes"]
                except NewerFormatError:
                    raise
                except (CumulusError, ValueError, KeyError):
                    continue  # Its writer was killed part-way.
        return found

    @cached_property
    def _profiles(self) -> dict[str, list[Profile]]:
        found: dict[str, list[Profile]] = {}
        for profile in History(self._home.history).profiles() if self._submitted else ():
            if profile.fingerprint in self._submitted and is_plausible(profile):
                found.setdefault(profile.fingerprint, []).append(profile)
        return found

    @cached_property
    def _runs(self) -> tuple[list[_PastRun], list[Sizes]]:
        """Those that finished, and the sizes of those that have only run out of memory."""
        runs, unfinished = [], []
        for fingerprint, profiles in self._profiles.items():
            estimate = repeats.from_profiles(profiles, None)
            if estimate and any(profile.is_finished for profile in profiles):
                runs.append(_PastRun(self._submitted[fingerprint], estimate))
            elif any(profile.oom for profile in profiles):
                unfinished.append(self._submitted[fingerprint])
        return runs[-_NEWEST_RUNS:], unfinished


def _between(low: _PastRun, high: _PastRun, sizes: Sizes) -> float:
    """The peak is the highest of several straight lines over the batch size, so it stays below any chord."""
    differing = [name for name, size in sizes.items() if not low.sizes[name] == high.sizes[name] == size]
    if len(differing) != 1 or not BATCH.fullmatch(name := differing[0]):
        return math.inf
    if not low.sizes[name] < sizes[name] < high.sizes[name]:
        return math.inf
    share = (sizes[name] - low.sizes[name]) / (high.sizes[name] - low.sizes[name])
    return (1 - share) * low.estimate.device_bytes + share * high.estimate.device_bytes


def _resized(run: Estimate, device: int) -> Estimate:
    reserved = max(1, device - (run.device_bytes - run.reserved_bytes))
    allocated = round(reserved * run.allocated_bytes / max(1, run.reserved_bytes))
    sizes = Profile(gpu_name="", allocated_bytes=allocated, reserved_bytes=reserved, device_bytes=device)
    result = repeats.as_estimate(sizes, 1)
    return replace(result, required_bytes=round(_HEADROOM * result.required_bytes))
