"""Fits trees to a site's runs, and keeps them for the families that they help."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

import numpy as np
import xgboost

from cumulus_predictor.correction.evidence import Scope
from cumulus_predictor.correction.features import QUANTITIES, site_features
from cumulus_predictor.correction.site import FORMS, Form, SiteModel, SiteRun, error_in, size_of
from cumulus_predictor.correction.trees import shipped_correction
from cumulus_predictor.learning.fit import to_trees
from cumulus_predictor.result import Estimate

FEWEST_WORKLOADS = 3
NEWEST_OF_A_SCOPE = 24
"""Older runs are dropped, so that a change of the site's stack is followed."""

_FOLDS = 5
_LARGEST_COUNTED_ERROR = 0.5
# Smaller gains in the mean error are mostly chance. A family that gains much keeps the trees though the site does not.
_LEAST_GAIN, _LEAST_GAIN_ALONE = 0.004, 0.02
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

    def errors(self, form: Form) -> dict[str, float]:
        return {name: error_in(form, size, size_of(self.estimate, name)) for name, size in self.measured.items()}

    def miss(self, estimate: Estimate) -> float:
        """On the outermost quantity that was measured, since that is what a GPU must hold."""
        name = max(self.measured, key=QUANTITIES.index)
        return min(_LARGEST_COUNTED_ERROR, abs(error_in("factor", self.measured[name], size_of(estimate, name))))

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
    misses = {form: _left_out_misses(examples, form) for form in FORMS}
    form = min(FORMS, key=lambda form: sum(misses[form]))
    before = [item.miss(item.estimate) for item in examples]
    gains: defaultdict[str, list[float]] = defaultdict(list)
    for item, without, with_trees in zip(examples, before, misses[form], strict=True):
        gains[item.scope.family].append(without - with_trees)
    least = 0 if fmean(before) - fmean(misses[form]) >= _LEAST_GAIN else _LEAST_GAIN_ALONE
    unhelped = sorted(family for family, own in gains.items() if fmean(own) < least)
    model = SiteModel() if len(unhelped) == len(gains) else replace(fitted(examples, form), unhelped=unhelped)
    gained = sum(sum(own) for family, own in gains.items() if family not in unhelped)
    return model, fmean(before), fmean(before) - gained / len(examples)


def _left_out_misses(examples: Sequence[Example], form: Form) -> list[float]:
    folds = {workload: index % _FOLDS for index, workload in enumerate(sorted({item.workload for item in examples}))}
    models = {
        fold: fitted([item for item in examples if folds[item.workload] != fold], form) for fold in set(folds.values())
    }
    return [item.miss(item.corrected(models[folds[item.workload]])) for item in examples]


def fitted(examples: Sequence[Example], form: Form) -> SiteModel:
    runs = [SiteRun(item.id, item.scope, item.errors(form)) for item in examples]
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
    digest = shipped_correction().shipped_digest
    return SiteModel(form=form, trees=trees, features=names, runs=runs, shipped_digest=digest)
