"""Widens the bound when the newest runs of jobs like this one took more than their estimates."""

import hashlib
import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from cumulus import __version__
from cumulus.errors import CumulusError
from cumulus.profiles.history import History
from cumulus.profiles.profile import Profile
from cumulus.storage.files import read_as, write_record
from cumulus.storage.home import Home
from cumulus_predictor.correction.evidence import Scope, is_described
from cumulus_predictor.correction.features import QUANTITIES
from cumulus_predictor.correction.site import size_of
from cumulus_predictor.correction.trees import shipped_correction
from cumulus_predictor.experience.measured import MeasuredJobs, plan_of
from cumulus_predictor.experience.readings import exhausted_bytes, figures, is_plausible, lone_outlier
from cumulus_predictor.plan import Plan
from cumulus_predictor.result import MOST_RUNS_NAMED, Estimate

FORMAT_VERSION = 1
RECENT_RUNS = 8

_MOST_SEARCHED = 500
_MISS = 1.05


@dataclass(frozen=True)
class Baseline:
    """What is estimated for a run when nothing is learned from the site."""

    allocated_bytes: int
    reserved_bytes: int
    device_bytes: int


def ratio(profile: Profile, baseline: Baseline | Estimate) -> float:
    """Of the device bytes that the run is known to have reached, to those that were estimated."""
    excess = [size - size_of(baseline, name) for name in QUANTITIES if (size := size_of(profile, name))]
    reached = baseline.device_bytes + max(excess[-2:]) if excess else 0
    return max(reached, exhausted_bytes(profile)) / baseline.device_bytes


def widened(estimate: Estimate, base: Estimate, ratios: dict[str, float]) -> Estimate:
    """`base` is the estimate before the site's trees, and `ratios` has those of recent runs by their ids."""
    outlier = lone_outlier(ratios)
    missed = {run: value for run, value in ratios.items() if value > _MISS and run != outlier}
    worst = max(missed.values(), default=0)
    if (bound := round(base.required_bytes * worst)) <= estimate.required_bytes:
        return estimate
    note = f"The bound is wider because {len(missed)} recent run(s) of such jobs took up to {worst - 1:.0%} more."
    ids = tuple(dict.fromkeys([*missed, *estimate.learned_from]))[:MOST_RUNS_NAMED]
    return replace(estimate, required_bytes=bound, notes=(*estimate.notes, note), learned_from=ids)


class RecentRuns:
    """`compute` gives estimates without the site's learning. They are cached, since each takes as long as the job's."""

    def __init__(
        self, home: Home, jobs: MeasuredJobs, compute: Callable[[list[Plan]], Sequence[Estimate | None]]
    ) -> None:
        self._home, self._jobs, self._compute = home, jobs, compute
        self._plans: dict[str, Plan | None] = {}
        self._ratios: dict[tuple[str, Scope], dict[str, float]] = {}

    def ratios(self, plan: Plan, scope: Scope) -> dict[str, float]:
        if (key := (plan.model.name, scope)) not in self._ratios:
            runs = self._like(plan, scope)
            baselines = self._baselines([ran for _, ran in runs])
            self._ratios[key] = {
                profile.id: ratio(profile, baseline)
                for (profile, _), baseline in zip(runs, baselines, strict=True)
                if baseline
            }
        return self._ratios[key]

    @cached_property
    def _newest(self) -> list[Profile]:
        return History(self._home.history).newest()[-_MOST_SEARCHED:]

    def _like(self, plan: Plan, scope: Scope) -> list[tuple[Profile, Plan]]:
        """Each run counts once, by its fullest rank. No other model is fetched from the hub for this."""
        own = {profile.id: profile for profile in self._jobs.of_model(plan)}
        candidates = {**own, **{profile.id: profile for profile in self._newest}}.values()
        runs: dict[str, tuple[Profile, Plan]] = {}
        for profile in sorted(candidates, key=lambda profile: profile.recorded_at)[::-1][: 2 * _MOST_SEARCHED]:
            if profile.id not in self._plans:
                model = plan.model if profile.id in own and "config" not in (profile.workload or {}) else None
                usable = is_plausible(profile)
                self._plans[profile.id] = plan_of(profile, model, offline=True) if usable else None
            if (ran := self._plans[profile.id]) and is_described(ran) and Scope.of(ran).may_be(scope):
                run = f"{profile.run_id}/{profile.attempt}" if profile.run_id else profile.id
                if run not in runs and len(runs) == RECENT_RUNS:
                    break
                if run not in runs or figures(profile) > figures(runs[run][0]):
                    runs[run] = profile, ran
        return list(runs.values())

    def _baselines(self, plans: list[Plan]) -> list[Baseline | None]:
        paths, found = [self._path(plan) for plan in plans], {}
        for path in paths:
            with suppress(OSError, CumulusError):
                found[path] = read_as(Baseline, path, FORMAT_VERSION)
        missing = {path: plan for path, plan in zip(paths, plans, strict=True) if not found.get(path)}
        for path, estimate in zip(missing, self._compute(list(missing.values())), strict=True):
            if estimate:
                found[path] = baseline = Baseline(*(size_of(estimate, name) for name in QUANTITIES))
                with suppress(OSError, CumulusError):  # The home may be read-only here.
                    write_record(path, vars(baseline), FORMAT_VERSION)
        return [found.get(path) for path in paths]

    def _path(self, plan: Plan) -> Path:
        parts = [__version__, shipped_correction().shipped_digest, plan.model.as_text, plan.workload.to_dict()]
        name = hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]
        return self._home.cache / "baselines" / f"{name}.json"
