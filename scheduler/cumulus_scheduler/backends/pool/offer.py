"""What a worker tells the head of itself, as one attribute of its HTCondor ad."""

import base64
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from functools import lru_cache
from typing import Any, TypeVar

from cumulus.storage.files import decode_record, encode_record
from cumulus_scheduler.jobs.reports import GpuReport, NodeReport
from cumulus_scheduler.placement.records import Gpu, Node

FORMAT_VERSION = 1
SILENT_SECONDS = 15
"""A worker renews its ad several times in this time."""
_LARGEST_AMOUNT = 2**50

T = TypeVar("T")
_CHECKERS: dict[type, Callable[[object], Any]] = {}


@dataclass(frozen=True, kw_only=True)
class Offer:
    cpus: int
    ram_bytes: int
    gpus: list[GpuReport]
    simulated: bool = False
    left_out: list[str] = field(default_factory=list)
    runs_images: bool = False
    closed: str | None = None
    """Why it takes no jobs now, to follow its name."""
    has_left: bool = False

    def encode(self) -> str:
        return base64.b64encode(encode_record(asdict(self), FORMAT_VERSION)).decode()


@lru_cache(maxsize=4096)
def decode_offer(text: str) -> Offer:
    """Raises ValueError for what is not one."""
    offer = checker(Offer)(decode_record(base64.b64decode(text), FORMAT_VERSION, "A worker's offer"))
    sizes = [size or 0 for gpu in offer.gpus for size in (gpu.memory_bytes, gpu.foreign_bytes)]
    check_amounts(offer.cpus * 1000, offer.ram_bytes, *sizes)
    return offer


def check_amounts(*amounts: int | None) -> None:
    """Placement adds them up in 64 bits."""
    for amount in amounts:
        if not 0 <= (amount or 0) <= _LARGEST_AMOUNT:
            raise ValueError(f"{amount} is out of range")


def checker(kind: type[T]) -> Callable[[object], T]:
    """For a record from another machine, where one wrong type could stop the queue for everybody."""
    from pydantic import TypeAdapter

    if kind not in _CHECKERS:
        _CHECKERS[kind] = TypeAdapter(kind).validate_python
    return _CHECKERS[kind]


def as_node(report: NodeReport) -> Node:
    gpus = (
        Gpu(gpu.id, gpu.model, gpu.memory_bytes or 0, gpu.foreign_bytes, not gpu.unavailable, gpu.is_exclusive)
        for gpu in report.gpus
    )
    return Node(report.name, tuple(gpus), report.cpus * 1000, report.ram_bytes)
