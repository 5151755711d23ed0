"""Predicts the peak GPU memory of a training or inference job."""

from typing import TYPE_CHECKING

from cumulus.lazy import on_demand

if TYPE_CHECKING:
    from cumulus_predictor.catalogue.gpus import gpu_memory_bytes
    from cumulus_predictor.estimation import estimate
    from cumulus_predictor.experience.repeats import estimate_repeat
    from cumulus_predictor.hints import workload_from_hints
    from cumulus_predictor.kinds.workload import Workload
    from cumulus_predictor.learning.refitting import refit_if_due
    from cumulus_predictor.rehearsal.estimation import rehearse
    from cumulus_predictor.rehearsal.largest import rehearse_largest
    from cumulus_predictor.rehearsal.result import Rehearsal
    from cumulus_predictor.rehearsal.runner import RehearsalError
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
__getattr__ = on_demand(
    __name__,
    {
        ".catalogue.gpus": "gpu_memory_bytes",
        ".estimation": "estimate",
        ".hints": "workload_from_hints",
        ".kinds.workload": "Workload",
        ".learning.refitting": "refit_if_due",
        ".rehearsal.estimation": "rehearse",
        ".rehearsal.largest": "rehearse_largest",
        ".rehearsal.result": "Rehearsal",
        ".rehearsal.runner": "RehearsalError",
        ".experience.repeats": "estimate_repeat",
        ".result": "Estimate",
    },
)
