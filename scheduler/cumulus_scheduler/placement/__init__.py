"""Which job runs where: pure functions from the cluster's state and the queue to decisions, each with a reason."""

from cumulus_scheduler.placement.reasons import refusal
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
