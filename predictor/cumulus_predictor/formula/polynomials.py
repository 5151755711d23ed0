"""The size of each tensor of a job, as a function of its batch size and its length.

Jobs that differ only in those two make the same tensors in the same order, and each size is a coefficient times a power
of each. So the formula runs once, with two numbers so large that the powers can be read off the length of each size in
bits. No other module sees what those sizes are.
"""

from collections.abc import Hashable, Sequence
from copy import copy
from dataclasses import replace

import numpy as np

from cumulus_predictor import formula
from cumulus_predictor.formula.passes import SweepTraits
from cumulus_predictor.memory.sharding import distribute
from cumulus_predictor.plan import Plan

_BITS = 96
_LENGTH, _BATCH = 2**_BITS, 2 ** (3 * _BITS)
_FRACTION_BITS = 24
"""A coefficient may be below one, as when the tokens are shared out among experts."""


def family_of(plan: Plan) -> Hashable:
    """Equal for the plans that one `ScalableTimeline` serves."""
    traits = _traits(plan)
    scaled = ("batch_size", "sequence_length") if traits.length_varies else ("batch_size",)
    varied = ("config", *(scaled if plan.is_scalable else ()))
    settings = tuple(value for name, value in vars(plan.workload).items() if name not in varied)
    return settings, plan.model.as_text, traits


class ScalableTimeline:
    """In `timeline`, a tensor's size is only a number that tensors of equal size share. `sizes` gives the bytes."""

    def __init__(self, plan: Plan) -> None:
        template = copy(plan)
        if plan.is_scalable:
            template.batch_size = _BATCH
        if plan.is_scalable and _traits(plan).length_varies:
            template.sequence_length = _LENGTH
            template.decoder_length = plan.workload.decoder_length or _LENGTH
        huge = distribute(formula.timeline(template), plan)
        numbers = {size: number for number, size in enumerate(dict.fromkeys(huge.sizes))}
        self.timeline = replace(huge, sizes=list(map(numbers.__getitem__, huge.sizes)))
        self._terms = np.array([(size.bit_length() + _FRACTION_BITS) // _BITS for size in numbers])
        terms = zip(numbers, self._terms.tolist(), strict=True)
        self._coefficients = np.array([size / (1 << term * _BITS) for size, term in terms])

    def sizes(self, plans: Sequence[Plan]) -> np.ndarray:
        """A row for each plan of the family, with a column for each of the timeline's numbers."""
        batch, length = np.array([(plan.batch_size, plan.sequence_length) for plan in plans], float).T
        powers = np.array([batch**0, length, length**2, batch, batch * length, batch * length**2])
        sizes: np.ndarray = powers[self._terms].T * self._coefficients
        return sizes


def _traits(plan: Plan) -> SweepTraits:
    traits: SweepTraits = plan.model.module("formula").sweep_traits(plan)
    return traits
