"""Which job runs where: pure functions from the cluster's state and the queue to decisions, each with a reason."""

from typing import TYPE_CHECKING

from cumulus.lazy import on_demand
from cumulus_scheduler.placement.records import (
    Decision,
    Evict,
    Gpu,
    Node,
    Request,
    Running,
    Share,
    Start,
    Wait,
    Waiting,
)

if TYPE_CHECKING:
    from cumulus_scheduler.placement.reasons import refusal
    from cumulus_scheduler.placement.scheduling import schedule

__all__ = [
    "Decision",
    "Evict",
    "Gpu",
    "Node",
    "Request",
    "Running",
    "Share",
    "Start",
    "Wait",
    "Waiting",
    "refusal",
    "schedule",
]

# These need numpy. Clients and supervisors use the records alone, and start faster without it.
__getattr__ = on_demand(__name__, {".reasons": "refusal", ".scheduling": "schedule"})
