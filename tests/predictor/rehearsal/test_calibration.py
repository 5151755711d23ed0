import hashlib

import pandas as pd
import pytest

from benchmarks.rehearsal_rows import measured_rows
from cumulus_predictor.learning import fit
from cumulus_predictor.rehearsal import calibration
from cumulus_predictor.rehearsal.correction import shipped_correction


def test_the_shipped_bound_comes_from_the_shipped_examples_and_those_from_published_figures():
    examples, correction = pd.read_csv(calibration.SHIPPED_EXAMPLES), shipped_correction()
    published = {row["id"]: row for row in measured_rows()}

    assert correction.shipped_digest == hashlib.sha256(calibration.SHIPPED_EXAMPLES.read_bytes()).hexdigest()[:16]
    assert correction.margin == pytest.approx(fit.margin(calibration.held_out(examples, "source")), rel=0.02)
    assert [int(published[row.id][f"peak_{row.measures}_bytes"]) for row in examples.itertuples()] == [
        *examples.measured
    ]
