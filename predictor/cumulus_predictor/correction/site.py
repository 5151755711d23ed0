"""The trees that were fitted to this site's runs, and how far they may move an estimate."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal, TypeVar

from cumulus.errors import CumulusError, NewerFormatError
from cumulus.storage.files import read_as, read_record
from cumulus.storage.home import Home
from cumulus.units import GIB
from cumulus_predictor.correction.evidence import CIRCUMSTANCES, DIMENSIONS, Scope
from cumulus_predictor.correction.features import QUANTITIES, site_features
from cumulus_predictor.correction.trees import Trees, log_factor, shipped_correction
from cumulus_predictor.result import ALLOCATOR_CACHE, CONTEXT, LEARNED, MOST_RUNS_NAMED, PAGED, Estimate

FORMAT_VERSION = 3
"""Version 1 had trees that applied to every job. It is set aside, and the history is learned from again.

Version 2 had no `form`, and its errors are factors.
"""

Form = Literal["factor", "offset"]
"""What a site's errors are taken to be: a share of the estimate, or so many bytes whatever the job's size."""
FORMS: tuple[Form, ...] = ("factor", "offset")

_Result = TypeVar("_Result", bound=Estimate)

_OFFSET_UNIT = 32 * GIB  # Trees give at most log(2), which is then 22 GiB.


def error_in(form: Form, measured: int, estimated: int) -> float:
    return math.log(measured / estimated) if form == "factor" else (measured - estimated) / _OFFSET_UNIT


def _with_error(form: Form, estimated: int, error: float) -> int:
    """An offset at most doubles an estimate, as a factor does."""
    return round(estimated * math.exp(error) if form == "factor" else estimated + min(estimated, error * _OFFSET_UNIT))


@dataclass(frozen=True)
class SiteRun:
    id: str
    scope: Scope
    errors: dict[str, float]
    """In the model's form, of each quantity that was measured, before the site's trees."""


@dataclass(frozen=True)
class _Reach:
    scope: Scope
    """The job's, with what it leaves open taken from the newest run of its family."""
    limits: dict[str, tuple[float, float]]
    ids: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class SiteModel:
    form: Form = "factor"
    trees: Trees = field(default_factory=dict)
    features: list[str] = field(default_factory=list)
    runs: list[SiteRun] = field(default_factory=list)
    """Oldest first."""
    unhelped: list[str] = field(default_factory=list)
    """The families whose runs, when left out, were predicted worse with the trees."""
    shipped_digest: str = ""
    _reaches: dict[Scope, _Reach] = field(default_factory=dict, init=False, repr=False, compare=False)

    def to_dict(self) -> dict[str, Any]:
        stored = {name: value for name, value in vars(self).items() if name != "_reaches"}
        return stored | {"runs": [asdict(run) for run in self.runs]}

    def corrected(self, estimate: _Result, scope: Scope, settings: Mapping[str, float]) -> _Result:
        """Computed tensors and the bound never go down. Only the cache and half of the context can."""
        if scope not in self._reaches:
            self._reaches[scope] = self._reach(scope)
        reach, sizes = self._reaches[scope], {}
        for quantity, (lowest, highest) in reach.limits.items():
            known = site_features(quantity, estimate, reach.scope, settings)
            wanted = log_factor(self.trees[quantity], [known.get(name, 0.0) for name in self.features])
            sizes[quantity] = _with_error(self.form, size_of(estimate, quantity), min(highest, max(lowest, wanted)))
        moved = _moved(estimate, sizes) if sizes else estimate
        return estimate if moved == estimate else replace(moved, learned_from=reach.ids)

    def _reach(self, job: Scope) -> _Reach:
        """No further than runs of its family went, nor runs of its stack, its trainer, its GPU or its releases."""
        usable = [run for run in self.runs if run.scope.assumes_no_more_than(job)]
        kin = [run for run in usable if run.scope.family == job.family]
        if not kin or job.family in self.unhelped:
            return _Reach(job, {}, ())
        lent = {name: getattr(kin[-1].scope, name) for name in CIRCUMSTANCES if getattr(job, name) is None}
        scope = replace(job, **lent)
        groups = [[run for run in usable if getattr(run.scope, name) == getattr(scope, name)] for name in DIMENSIONS]
        limits = {}
        for quantity in self.trees:
            errors = [[run.errors[quantity] for run in group if quantity in run.errors] for group in groups]
            if all(errors):
                # A job that does not say where it runs may run elsewhere.
                lowest = min(0.0, max(map(min, errors))) if scope == job else 0.0
                limits[quantity] = (lowest, max(0.0, min(map(max, errors))))
        return _Reach(scope, limits, tuple(run.id for run in kin[-MOST_RUNS_NAMED:]))


def size_of(measured: object, quantity: str) -> int:
    """Of an estimate or a profile. It is 0 if a profile lacks it."""
    return getattr(measured, f"{quantity}_bytes") or 0


def _moved(base: _Result, sizes: Mapping[str, int]) -> _Result:
    """A quantity that `sizes` lacks moves with the one inside it."""
    allocated = max(base.allocated_bytes, sizes.get("allocated", 0))
    added = allocated - base.allocated_bytes
    reserved = max(allocated, sizes.get("reserved", base.reserved_bytes + added))
    usual_context, paged = base.breakdown[CONTEXT], base.breakdown.get(PAGED, 0)
    least_outside = usual_context // 2 + paged
    device = max(allocated + least_outside, sizes.get("device", base.device_bytes + reserved - base.reserved_bytes))
    reserved = min(reserved, device - least_outside)
    context = min(usual_context, device - reserved - paged)
    parts = {**base.breakdown, ALLOCATOR_CACHE: reserved - allocated, CONTEXT: context, LEARNED: 0}
    parts[LEARNED] = device - sum(parts.values())
    return replace(
        base,
        allocated_bytes=allocated,
        reserved_bytes=reserved,
        device_bytes=device,
        required_bytes=round(base.required_bytes * max(1, device / base.device_bytes)),
        minimum_bytes=min(device, base.minimum_bytes + added),
        breakdown={name: size for name, size in parts.items() if size or name != LEARNED},
    )


def site_model_path(home: Home | None = None) -> Path:
    return (home or Home.locate()).predictor / "model.json"


def read_site_model(path: Path) -> SiteModel:
    return read_as(_restored, path, FORMAT_VERSION) or SiteModel()


def _restored(*, runs: list[dict[str, Any]] | None = None, **others: Any) -> SiteModel:
    if runs is None:
        return SiteModel()
    if not set(others["trees"]) <= set(QUANTITIES) or others.get("form", "factor") not in FORMS:
        raise ValueError("it has trees of an unknown quantity or form")
    return SiteModel(runs=[_restored_run(**run) for run in runs], **others)


def _restored_run(*, scope: dict[str, Any], **others: Any) -> SiteRun:
    values: dict[str, Any] = {**scope, "assumed": tuple(scope["assumed"])}
    return SiteRun(scope=Scope(**values), **others)


def current_site_model(home: Home | None = None) -> SiteModel:
    """It is empty if there is none, or if it was fitted to another release's formula."""
    path = site_model_path(home)
    try:
        model = _read(path, path.stat().st_mtime_ns)
    except (OSError, CumulusError):
        return SiteModel()  # The next refit replaces a damaged file; estimates need not wait for that.
    return model if model.shipped_digest == shipped_correction().shipped_digest else SiteModel()


def is_outdated(home: Home) -> bool:
    """Whether there is a model that an earlier release fitted, so that the history must be learned from again."""
    try:
        return site_model_path(home).exists() and (
            read_site_model(site_model_path(home)).shipped_digest != shipped_correction().shipped_digest
        )
    except CumulusError:
        return False


@lru_cache(maxsize=4)
def _read(path: Path, _stamp: int) -> SiteModel:
    return read_site_model(path)


def check_replaceable() -> None:
    """A damaged site model may be overwritten, but not a newer release's."""
    try:
        read_record(site_model_path(), FORMAT_VERSION)
    except CumulusError as error:
        if isinstance(error, NewerFormatError):
            raise
