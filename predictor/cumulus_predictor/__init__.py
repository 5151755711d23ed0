"""Predicts the peak GPU memory of a training or inference job."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

import cumulus.moved  # noqa: F401

if TYPE_CHECKING:
    from cumulus_predictor.catalogue.gpus import gpu_memory_bytes
    from cumulus_predictor.estimation import estimate
    from cumulus_predictor.hints import workload_from_hints
    from cumulus_predictor.kinds.workload import Workload
    from cumulus_predictor.learning.refitting import refit_if_due
    from cumulus_predictor.rehearsal.estimation import rehearse
    from cumulus_predictor.rehearsal.largest import rehearse_largest
    from cumulus_predictor.rehearsal.result import Rehearsal
    from cumulus_predictor.rehearsal.runner import RehearsalError
    from cumulus_predictor.repeats import estimate_repeat
    from cumulus_predictor.result import Estimate

__all__ = [
    "Estimate",
    "Rehearsal",
    "RehearsalError",
    "Workload",
    "estimate",
    "estimate_repeat",
    "gpu_memory_bytes",
    "refit_if_due",
    "rehearse",
    "rehearse_largest",
    "workload_from_hints",
]

# Every `cumulus` command imports this package, and most of them never predict.
_MODULES = {
    "Estimate": "cumulus_predictor.result",
    "Rehearsal": "cumulus_predictor.rehearsal.result",
    "RehearsalError": "cumulus_predictor.rehearsal.runner",
    "Workload": "cumulus_predictor.kinds.workload",
    "estimate": "cumulus_predictor.estimation",
    "estimate_repeat": "cumulus_predictor.repeats",
    "gpu_memory_bytes": "cumulus_predictor.catalogue.gpus",
    "refit_if_due": "cumulus_predictor.learning.refitting",
    "rehearse": "cumulus_predictor.rehearsal.estimation",
    "rehearse_largest": "cumulus_predictor.rehearsal.largest",
    "workload_from_hints": "cumulus_predictor.hints",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_MODULES[name]), name)
