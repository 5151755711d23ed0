"""Every use of Lightning's private names. It serves `lightning.pytorch` and `pytorch_lightning` alike."""

from lightning_cumulus.adapter.entry import check_version, intercept_cluster_detection, intercept_fits
from lightning_cumulus.adapter.internals import Internals
from lightning_cumulus.adapter.loop_data import LoopData, loop_data
from lightning_cumulus.adapter.loop_state import load_loop_state, loop_state

__all__ = [
    "Internals",
    "LoopData",
    "check_version",
    "intercept_cluster_detection",
    "intercept_fits",
    "load_loop_state",
    "loop_data",
    "loop_state",
]
