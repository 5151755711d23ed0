"""What placement is told, and what it answers. Times are seconds on any one clock."""

import re
from dataclasses import dataclass, replace

from cumulus.units import GIB

REMEMBERED = 1000
"""Of the past submissions, only this many of the latest count."""
DESKTOP_BYTES = GIB
"""An idle desktop holds less than this. Whoever holds more is computing."""


@dataclass(frozen=True, slots=True)
class Gpu:
    id: str
    model: str
    memory_bytes: int
    foreign_bytes: int = 0
    """Used or reserved by other people, and so not offered."""
    available: bool = True
    """False when drained or lost."""
    is_exclusive: bool = False
    """Whether it admits one process at a time, so that any job takes all of it."""
    foreign_sm_percent: int = 0

    @property
    def is_quiet(self) -> bool:
        """Whether others hold no more than a desktop does, so that a job can be said to have the card to itself."""
        return self.foreign_bytes < DESKTOP_BYTES and self.foreign_bytes == self.lasting_bytes

    @property
    def lasting_bytes(self) -> int:
        """What others are taken to hold for good. If they hold a quarter or more, they are worth waiting for."""
        return self.foreign_bytes if self.foreign_bytes < self.memory_bytes / 4 else 0


@dataclass(frozen=True, slots=True)
class Node:
    name: str
    gpus: tuple[Gpu, ...]
    cpu_milli: int
    ram_bytes: int
    foreign_cpu_milli: int = 0
    foreign_ram_bytes: int = 0
    """Reserved by other people, and so not offered."""

    def could_host(self, request: "Request") -> bool:
        """Whether it could be one of the request's nodes, if it were empty and undrained."""
        large = [gpu for gpu in self.gpus if gpu.memory_bytes >= request.smallest_card_bytes]
        return (
            sum(is_wanted(gpu.model, request.gpu_models) for gpu in large) >= request.gpu_count
            and request.sm_percent <= 100
            and request.cpu_milli <= self.cpu_milli
            and request.ram_bytes <= self.ram_bytes
        )

    def largest_share_bytes(self, request: "Request") -> int:
        """The most that this job can hope for on each of its GPUs here, given their number and type."""
        cards = tuple(replace(gpu, memory_bytes=gpu.memory_bytes - gpu.lasting_bytes) for gpu in self.gpus)
        asks = [replace(request, vram_bytes=card.memory_bytes, minimum_vram_bytes=None) for card in cards]
        return max((ask.smallest_card_bytes for ask in asks if replace(self, gpus=cards).could_host(ask)), default=0)


@dataclass(frozen=True, slots=True)
class Request:
    """What a job needs on each of its nodes. GPU memory and `sm_percent` are per GPU."""

    gpu_count: int = 1
    vram_bytes: int | None = None
    """None asks for whole GPUs."""
    minimum_vram_bytes: int | None = None
    """The smallest card that will do. One that offers less than `vram_bytes` is tight: the job gets all of it."""
    sm_percent: int = 0
    cpu_milli: int = 0
    ram_bytes: int = 0
    gpu_models: tuple[str, ...] = ()
    """Any one of these, as whole words of the GPU's name: "A100" matches "NVIDIA A100-SXM4-80GB"; "A10" does not."""
    num_nodes: int = 1

    @property
    def smallest_card_bytes(self) -> int:
        """The least that a GPU must offer if the job has it alone."""
        return min(filter(None, (self.vram_bytes, self.minimum_vram_bytes)), default=1)


@dataclass(frozen=True, slots=True)
class Share:
    """What a job holds on one node. `vram_bytes` runs parallel to `gpu_ids`."""

    node: str
    gpu_ids: tuple[str, ...]
    vram_bytes: tuple[int, ...]


# This and `Wait` are made for every queued job in every pass, and frozen ones take four times as long to make.
@dataclass(slots=True)
class Waiting:
    job_id: str
    request: Request
    priority: int
    submitted_at: float
    evictions: int = 0
    claim: tuple[Share, ...] = ()
    """The `claim` of this job's last `Wait`."""


@dataclass(frozen=True, slots=True)
class Running:
    job_id: str
    request: Request
    priority: int
    shares: tuple[Share, ...]
    started_at: float
    preemptible: bool = True
    protected_until: float = 0.0
    stopping: bool = False
    """Signalled, but still holding its shares."""
    submitted_at: float | None = None
    """Tells whether this job overtook a waiting one. If unknown, `started_at` stands in, and less is backfilled."""


@dataclass(frozen=True, slots=True)
class Start:
    job_id: str
    shares: tuple[Share, ...]
    reason: str


@dataclass(frozen=True, slots=True)
class Evict:
    job_id: str
    for_job_id: str
    reason: str


@dataclass(slots=True)
class Wait:
    job_id: str
    reason: str
    claim: tuple[Share, ...] = ()
    """The place that evictions are clearing for this job. Passed back in `Waiting`, it goes to no other job."""


Decision = Start | Evict | Wait


def is_wanted(model: str, wanted: tuple[str, ...]) -> bool:
    """By the rule of `Request.gpu_models`. Wanting none in particular accepts all."""
    words = "|".join(rf"(?<![a-z\d]){re.escape(name)}(?![a-z\d])" for name in wanted)
    return re.search(words, model, re.IGNORECASE) is not None
