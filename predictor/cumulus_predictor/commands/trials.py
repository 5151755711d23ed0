"""Variations of one job, tried against one GPU."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from cumulus.errors import CumulusError
from cumulus.workload import Workload
from cumulus_predictor.commands.cards import Card
from cumulus_predictor.result import Estimate, Verdict

LARGEST_BATCH = 65_536

Changes = dict[str, Any]
Estimator = Callable[[Sequence[Workload]], Sequence[Estimate | CumulusError]]

_GUESSES_BEFORE_HALVING = 5


class Trials:
    """Estimates each variation once, and several in one call where it can, since a trace starts a process."""

    def __init__(self, workload: Workload, estimate: Estimate, card: Card, estimator: Estimator) -> None:
        self.workload, self.estimate, self.card, self._estimator = workload, estimate, card, estimator
        self._known: dict[Workload, Estimate | CumulusError] = {workload: estimate}

    def estimates(self, variations: Sequence[Changes]) -> list[Estimate | None]:
        """None for a variation that the model does not allow."""
        workloads = [replace(self.workload, **changes) for changes in variations]
        if new := [workload for workload in dict.fromkeys(workloads) if workload not in self._known]:
            self._known.update(zip(new, self._estimator(new), strict=True))
        return [result if isinstance(result := self._known[workload], Estimate) else None for workload in workloads]

    def reach(self, variations: Sequence[Changes], goal: Verdict) -> list[bool]:
        return [_needed(estimate, goal) <= self.card.usable_bytes for estimate in self.estimates(variations)]

    def largest_batch(self, goal: Verdict, vary: Callable[[int], Changes], limit: int = LARGEST_BATCH) -> int:
        """A batch size that reaches `goal` while the next does not, or 0. `vary` gives the changes for a size.

        Memory is nearly linear in the batch, so following a line takes fewer estimates than halving does.
        """
        needs: dict[int, float] = {}
        room, good, bad = self.card.usable_bytes, 0, limit + 1
        sizes = [min(self.workload.batch_size or 1, limit)]
        while True:
            for size, estimate in zip(sizes, self.estimates([vary(size) for size in sizes]), strict=True):
                needs[size] = _needed(estimate, goal)
            bad = min((size for size, need in needs.items() if need > room), default=bad)
            good = max((size for size in needs if size < bad), default=0)
            if bad - good == 1:
                return good
            guess = _along_line(needs, room) if len(needs) <= _GUESSES_BEFORE_HALVING * len(sizes) else None
            if guess is None:
                guess = 1 if not good else (good + bad) // 2 if bad <= limit else 4 * good
            sizes = [max(good + 1, min(guess, bad - 1))]
            if self.estimate.method == "trace" and sizes[0] + 1 < bad:
                sizes.append(sizes[0] + 1)


def _needed(estimate: Estimate | None, goal: Verdict) -> float:
    if estimate is None:
        return float("inf")
    return estimate.required_bytes if goal == "fits" else estimate.minimum_bytes


def _along_line(needs: dict[int, float], room: int) -> int | None:
    """Where the line through the two points nearest to `room` crosses it."""
    nearest = sorted(needs, key=lambda size: abs(needs[size] - room))[:2]
    small, large = min(nearest), max(nearest)
    if not needs[small] < needs[large] < float("inf"):
        return None
    return small + int((room - needs[small]) * (large - small) // (needs[large] - needs[small]))
