"""Fits trees to a site's runs, and keeps them for the families that they help."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

import numpy as np
import xgboost

from cumulus_predictor.correction.evidence import Scope
from cumulus_predictor.correction.features import QUANTITIES, site_features
from cumulus_predictor.correction.site import SiteModel, SiteRun, size_of
from cumulus_predictor.correction.trees import shipped_correction
from cumulus_predictor.learning.fit import to_trees
from cumulus_predictor.result import Estimate

FEWEST_WORKLOADS = 3
NEWEST_OF_A_SCOPE = 24
"""Older runs are dropped, so that a change of the site's stack is followed."""

_FOLDS = 5
_LARGEST_COUNTED_ERROR = 0.5
_ROUNDS = 30
_SETTINGS = {
    "objective": "reg:absoluteerror",
    "base_score": 0.0,
    "nthread": 1,
    "seed": 0,
    "max_depth": 2,
    "eta": 0.2,
    "min_child_weight": 2,
}


@dataclass(frozen=True, kw_only=True)
class Example:
    id: str
    scope: Scope
    settings: Mapping[str, float]
    estimate: Estimate
    """Without anything learned from the site."""
    measured: Mapping[str, int]

    @property
    def workload(self) -> tuple[str, int]:
        """Ranks and repeats of one job are near copies, so they are left out together."""
        return self.scope.family, self.estimate.allocated_bytes

    def errors(self, estimate: Estimate) -> dict[str, float]:
        return {name: math.log(size / size_of(estimate, name)) for name, size in self.measured.items()}

    def corrected(self, model: SiteModel) -> Estimate:
        return model.corrected(self.estimate, self.scope, self.settings)


def newest(examples: Sequence[Example]) -> list[Example]:
    kept, counts = [], Counter[Scope]()
    for example in reversed(examples):
        counts[example.scope] += 1
        if counts[example.scope] <= NEWEST_OF_A_SCOPE:
            kept.append(example)
    return kept[::-1]


def validated(examples: Sequence[Example]) -> tuple[SiteModel, float, float]:
    """The model, and the mean error on runs left out without it and with it. Needs `FEWEST_WORKLOADS`."""
    folds = {workload: index % _FOLDS for index, workload in enumerate(sorted({item.workload for item in examples}))}
    before: defaultdict[str, list[float]] = defaultdict(list)
    after: defaultdict[str, list[float]] = defaultdict(list)
    for fold in set(folds.values()):
        model = fitted([item for item in examples if folds[item.workload] != fold])
        for item in (item for item in examples if folds[item.workload] == fold):
            before[item.scope.family] += _counted(item.errors(item.estimate))
            after[item.scope.family] += _counted(item.errors(item.corrected(model)))
    unhelped = sorted(family for family in before if sum(after[family]) >= sum(before[family]))
    after.update({family: before[family] for family in unhelped})
    model = SiteModel() if len(unhelped) == len(before) else replace(fitted(examples), unhelped=unhelped)
    error_before, error_after = (fmean(e for part in errors.values() for e in part) for errors in (before, after))
    return model, error_before, error_after


def _counted(errors: dict[str, float]) -> list[float]:
    return [min(abs(error), _LARGEST_COUNTED_ERROR) for error in errors.values()]


def fitted(examples: Sequence[Example]) -> SiteModel:
    runs = [SiteRun(item.id, item.scope, item.errors(item.estimate)) for item in examples]
    rows = {
        quantity: [
            (site_features(quantity, item.estimate, item.scope, item.settings), run.errors[quantity])
            for item, run in zip(examples, runs, strict=True)
            if quantity in run.errors
        ]
        for quantity in QUANTITIES
    }
    names = list(dict.fromkeys(name for own in rows.values() for known, _ in own for name in known))
    trees = {}
    for quantity, own in rows.items():
        if own:
            values = np.array([[known.get(name, 0.0) for name in names] for known, _ in own], dtype=float)
            data = xgboost.DMatrix(values, label=[error for _, error in own], nthread=1)
            trees[quantity] = to_trees(xgboost.train(_SETTINGS, data, _ROUNDS))
    return SiteModel(trees=trees, features=names, runs=runs, shipped_digest=shipped_correction().shipped_digest)
