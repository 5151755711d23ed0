"""Refits the site's model from its history, and keeps the result only if it validates better than none."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from cumulus.profiles.history import History
from cumulus.profiles.profile import Profile
from cumulus.storage.files import write_record
from cumulus_predictor import estimation, repeats
from cumulus_predictor.correction.evidence import Scope, is_described, least_bytes
from cumulus_predictor.correction.features import QUANTITIES, setting_features
from cumulus_predictor.correction.site import FORMAT_VERSION, current_site_model, site_model_path, size_of
from cumulus_predictor.correction.trees import shipped_correction
from cumulus_predictor.learning.site_trees import FEWEST_WORKLOADS, Example, newest, validated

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
    if len({example.workload for example in examples}) < FEWEST_WORKLOADS:
        site_model_path().unlink(missing_ok=True)
        reason = f"validation needs finished runs of at least {FEWEST_WORKLOADS} different workloads with known sizes"
        return Refit(adopted=False, reason=reason, profiles=len(examples))
    model, before, after = validated(examples)
    adopted = bool(model.trees) and model != current_site_model()
    if adopted:
        write_record(site_model_path(), model.to_dict(), FORMAT_VERSION)
    elif not model.trees:
        site_model_path().unlink(missing_ok=True)
    reason = "it validates better" if adopted else "nothing is new" if model.trees else "trees validate no better"
    margin = shipped_correction().margin if adopted else None
    return Refit(
        adopted=adopted, reason=reason, profiles=len(examples), error_before=before, error_after=after, margin=margin
    )


def _examples(profiles: Sequence[Profile]) -> Iterator[Example]:
    """Of the runs that finished, say what they ran, and have figures that are not absurd."""
    finished = (profile for profile in profiles if profile.complete and not profile.oom)
    pairs = [(profile, repeats.plan_of(profile)) for profile in finished if repeats.is_plausible(profile)]
    runs = [(profile, plan) for profile, plan in pairs if plan and is_described(plan)]
    plans = {plan.workload: plan for _, plan in runs}
    estimates = dict(zip(plans, estimation.unlearned(list(plans.values())), strict=True))
    for profile, plan in runs:
        estimate = estimates[plan.workload]
        if estimate is None or repeats.is_below(profile, least_bytes(plan, estimate.breakdown)):
            continue
        measured = {name: size for name in QUANTITIES if (size := size_of(profile, name))}
        if all(1 / _ABSURD_RATIO < size / size_of(estimate, name) < _ABSURD_RATIO for name, size in measured.items()):
            settings = setting_features(plan)
            yield Example(id=profile.id, scope=Scope.of(plan), settings=settings, estimate=estimate, measured=measured)
