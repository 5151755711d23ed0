"""Fits the trees, validates them on whole groups left out, and calibrates the bound."""

import hashlib
import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xgboost
from sklearn.model_selection import GroupKFold

from cumulus.storage.files import encode_record, replacing
from cumulus_predictor.correction.features import FEATURES, QUANTITIES, SHIPPED_MODEL
from cumulus_predictor.correction.trees import (
    FORMAT_VERSION,
    Correction,
    Tree,
    Trees,
    log_factor,
    spread,
)
from cumulus_predictor.learning import examples

COVERAGE = 0.975
"""Of the bound. It is above the 95% aimed at, because runs of a new source are not exchangeable with the old."""

_MOST_FOLDS = 50
# Errors beyond a few percent are mostly facts that a record leaves out, so they must not count for more.
_COMMON = {"objective": "reg:absoluteerror", "base_score": 0.0, "nthread": 1, "seed": 0}
# Deeper trees learn each source's own habits, and then do worse on a source that they have not seen.
_PUBLISHED = {"max_depth": 1, "eta": 0.1, "min_child_weight": 10}, 10


def log_ratio(rows: pd.DataFrame) -> "pd.Series[float]":
    return pd.Series(np.log(rows["measured"].astype(float) / rows["computed"].astype(float)), index=rows.index)


def fit_booster(
    rows: pd.DataFrame, labels: "pd.Series[float]", settings: tuple[dict[str, Any], int]
) -> xgboost.Booster:
    data = xgboost.DMatrix(rows[list(FEATURES)].to_numpy(float), label=labels.to_numpy(), nthread=1)
    return xgboost.train({**_COMMON, **settings[0]}, data, settings[1])


def to_trees(booster: xgboost.Booster) -> list[Tree]:
    def nested(tree: dict[str, Any], node: int) -> Tree:
        value = float(np.float32(tree["split_conditions"][node]))
        if tree["left_children"][node] < 0:
            return round(value, 7)
        less, rest = nested(tree, tree["left_children"][node]), nested(tree, tree["right_children"][node])
        return [tree["split_indices"][node], value, less, rest]

    saved = json.loads(booster.save_raw("json"))["learner"]["gradient_booster"]["model"]["trees"]
    return [nested(tree, 0) for tree in saved]


def predict(trees: Trees, rows: pd.DataFrame) -> "pd.Series[float]":
    """log(measured / computed), as the trees expect it."""
    pairs = zip(rows["measures"], rows[list(FEATURES)].to_numpy(float).tolist(), strict=True)
    return pd.Series([log_factor(trees[quantity], row) for quantity, row in pairs], index=rows.index, dtype=float)


def _boosted(base: Trees, rows: pd.DataFrame, settings: tuple[dict[str, Any], int]) -> Trees:
    """`base`, followed by trees for what it leaves unexplained."""
    residuals, trees = log_ratio(rows) - predict(base, rows), dict(base)
    for quantity, own in rows.groupby("measures"):
        trees[str(quantity)] = base[str(quantity)] + to_trees(fit_booster(own, residuals[own.index], settings))
    return trees


def fit_published(rows: pd.DataFrame) -> Trees:
    """A quantity gets trees only if they lower its error on sources that they have not seen."""
    none: Trees = {quantity: [] for quantity in QUANTITIES}
    expected = out_of_fold(rows, rows["source"], lambda seen: _boosted(none, seen, _PUBLISHED))
    gains = (log_ratio(rows).abs() - (log_ratio(rows) - expected).abs()).groupby(rows["measures"]).mean()
    return _boosted(none, rows[rows["measures"].isin(gains.index[gains > 0])], _PUBLISHED)


def out_of_fold(
    rows: pd.DataFrame, groups: "pd.Series[Any]", fit: Callable[[pd.DataFrame], Trees], folds: int = _MOST_FOLDS
) -> "pd.Series[float]":
    """`predict` for each row, by trees that `fit` made from the other groups' rows."""
    if groups.nunique() < 2:
        return predict(fit(rows.iloc[:0]), rows)
    splits = GroupKFold(min(folds, groups.nunique())).split(rows, groups=groups)
    parts = [predict(fit(rows.iloc[seen]), rows.iloc[unseen]) for seen, unseen in splits]
    return pd.concat(parts).reindex(rows.index)


def margin(rows: pd.DataFrame, column: str = "computed") -> float:
    """The conformal bound on the rows' errors, for predictions of `column` times the `held_out` correction.

    Allocated bytes count too: a tensor that was missed there is missing from device bytes as well.
    """
    predicted = rows[column].to_numpy(float) * np.exp(rows["held_out"].to_numpy(float))
    scores = np.sort(((rows["measured"] - predicted) / spread(predicted, rows["sharded"])).to_numpy(float))
    return round(max(0.0, float(scores[min(len(scores), math.ceil((len(scores) + 1) * COVERAGE)) - 1])), 4)


def calibrated(trees: Trees, rows: pd.DataFrame, **more: Any) -> Correction:
    return Correction(
        trees=trees,
        margin=margin(rows),
        sweep_margin=max(margin(rows), margin(rows, "swept")),
        shipped_digest=hashlib.sha256(examples.SHIPPED_EXAMPLES.read_bytes()).hexdigest()[:16],
        **more,
    )


def rebuild_shipped(table: Path) -> Correction:
    """Compute the measurement table's trusted rows, and replace the package's examples and model."""
    rows = examples.trusted(examples.table_examples(examples.table_runs(table)))
    rows = rows.assign(held_out=out_of_fold(rows, rows["source"], fit_published).round(5))
    with replacing(examples.SHIPPED_EXAMPLES) as stream:
        stream.write(rows.to_csv(index=False, float_format="%g").encode())
    correction = calibrated(fit_published(rows), rows)
    with replacing(SHIPPED_MODEL) as stream:
        stream.write(encode_record(correction.to_dict(), FORMAT_VERSION))
    return correction
