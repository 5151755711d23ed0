"""What the predictor says of published runs whose source it has not seen."""

import numpy as np
import pandas as pd

from cumulus_predictor.correction.trees import spread
from cumulus_predictor.learning import examples, fit


def held_out_bounds(rows: pd.DataFrame, groups: "pd.Series[str]") -> pd.DataFrame:
    """`estimate` and `bound` over what was measured, each row's bound being calibrated on the other groups."""
    predicted = rows["computed"] * np.exp(rows["held_out"])
    margins = groups.map({name: fit.margin(rows[groups != name]) for name in groups.unique()})
    bounds = predicted + margins * spread(predicted, rows["sharded"])
    return pd.DataFrame({"estimate": predicted / rows["measured"], "bound": bounds / rows["measured"]})


def out_of_fold() -> pd.DataFrame:
    """`held_out_bounds` and `source` of each published reserved or device figure."""
    rows = examples.shipped_examples()
    return held_out_bounds(rows, rows["source"]).assign(source=rows["source"])[rows["measures"] != "allocated"]
