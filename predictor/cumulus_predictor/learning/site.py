"""Refits the site's model from its history, and keeps the result only if it validates better than none."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from cumulus.profiles.history import History
from cumulus.profiles.profile import Profile
from cumulus.storage.files import write_record
from cumulus.storage.home import Home
from cumulus_predictor import estimation
from cumulus_predictor.correction.evidence import Scope, is_described, least_bytes
from cumulus_predictor.correction.features import QUANTITIES, setting_features
from cumulus_predictor.correction.site import FORMAT_VERSION, current_site_model, site_model_path, size_of
from cumulus_predictor.correction.trees import shipped_correction
from cumulus_predictor.experience.measured import plan_of
from cumulus_predictor.experience.readings import is_below, is_plausible
from cumulus_predictor.experience.rehearsed import rehearsed_jobs
from cumulus_predictor.learning.site_trees import FEWEST_WORKLOADS, Example, newest, validated
from cumulus_predictor.result import Estimate

_NEWEST_PROFILES = 2000
_ABSURD_RATIO = 3


@dataclass(frozen=True, kw_only=True)
class Refit:
    """Errors are means of |log(measured / predicted)| on runs left out of the fit, without and with the trees."""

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
        verdict = "Adopted a new" if self.adopted else "Adopted no new"
        return f"{verdict} model: {self.reason}.\nThe history has {profiles} to learn from."

    def figures(self) -> dict[str, float]:
        return {name: value for name, value in vars(self).items() if type(value) in (int, float)}


def refit() -> Refit:
    """A model that the history no longer supports is removed."""
    profiles = sorted(History().profiles(), key=lambda profile: profile.recorded_at)
    examples = newest(list(_examples(profiles[-_NEWEST_PROFILES:])))
    count = len({example.id for example in examples})
    if len({example.workload for example in examples}) < FEWEST_WORKLOADS:
        site_model_path().unlink(missing_ok=True)
        reason = f"validation needs finished runs of at least {FEWEST_WORKLOADS} different workloads with known sizes"
        return Refit(adopted=False, reason=reason, profiles=count)
    model, before, after = validated(examples)
    adopted = bool(model.trees) and model != current_site_model()
    if adopted:
        write_record(site_model_path(), model.to_dict(), FORMAT_VERSION)
    elif not model.trees:
        site_model_path().unlink(missing_ok=True)
    reason = "it validates better" if adopted else "nothing is new" if model.trees else "trees validate no better"
    margin = shipped_correction().margin if adopted else None
    return Refit(adopted=adopted, reason=reason, profiles=count, error_before=before, error_after=after, margin=margin)


def _examples(profiles: Sequence[Profile]) -> Iterator[Example]:
    """Of the runs that finished, say what they ran or were rehearsed, and have figures that are not absurd."""
    finished = [item for item in profiles if item.is_finished and is_plausible(item)]
    described = {item.id: plan for item in finished if (plan := plan_of(item)) and is_described(plan)}
    plans = {plan.workload: plan for plan in described.values()}
    estimates = dict(zip(plans, estimation.unlearned(list(plans.values())), strict=True))
    rehearsed = rehearsed_jobs(Home.locate(), {profile.fingerprint for profile in finished})
    for profile in finished:
        plan = described.get(profile.id)
        estimate = estimates[plan.workload] if plan else None
        if plan and estimate and not is_below(profile, least_bytes(plan, estimate.breakdown)):
            yield from _example(profile, estimate, Scope.of(plan), setting_features(plan))
        if job := rehearsed.get(profile.fingerprint):
            yield from _example(profile, job.estimate, job.scope, {})


def _example(profile: Profile, estimate: Estimate, scope: Scope, settings: dict[str, float]) -> Iterator[Example]:
    measured = {name: size for name in QUANTITIES if (size := size_of(profile, name))}
    if all(size / _ABSURD_RATIO < size_of(estimate, name) < size * _ABSURD_RATIO for name, size in measured.items()):
        yield Example(id=profile.id, scope=scope, settings=settings, estimate=estimate, measured=measured)
