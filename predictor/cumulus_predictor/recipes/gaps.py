"""What a recipe sets that bears on memory, and that the estimate leaves out."""

from dataclasses import dataclass

from cumulus_predictor.memory import timeline

_STATE = (timeline.GRADIENTS, timeline.OPTIMIZER_STATE, timeline.OPTIMIZER_SCRATCH)
_EVERYTHING = (*timeline.PER_BATCH, *_STATE, timeline.WEIGHTS, timeline.COMMUNICATION)


@dataclass(frozen=True)
class Effect:
    words: str
    widening: float
    """A share of the device bytes. It is an allowance, and no measurement stands behind it."""
    frees: tuple[str, ...] = ()
    """The parts of the breakdown that it may shrink."""


SAVES_ACTIVATIONS = Effect("likely to save activations", 0.05, timeline.PER_BATCH)
SAVES_STATE = Effect("likely to save gradients or optimizer state", 0.05, _STATE)
SAVES_WEIGHTS = Effect("likely to save weights, and maybe more", 0.05, _EVERYTHING)
ADDS = Effect("likely to add memory", 0.25)
ADDS_MUCH = Effect("may add much memory", 1.0)
EITHER = Effect("may add or save memory", 0.25, _EVERYTHING)
UNKNOWN = Effect("not known to Cumulus", 0.1, _EVERYTHING)


@dataclass(frozen=True)
class Gap:
    key: str
    """With its file, and without its value, which may be a secret."""
    effect: Effect
    allowance_bytes: int = 0
    """Where the most that it can add is known, that takes the place of the effect's share."""
