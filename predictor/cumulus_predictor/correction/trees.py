"""A trained model as a JSON file, evaluated here because importing xgboost takes seconds."""

import math
from array import array
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from cumulus.storage.files import read_record
from cumulus.units import GIB
from cumulus_predictor.correction.features import FEATURES, SHIPPED_MODEL

FORMAT_VERSION = 1
_LARGEST_CORRECTION = math.log(2)

Tree = Any
"""A leaf's value, or `[feature, threshold, tree for less, tree for the rest]`."""
Trees = dict[str, list[Tree]]
"""For each quantity, the trees whose sum is log(measured / computed)."""


def log_factor(trees: list[Tree], row: Sequence[float]) -> float:
    values = array("f", row)  # XGBoost compares in single precision.
    total = 0.0
    for tree in trees:
        while type(tree) is list:
            tree = tree[2] if values[tree[0]] < tree[1] else tree[3]
        total += tree
    return max(-_LARGEST_CORRECTION, min(_LARGEST_CORRECTION, total))


def spread(size_bytes: Any, sharded: Any) -> Any:
    """The scale of an estimate's error, for numbers or columns of them.

    The context is uncertain even for the smallest job. What a sharded job caches depends on the timing of its streams.
    """
    return (size_bytes + 2 * GIB) * (1 + sharded)


@dataclass(frozen=True, kw_only=True)
class Correction:
    trees: Trees
    margin: float
    """The conformal bound on (measured - predicted) / `spread`."""
    sweep_margin: float
    """The same for estimates that skip the allocator's replay."""
    features: list[str] = field(default_factory=lambda: list(FEATURES))
    shipped_digest: str = ""
    """Identifies the shipped examples, and with them the formula that this model corrects."""
    profile_ids: list[str] = field(default_factory=list)
    """Only a site's model of version 1 has any."""

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)


@cache
def shipped_correction() -> Correction:
    return read_correction(SHIPPED_MODEL)


def read_correction(path: Path) -> Correction:
    return Correction(**read_record(path, FORMAT_VERSION) or {})
