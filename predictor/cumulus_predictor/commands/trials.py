"""Variations of one job, tried against one GPU."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from cumulus.errors import CumulusError
from cumulus_predictor.catalogue.cards import Card
from cumulus_predictor.estimation import estimate_all, floor
from cumulus_predictor.kinds.workload import Workload
from cumulus_predictor.memory.lines import along_line
from cumulus_predictor.memory.timeline import PER_BATCH
from cumulus_predictor.result import ALLOCATOR_CACHE, Estimate, Verdict

LARGEST_BATCH = 65_536

Changes = dict[str, Any]

_PER_SAMPLE = (*PER_BATCH, ALLOCATOR_CACHE)
_GUESSES_BEFORE_HALVING = 6


class Trials:
    """Estimates each variation once, and several in one call where it can, since a trace starts a process."""

    def __init__(
        self,
        workload: Workload,
        estimate: Estimate,
        card: Card,
        factory: str | None,
        widen: Callable[[Estimate, Workload], Estimate] | None = None,
    ) -> None:
        """`widen` does to each variation's bound what has been done to that of `estimate`."""
        self._widen = widen
        self.workload, self.estimate, self.card, self._factory = workload, estimate, card, factory
        self.traced = estimate.method == "trace"
        self._full: dict[Workload, Estimate | CumulusError] = {workload: estimate}
        self._floors: dict[Workload, Estimate | CumulusError | None] = {}

    def estimates(self, variations: Sequence[Changes], *, quick: bool = False) -> list[Estimate | None]:
        """None for a variation that the model does not allow. A quick one is exact only in its allocated bytes."""
        jobs = [replace(self.workload, **changes) for changes in variations]
        floors = {job: self._floor(job) for job in jobs if quick and not self.traced and job not in self._full}
        if new := [job for job in dict.fromkeys(jobs) if job not in self._full and not floors.get(job)]:
            self._full.update(zip(new, map(self._widened, estimate_all(new, factory=self._factory), new), strict=True))
        found = (self._full.get(job) or floors[job] for job in jobs)
        return [result if isinstance(result, Estimate) else None for result in found]

    def reaches(self, changes: Changes, goal: Verdict, *, quick: bool = False) -> bool:
        """A quick answer errs towards yes, until the full one has been asked for."""
        (estimate,) = self.estimates([changes], quick=quick)
        return _needed(estimate, goal) <= self.card.usable_bytes

    def _floor(self, job: Workload) -> Estimate | CumulusError | None:
        if job not in self._floors:
            result = floor(job)
            self._floors[job] = result and self._widened(result, job)
        return self._floors[job]

    def _widened(self, result: Estimate | CumulusError, job: Workload) -> Estimate | CumulusError:
        return self._widen(result, job) if self._widen and isinstance(result, Estimate) else result

    def largest_batch(self, goal: Verdict, limit: int = LARGEST_BATCH) -> int:
        """A batch size that reaches `goal` while the next does not, or 0.

        Memory is nearly linear in the batch, so following a line takes fewer estimates than halving does.
        """
        job, room = self.workload, self.card.usable_bytes
        if _needed(self.estimate, goal) > room and not self.reaches({"batch_size": 1}, goal, quick=True):
            return 0
        tried = (other.batch_size for other in self._full if replace(other, batch_size=job.batch_size) == job)
        sizes = [size for size in tried if size and size <= limit] or [1]
        needs: dict[int, float] = {}
        guesses = 0
        while True:
            estimates = self.estimates([{"batch_size": size} for size in sizes])
            needs |= {size: _needed(estimate, goal) for size, estimate in zip(sizes, estimates, strict=True)}
            bad = min((size for size, need in needs.items() if need > room), default=limit + 1)
            good = max((size for size in needs if size < bad), default=0)
            if bad - good == 1:
                return good
            guesses += 1
            points = needs if len(needs) > 1 else {0: needs[sizes[0]] * _fixed_share(estimates[0]), **needs}
            guess = along_line(points, room) if guesses <= _GUESSES_BEFORE_HALVING else None
            if guess is None:
                guess = 1 if not good else (good + bad) // 2 if bad <= limit else 4 * good
            size = max(good + 1, min(guess, bad - 1))
            sizes = [size, size + 1] if self.traced and size + 1 < bad else [size]


def _needed(estimate: Estimate | None, goal: Verdict) -> float:
    if estimate is None:
        return float("inf")
    return estimate.required_bytes if goal == "fits" else estimate.minimum_bytes


def _fixed_share(estimate: Estimate | None) -> float:
    return 1 - sum(estimate.breakdown.get(kind, 0) for kind in _PER_SAMPLE) / estimate.device_bytes if estimate else 1
