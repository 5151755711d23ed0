"""Refits the model with this site's history, and keeps the result only if it validates better."""

from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

import pandas as pd

from cumulus.profiles.history import History
from cumulus.storage.files import write_record
from cumulus_predictor.correction.trees import FORMAT_VERSION, current_correction, shipped_correction, site_model_path
from cumulus_predictor.learning import examples, fit

_NEWEST_PROFILES = 2000
_FEWEST_WORKLOADS = 3
_FOLDS = 5
_LARGEST_COUNTED_ERROR = 0.5


@dataclass(frozen=True, kw_only=True)
class Refit:
    """Errors are means of |log(measured / predicted)| on the site's runs, each left out of the fit that predicts it."""

    adopted: bool
    reason: str
    profiles: int
    error_before: float | None = None
    error_after: float | None = None
    margin: float | None = None

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    @property
    def summary(self) -> str:
        profiles = f"{self.profiles:,} profile{'s' * (self.profiles != 1)}"
        verdict = "Adopted a new" if self.adopted else "Kept the current"
        return f"{verdict} model: {self.reason}.\nThe history has {profiles} to learn from."

    def figures(self) -> dict[str, float]:
        return {name: value for name, value in vars(self).items() if type(value) in (int, float)}


def refit() -> Refit:
    site = examples.site_examples(History().profiles()[-_NEWEST_PROFILES:])
    finished = examples.trusted(site)
    profiles, groups = finished["id"].nunique(), _workloads(site)
    if groups[finished.index].nunique() < _FEWEST_WORKLOADS:
        reason = f"validation needs finished runs of at least {_FEWEST_WORKLOADS} different workloads"
        return Refit(adopted=False, reason=reason, profiles=profiles)

    fit_site, known = partial(fit.fit_site, shipped_correction().trees), current_correction().profile_ids
    expected = fit.out_of_fold(site, groups, fit_site, _FOLDS)
    # The incumbent would be flattered on runs that it has seen, so it is refitted on the same folds without the new.
    expected_before = fit.out_of_fold(site, groups, lambda seen: fit_site(seen[seen["id"].isin(known)]), _FOLDS)
    before, after = (
        float((fit.log_ratio(site) - values)[finished.index].abs().clip(upper=_LARGEST_COUNTED_ERROR).mean())
        for values in (expected_before, expected)
    )
    result = Refit(
        adopted=False, reason="it validates no better", profiles=profiles, error_before=before, error_after=after
    )
    if after >= before:
        return result

    # An out-of-memory run counts for the bound only where it had already passed its estimate.
    exceeded = site["oom"].astype(bool) & (fit.log_ratio(site) > expected)
    counted = site.assign(held_out=expected)[site.index.isin(finished.index) | exceeded]
    errors = pd.concat([examples.shipped_examples(), counted], ignore_index=True)
    correction = fit.calibrated(fit_site(site), errors, profile_ids=finished["id"].unique().tolist())
    write_record(site_model_path(), correction.to_dict(), FORMAT_VERSION)
    return replace(result, adopted=True, reason="it validates better", margin=correction.margin)


def _workloads(site: pd.DataFrame) -> "pd.Series[str]":
    """Ranks and repeats of one job are near copies, so they are left out together."""
    return site["model"].astype(str) + "/" + site.groupby("id")["computed"].transform("min").astype(str)
