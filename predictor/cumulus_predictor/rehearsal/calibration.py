"""Fits a rehearsal's correction and bound to measured runs that were also rehearsed."""

import hashlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from cumulus.storage.files import encode_record, replacing
from cumulus_predictor.correction.features import FEATURES
from cumulus_predictor.correction.trees import FORMAT_VERSION, Correction, Trees
from cumulus_predictor.learning import fit
from cumulus_predictor.rehearsal.correction import SHIPPED_MODEL, Rehearsed

SHIPPED_EXAMPLES = Path(__file__).with_name("examples.csv")
"""`computed` is what was rehearsed, and `measured` what others saw on a GPU."""


def examples(rehearsed: Rehearsed, measured: Mapping[str, int], **labels: str) -> Iterator[dict[str, Any]]:
    """One row for each measured quantity."""
    values = {name: round(value, 4) for name, value in zip(FEATURES, rehearsed.features(), strict=True)}
    for quantity, size in measured.items():
        yield {**labels, "measures": quantity, "measured": size, "computed": rehearsed.sizes[quantity], **values}


def fit_trees(rows: pd.DataFrame) -> Trees:
    """Allocated bytes are the allocator's own count, so they are never corrected."""
    return fit.fit_published(rows[rows["measures"] != "allocated"])


def held_out(rows: pd.DataFrame, group: str) -> pd.DataFrame:
    """With each row's correction by trees that have not seen its `group`. As in an estimate, it only ever adds."""
    return rows.assign(held_out=np.maximum(0, fit.out_of_fold(rows, rows[group], fit_trees)))


def rebuild_shipped(rows: pd.DataFrame) -> Correction:
    table = rows.to_csv(index=False, float_format="%g").encode()
    with replacing(SHIPPED_EXAMPLES) as stream:
        stream.write(table)
    margin = fit.margin(held_out(rows, "source"))
    digest = hashlib.sha256(table).hexdigest()[:16]
    correction = Correction(trees=fit_trees(rows), margin=margin, sweep_margin=margin, shipped_digest=digest)
    with replacing(SHIPPED_MODEL) as stream:
        stream.write(encode_record(correction.to_dict(), FORMAT_VERSION))
    return correction
