"""Fits the trees, validates them on whole groups left out, and calibrates the bound."""

import hashlib
import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xgboost
from sklearn.model_selection import GroupKFold

from cumulus.files import encode_record, replacing
from cumulus_predictor.learning import examples
from cumulus_predictor.learning.correction import FORMAT_VERSION, LARGEST_CORRECTION, SHIPPED_MODEL, Correction, Tree
from cumulus_predictor.learning.features import FEATURES

COVERAGE = 0.975
"""Of the bound. It is above the 95% aimed at, because runs of a new source are not exchangeable with the old."""

_MOST_FOLDS = 12
_ROUNDS = 40
_PARAMETERS = {
    # Errors beyond a few percent are mostly facts that a record leaves out, so they must not count for more.
    "objective": "reg:absoluteerror",
    "max_depth": 3,
    "eta": 0.1,
    "min_child_weight": 3,
    "base_score": 0.0,
    "nthread": 1,
    "seed": 0,
}


def trusted(rows: pd.DataFrame) -> pd.DataFrame:
    """The rows to learn from: known shapes, a finished run, and a figure that is not absurd."""
    return rows[rows["grade"].isin(["A", "B"]) & ~rows["oom"].astype(bool) & (log_ratio(rows).abs() < math.log(3))]


def log_ratio(rows: pd.DataFrame) -> "pd.Series[float]":
    return (rows["measured"] / rows["computed"]).astype(float).map(math.log)


def fit_booster(rows: pd.DataFrame) -> xgboost.Booster:
    data = xgboost.DMatrix(rows[list(FEATURES)].astype(float), label=log_ratio(rows))
    return xgboost.train(_PARAMETERS, data, _ROUNDS)


def predict(booster: xgboost.Booster, rows: pd.DataFrame) -> "pd.Series[float]":
    """log(measured / computed), as the trees expect it."""
    values = booster.predict(xgboost.DMatrix(rows[list(FEATURES)].astype(float)))
    return pd.Series(values, index=rows.index, dtype=float).clip(-LARGEST_CORRECTION, LARGEST_CORRECTION)


def out_of_fold(
    rows: pd.DataFrame, groups: "pd.Series[Any]", *, base: pd.DataFrame | None = None, folds: int = _MOST_FOLDS
) -> "pd.Series[float]":
    """`predict` for each row, by trees that saw `base` and the other groups' rows, but none of its own group."""
    result = pd.Series(0.0, index=rows.index)
    if groups.nunique() < 2:
        return result if base is None else predict(fit_booster(base), rows)
    for seen, unseen in GroupKFold(min(folds, groups.nunique())).split(rows, groups=groups):
        training = trusted(rows.iloc[seen]) if base is None else pd.concat([base, trusted(rows.iloc[seen])])
        result.update(predict(fit_booster(training), rows.iloc[unseen]))
    return result


def conformal_margin(errors: "pd.Series[float]") -> float:
    """The error that `COVERAGE` of new runs stay below, with the correction for a finite sample."""
    ordered = np.sort(errors.to_numpy())
    return max(0.0, float(ordered[min(len(ordered), math.ceil((len(ordered) + 1) * COVERAGE)) - 1]))


def margins(rows: pd.DataFrame, expected: "pd.Series[float]") -> tuple[float, float]:
    """The bound with and without the allocator's replay, from the rows that include the allocator's cache."""
    errors = (log_ratio(rows) - expected)[rows["measures"] != "allocated"]
    skipped = (rows["computed"] / rows["swept"]).astype(float).map(math.log)[errors.index]
    return conformal_margin(errors), conformal_margin(errors + skipped)


def to_correction(booster: xgboost.Booster, bounds: tuple[float, float], profile_ids: Sequence[str] = ()) -> Correction:
    saved = json.loads(booster.save_raw("json"))["learner"]["gradient_booster"]["model"]["trees"]
    return Correction(
        trees=[_nested(tree, 0) for tree in saved],
        margin=round(bounds[0], 4),
        sweep_margin=round(bounds[1], 4),
        shipped_digest=hashlib.sha256(examples.SHIPPED_EXAMPLES.read_bytes()).hexdigest()[:16],
        profile_ids=list(profile_ids),
    )


def _nested(tree: dict[str, Any], node: int) -> Tree:
    value = float(np.float32(tree["split_conditions"][node]))
    if tree["left_children"][node] < 0:
        return round(value, 7)
    less, rest = _nested(tree, tree["left_children"][node]), _nested(tree, tree["right_children"][node])
    return [tree["split_indices"][node], value, less, rest]


def fit_shipped() -> Correction:
    rows = trusted(examples.shipped_examples())
    return to_correction(fit_booster(rows), margins(rows, out_of_fold(rows, rows["source"])))


def rebuild_shipped(table: Path) -> Correction:
    """Compute every row of the measurement table, and replace the package's examples and model."""
    computed = examples.table_examples(table).to_csv(index=False, float_format="%g")
    with replacing(examples.SHIPPED_EXAMPLES) as stream:
        stream.write(computed.encode())
    correction = fit_shipped()
    with replacing(SHIPPED_MODEL) as stream:
        stream.write(encode_record(correction.to_dict(), FORMAT_VERSION))
    return correction
