"""What placement is told, and what it answers. Times are seconds on any one clock."""

from dataclasses import dataclass

REMEMBERED = 1000
"""Of the past submissions, only this many of the latest count."""


@dataclass(frozen=True, slots=True)
class Gpu:
    id: str
    model: str
    memory_bytes: int
    foreign_bytes: int = 0
    """Used or reserved by other people, and so not offered."""
    available: bool = True
    """False when drained or lost."""


@dataclass(frozen=True, slots=True)
class Node:
    name: str
    gpus: tuple[Gpu, ...]
    cpu_milli: int
    ram_bytes: int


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


@dataclass(frozen=True, slots=True)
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


@dataclass(frozen=True, slots=True)
class Wait:
    job_id: str
    reason: str
    claim: tuple[Share, ...] = ()
    """The place that evictions are clearing for this job. Passed back in `Waiting`, it goes to no other job."""


Decision = Start | Evict | Wait
