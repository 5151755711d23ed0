from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import xgboost

from cumulus.profiles.history import History
from cumulus.profiles.profile import Profile
from cumulus.storage.home import Home
from cumulus.storage.run_folder import RunFolder
from cumulus.tracking.events import read_events
from cumulus.units import GIB
from cumulus_predictor import Workload, estimate, estimate_repeat, refit_if_due
from cumulus_predictor.correction.features import FEATURES
from cumulus_predictor.correction.site import site_model_path
from cumulus_predictor.correction.trees import log_factor, shipped_correction
from cumulus_predictor.learning import examples, fit
from cumulus_predictor.learning.refitting import refit_now
from cumulus_predictor.learning.validation import out_of_fold

TABLE = Path(__file__).parents[3] / "data" / "measurements.csv"


def job(batch_size):
    return Workload(model="distilgpt2", batch_size=batch_size, sequence_length=256, gpu="h100")


def made_up_profile(workload, factor=1.0, **more):
    """Stands in for a GPU on which every job takes `factor` times its estimate."""
    result = estimate(workload)
    sizes = {
        name: round(factor * getattr(result, name)) for name in ("allocated_bytes", "reserved_bytes", "device_bytes")
    }
    return Profile(gpu_name="NVIDIA H100 80GB HBM3", workload=workload.to_dict(), **sizes | more)


def run(gib, **more):
    sizes = {"allocated_bytes": (gib - 2) * GIB, "reserved_bytes": (gib - 1) * GIB, "device_bytes": gib * GIB}
    return Profile(gpu_name="NVIDIA H100 80GB HBM3", fingerprint="job", **sizes, **more)


def test_the_shipped_examples_are_what_the_formula_computes_today(tmp_path):
    """If this fails after a change to the formula, run `python -m cumulus_predictor.learning data/measurements.csv`."""
    header, *lines = TABLE.read_text().splitlines()
    shipped = examples.shipped_examples()
    sample = shipped[shipped["traced"] == 0]["id"].unique()[::14]
    (tmp_path / "sample.csv").write_text("\n".join([header, *(lines[int(index)] for index in sample)]))
    today = examples.table_examples(examples.table_runs(tmp_path / "sample.csv"))
    columns = ["measured", "computed"]
    assert today[columns].to_numpy().tolist() == shipped[shipped["id"].isin(sample)][columns].to_numpy().tolist()


def test_the_shipped_model_is_what_its_examples_give():
    rows, shipped = examples.shipped_examples(), shipped_correction()
    rebuilt = fit.calibrated(fit.fit_published(rows), rows)
    assert replace(rebuilt, trees=shipped.trees) == shipped
    assert np.allclose(fit.predict(rebuilt.trees, rows), fit.predict(shipped.trees, rows), atol=0.002)


def test_the_accuracy_targets_hold_with_each_source_left_out():
    rows = examples.shipped_examples()
    errors = (rows["computed"] * np.exp(rows["held_out"]) / rows["measured"] - 1).abs()
    assert errors.median() <= 0.03
    assert errors.quantile(0.9) <= 0.10
    assert errors.groupby(rows["family"]).median().max() <= 0.05
    bounds = out_of_fold()["bound"]
    assert (bounds >= 1).mean() >= 0.95
    assert bounds.median() <= 1.15


def test_the_stored_trees_give_xgboosts_own_predictions():
    rows = examples.shipped_examples()
    booster = fit.fit_booster(rows, fit.log_ratio(rows), ({"max_depth": 4, "eta": 0.3}, 20))
    values, trees = rows[list(FEATURES)].to_numpy(float), fit.to_trees(booster)
    assert np.allclose([log_factor(trees, row) for row in values], booster.predict(xgboost.DMatrix(values)), atol=1e-5)


def test_a_refit_learns_the_sites_bias_despite_one_absurd_profile(home):
    before = estimate(job(20))
    profiles = [made_up_profile(job(size), 1.2) for size in range(1, 13)]
    absurd = [made_up_profile(job(13), 2.9), made_up_profile(job(14), 1e6)]
    History().add([*profiles[:4]])
    assert refit_if_due() is None
    History().add([*profiles[4:], *absurd])
    result = refit_if_due()
    assert result.adopted
    assert result.error_after < result.error_before
    assert refit_if_due() is None
    after = estimate(job(20))
    assert after.method == "formula"
    assert after.device_bytes / before.device_bytes == pytest.approx(1.2, abs=0.02)
    assert after.required_bytes / before.required_bytes < 1.3
    (folder,) = home.runs.iterdir()
    logged = {event.kind: event.fields for event in read_events(RunFolder(folder))}
    assert logged["metrics"]["values"]["error_after"] == result.error_after


def test_a_refit_that_validates_no_better_is_not_adopted():
    History().add([made_up_profile(job(size), 1.2) for size in range(1, 9)])
    assert refit_now().adopted
    adopted = site_model_path().read_bytes()
    assert not refit_now().adopted
    assert site_model_path().read_bytes() == adopted


def test_a_refit_needs_several_workloads():
    assert refit_now().profiles == 0
    History().add([made_up_profile(job(1), 1.2) for _ in range(6)])
    assert "different workloads" in refit_now().reason
    assert not site_model_path().exists()


def test_an_exact_repeat_uses_its_own_measurement():
    profile = made_up_profile(job(4), 1.5)
    History().add([profile])
    repeat = estimate(job(4))
    assert (repeat.method, repeat.device_bytes) == ("history", profile.device_bytes)
    assert estimate(replace(job(4), gradient_checkpointing=True)).method == "formula"
    assert estimate(replace(job(4), gpu="t4")).method == "formula"


def test_running_out_of_memory_raises_the_bound_and_never_lowers_it():
    prior = estimate(job(4))
    assert estimate_repeat("job", prior) is None
    History().add([replace(run(3, oom=True), allocated_bytes=1, reserved_bytes=1, device_bytes=2)])
    assert estimate_repeat("job", prior) == prior
    History().add([run(10, oom=True, limit_bytes=12 * GIB)])
    assert estimate_repeat("job", prior).required_bytes == 18 * GIB


def test_one_absurd_reading_does_not_size_a_repeat():
    History().add([run(10), run(10), run(11), run(70), run(5000)])
    assert estimate_repeat("job").device_bytes == 11 * GIB


def test_a_repeat_is_found_under_another_spelling_and_only_in_its_own_home(tmp_path):
    elsewhere = Home(tmp_path / "elsewhere")
    History(elsewhere.history).add([made_up_profile(job(4))])
    respelt = replace(job(4), model="DistilBERT/DistilGPT2")
    assert (estimate(respelt).method, estimate(respelt, home=elsewhere).method) == ("formula", "history")


def test_a_profile_of_allocated_bytes_alone_keeps_the_predicted_cache_and_margin():
    prior = estimate(job(8))
    History().add([made_up_profile(job(8), reserved_bytes=None, device_bytes=None)])
    repeat = estimate(job(8))
    assert repeat.method == "history"
    assert repeat.reserved_bytes == pytest.approx(prior.reserved_bytes)
    assert repeat.required_bytes == pytest.approx(prior.required_bytes, rel=0.05)


@pytest.mark.parametrize(("reached_gib", "verdict"), [(12, "too small"), (4, "tight")])
@pytest.mark.parametrize("unmeasured", [{}, {"allocated_bytes": None, "reserved_bytes": None}])
def test_what_a_job_filled_and_ran_out_of_is_too_small(reached_gib, verdict, unmeasured):
    History().add([replace(run(reached_gib, oom=True, limit_bytes=12 * GIB), **unmeasured)])
    result = estimate_repeat("job", estimate(job(4)))
    assert result.verdict(12 * GIB) == verdict
    assert result.minimum_bytes <= result.device_bytes == sum(result.breakdown.values())
