"""Which job runs where: pure functions from the cluster's state and the queue to decisions, each with a reason."""

from typing import TYPE_CHECKING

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


def __getattr__(name: str) -> object:
    """The two functions need numpy. Clients and supervisors use the records alone, and start faster without it."""
    if name not in ("refusal", "schedule"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from cumulus_scheduler.placement import reasons, scheduling

    return reasons.refusal if name == "refusal" else scheduling.schedule
