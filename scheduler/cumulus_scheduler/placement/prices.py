"""What a gap on a GPU is worth, given the sizes of the jobs that come.

Packing those sizes onto the fewest cards is the cutting-stock problem. The dual of its linear program prices each
size in cards (Gilmore and Gomory, 1961). A job of 81% costs a whole card if small jobs are too rare to fill what it
leaves, and those small jobs are then free. A gap is worth the dearest set of jobs that it can hold.
"""

from collections import Counter
from functools import lru_cache

import numpy as np

from cumulus_scheduler.placement.cluster import Amounts, Floats

STEPS = 1000
"""Sizes here are in this many steps of a card."""

_SMALLEST = STEPS // 100
_MOST_SIZES = 20
_MOST_PIVOTS = 100
_TOLERANCE = 1e-6


def gap_values(sizes: Amounts, counts: Amounts) -> Floats:
    """The worth in cards of each gap from 0 to STEPS, when jobs of these sizes come in these proportions."""
    if not len(sizes):
        return np.linspace(0, 1, STEPS + 1)
    # Quantiles bound the work, and seldom change with one more submission, so the answer is usually cached.
    ordered = np.sort(np.repeat(np.maximum(sizes, _SMALLEST), counts))
    for quantiles in (256, 128, 64, 32, _MOST_SIZES):
        sample = Counter(ordered[((np.arange(quantiles) + 0.5) * len(ordered) / quantiles).astype(int)].tolist())
        if len(sample) <= _MOST_SIZES:
            break
    return _solve(tuple(sample), tuple(sample.values()))


@lru_cache(maxsize=64)
def _solve(sizes: tuple[int, ...], counts: tuple[int, ...]) -> Floats:
    """The simplex method with column generation. SciPy's solver would double an idle daemon's memory."""
    # A column is one way to fill a card. The first basis fills each card with a single size.
    inverse = np.diag([1 / (STEPS // size) for size in sizes])
    cards = inverse @ np.array(counts, float)
    costs = np.ones(len(sizes))
    for _ in range(_MOST_PIVOTS):
        prices = costs @ inverse
        if prices.min() < -_TOLERANCE:
            column, cost = -np.eye(len(sizes))[prices.argmin()], 0.0  # a place for this size stays empty
        else:
            values = _knapsack(sizes, prices)
            if values[STEPS] <= 1 + _TOLERANCE:
                break
            column, cost = _best_filling(sizes, prices, values), 1.0
        direction = inverse @ column
        leaving = np.where(direction > _TOLERANCE, cards / np.maximum(direction, _TOLERANCE), np.inf).argmin()
        row, amount = inverse[leaving] / direction[leaving], cards[leaving] / direction[leaving]
        inverse -= np.outer(direction, row)
        cards -= direction * amount
        inverse[leaving], cards[leaving], costs[leaving] = row, amount, cost
    values = _knapsack(sizes, costs @ inverse)
    values /= values[STEPS]
    values.flags.writeable = False
    return values


def _knapsack(sizes: tuple[int, ...], prices: Floats) -> Floats:
    values = np.zeros(STEPS + 1)
    for size, price in zip(sizes, prices.tolist(), strict=True):
        if price <= values[size] + _TOLERANCE / STEPS:
            continue
        # Bundles of 1, 2, 4, ... jobs, each taken once at most, make up any number of them.
        while size <= STEPS:
            np.maximum(values[size:], values[:-size] + price, out=values[size:])
            size, price = 2 * size, 2 * price
    return values


def _best_filling(sizes: tuple[int, ...], prices: Floats, values: Floats) -> Floats:
    """How many jobs of each size make up the worth of a whole card."""
    widths = np.array(sizes)
    filling = np.zeros(len(sizes))
    gap = STEPS
    while gap >= sizes[0]:
        best = np.where(widths <= gap, prices + values[gap - widths], -np.inf).argmax()
        filling[best] += 1
        gap -= sizes[best]
    return filling
