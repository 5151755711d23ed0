"""The history's runs, found by the workload that they ran."""

from dataclasses import replace

from cumulus.errors import CumulusError
from cumulus.profiles.history import History
from cumulus.profiles.profile import Profile
from cumulus.storage.home import Home
from cumulus_predictor.catalogue.gpus import find_gpu
from cumulus_predictor.catalogue.models import is_at_hand
from cumulus_predictor.correction.evidence import CHOICES, SIZES, guessed, least_bytes
from cumulus_predictor.experience.readings import is_below, is_plausible
from cumulus_predictor.experience.repeats import from_profiles
from cumulus_predictor.kinds.model import ODD_CONFIG_ERRORS, Model
from cumulus_predictor.kinds.workload import Workload
from cumulus_predictor.plan import Plan
from cumulus_predictor.result import Estimate

_NEWEST_CANDIDATES = 500
# A query that leaves these open matches a run with any value for them.
_CIRCUMSTANCES = ("torch_version", "transformers_version", "config", "trainer")


def plan_of(profile: Profile, model: Model | None = None, *, offline: bool = False) -> Plan | None:
    """What it ran, with the GPU and the releases that it recorded. None if that is not a usable workload."""
    if not isinstance(profile.workload, dict):
        return None
    versions = profile.versions if isinstance(profile.versions, dict) else {}
    recorded = {f"{library}_version": versions.get(library) for library in ("torch", "transformers")}
    try:
        workload = Workload.from_dict({"gpu": profile.gpu_name, **recorded, **profile.workload})
        return Plan(workload, model) if model or not offline or is_at_hand(workload) else None
    except (CumulusError, *ODD_CONFIG_ERRORS):
        return None  # One odd profile must not stop every estimate.


class MeasuredJobs:
    """The history, searched by workload. Only the lines that name a model are read, and only once."""

    def __init__(self, home: Home | None = None) -> None:
        self._history = History((home or Home.locate()).history)
        self._by_model: dict[str, dict[object, list[Profile]]] = {}

    def estimate(self, plan: Plan, prior: Estimate) -> Estimate:
        """From the runs of the plan itself, or else `prior`."""
        least = least_bytes(plan, prior.breakdown)
        runs = [profile for profile in self._runs_of(plan) if is_plausible(profile) and not is_below(profile, least)]
        result = from_profiles(runs, prior) or prior
        if not guessed(plan, SIZES):
            return result
        # Nobody knows that those runs were as large as this one will be.
        return replace(result, assumed=prior.assumed) if result.required_bytes > prior.required_bytes else prior

    def of_model(self, plan: Plan) -> list[Profile]:
        """The profiles that name the plan's model, in no order."""
        groups = (group for name in _spellings(plan) for group in self._by_batch_size(name).values())
        return [profile for group in groups for profile in group]

    def _runs_of(self, plan: Plan) -> list[Profile]:
        size = plan.workload.batch_size
        candidates = [profile for name in _spellings(plan) for profile in self._by_batch_size(name).get(size, [])]
        return [profile for profile in candidates[-_NEWEST_CANDIDATES:] if _is_run_of(plan, profile)]

    def _by_batch_size(self, model: str) -> dict[object, list[Profile]]:
        if model not in self._by_model:
            index = self._by_model.setdefault(model, {})
            for profile in self._history.profiles(containing=model):
                workload = profile.workload if isinstance(profile.workload, dict) else {}
                if workload.get("model") == model and isinstance(workload.get("batch_size"), int):
                    index.setdefault(workload["batch_size"], []).append(profile)
        return self._by_model[model]


def _spellings(plan: Plan) -> list[str]:
    return list(dict.fromkeys([plan.model.name, plan.workload.model] if plan.workload.model else []))


def _is_run_of(plan: Plan, profile: Profile) -> bool:
    """Whether its workload, with the gaps filled, is the plan's. A guess is no match for what the plan states."""
    wanted = plan.workload
    if wanted.gpu and find_gpu(wanted.gpu) != find_gpu(str(profile.gpu_name)):
        return False
    try:
        ran = Plan(Workload.from_dict(profile.workload or {}), plan.model)
    except CumulusError:
        return False
    if not plan.assumed.keys() >= set(guessed(ran, (*SIZES, *CHOICES))):
        return False
    other = vars(ran.workload)
    ignored = {"model", "gpu", *(name for name in _CIRCUMSTANCES if getattr(wanted, name) is None)}
    return all(value == other[name] for name, value in vars(wanted).items() if name not in ignored)
