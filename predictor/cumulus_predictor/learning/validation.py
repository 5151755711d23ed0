"""What the predictor says of published runs whose source it has not seen."""

import numpy as np
import pandas as pd

from cumulus_predictor.learning import examples, fit


def out_of_fold() -> pd.DataFrame:
    """One row for each published reserved or device figure: `estimate` and `bound`, both over what was measured.

    Neither the trees nor the bound have seen the row's `source`.
    """
    rows = fit.trusted(examples.shipped_examples())
    errors = (fit.log_ratio(rows) - fit.out_of_fold(rows, rows["source"]))[rows["measures"] != "allocated"]
    sources = rows["source"][errors.index]
    margins = sources.map({name: fit.conformal_margin(errors[sources != name]) for name in sources.unique()})
    return pd.DataFrame({"source": sources, "estimate": np.exp(-errors), "bound": np.exp(margins - errors)})
