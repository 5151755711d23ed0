import json
import math
from pathlib import Path

import pytest

from cumulus.errors import NewerFormatError
from cumulus.storage.files import read_as
from cumulus_predictor import Workload, estimate, refit_if_due
from cumulus_predictor.correction.site import site_model_path
from cumulus_predictor.correction.trees import log_factor, read_correction, shipped_correction
from cumulus_predictor.experience import misses
from cumulus_predictor.experience.misses import Baseline
from cumulus_predictor.experience.rehearsed import rehearsed_jobs
from cumulus_predictor.learning.refitting import refit_now

FOLDER = Path(__file__).parent
JOB = Workload(model="distilgpt2", batch_size=1, sequence_length=64)


def install(version=2, **changes):
    site_model_path().parent.mkdir(parents=True)
    site_model_path().write_text(json.dumps(json.loads((FOLDER / f"model-v{version}.json").read_text()) | changes))


def test_a_version_1_model_opens():
    model = read_correction(FOLDER / "model-v1.json")
    assert (model.margin, model.profile_ids) == (0.1, ["first", "second"])
    assert log_factor(model.trees["allocated"], [0.0]) == pytest.approx(0.25)
    assert log_factor(model.trees["allocated"], [1.0]) == pytest.approx(-0.05)


def test_a_site_model_is_used_with_the_formula_that_it_was_fitted_to():
    before = estimate(JOB)
    install(shipped_digest=shipped_correction().shipped_digest)
    assert estimate(JOB).allocated_bytes / before.allocated_bytes == pytest.approx(math.exp(0.25))


def test_a_version_3_site_model_may_hold_offsets():
    before = estimate(JOB)
    install(3, shipped_digest=shipped_correction().shipped_digest)
    assert estimate(JOB).allocated_bytes - before.allocated_bytes == 2**29


def test_a_version_1_note_of_a_rehearsal_opens(home):
    (home.predictor / "rehearsed").mkdir(parents=True)
    (home.predictor / "rehearsed" / "job.json").write_bytes((FOLDER / "rehearsed-v1.json").read_bytes())
    (job,) = rehearsed_jobs(home, {"job"}).values()
    assert (job.scope.gpu, job.estimate.device_bytes, job.estimate.breakdown["weights"]) == ("T4", 3000, 1000)


def test_a_site_model_for_another_formula_is_set_aside():
    before = estimate(JOB)
    install()
    assert estimate(JOB) == before


def test_a_version_1_site_model_is_set_aside_and_makes_a_refit_due(home):
    before = estimate(JOB)
    install(1, shipped_digest=shipped_correction().shipped_digest)
    home.history.touch()
    assert estimate(JOB) == before
    assert refit_if_due() is not None
    assert refit_if_due() is None


def test_a_version_1_baseline_opens():
    assert read_as(Baseline, FOLDER / "baseline-v1.json", misses.FORMAT_VERSION) == Baseline(1000, 2000, 3000)


def test_a_newer_model_is_refused_by_a_refit_and_left_untouched():
    before = estimate(JOB)
    install(format_version=4, shipped_digest=shipped_correction().shipped_digest)
    content = site_model_path().read_bytes()
    with pytest.raises(NewerFormatError, match="Upgrade"):
        refit_now()
    assert site_model_path().read_bytes() == content
    assert estimate(JOB) == before


def test_a_version_1_refit_record_opens(home):
    home.predictor.mkdir(parents=True)
    home.history.touch()
    (home.predictor / "refit.json").write_bytes((FOLDER / "refit-v1.json").read_bytes())
    assert refit_if_due().profiles == 0  # The record counts 40 profiles, so the history has changed.
