"""The record of what one process used on one GPU."""

import time
import uuid
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields
from typing import Any

STAND_IN_MARK = "(stand-in)"
"""The name of a stand-in GPU ends in this."""
_LAST_SECOND = 2**36


def is_stand_in(gpu_name: str) -> bool:
    return STAND_IN_MARK in gpu_name.lower()


@dataclass(frozen=True, kw_only=True)
class Profile:
    """Peak GPU memory of one rank in one attempt. CPU runs, simulated GPUs and traces never make one.

    A figure that could not be read is None. After an out-of-memory error the figures are lower bounds.
    A stand-in GPU makes profiles too, under its marked name. Those are no measurements, and the history takes none.
    """

    gpu_name: str
    gpu_total_bytes: int | None = None
    allocated_bytes: int | None = None
    reserved_bytes: int | None = None
    device_bytes: int | None = None
    oom: bool = False
    limit_bytes: int | None = None
    """The share of the GPU that the process was held to, if it was."""
    complete: bool = True
    """False if the run was cut short, so that its true peak may be higher."""
    workload: dict[str, Any] | None = None
    """`Workload.to_dict()` of what ran, where that is known."""
    fingerprint: str | None = None
    """Equal for submissions with the same code, arguments, `env` and hints."""
    run_id: str | None = None
    attempt: int = 1
    rank: int = 0
    peak_phase: str | None = None
    largest_batch_shape: list[int] | None = None
    versions: dict[str, str] = field(default_factory=dict)
    allocator_settings: str | None = None
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    recorded_at: float = field(default_factory=time.time)

    @property
    def is_stand_in(self) -> bool:
        return is_stand_in(str(self.gpu_name))

    @property
    def is_finished(self) -> bool:
        """Whether its figures are the run's true peaks."""
        return self.complete and not self.oom

    @property
    def is_sound(self) -> bool:
        """False for one that was read from a damaged line."""
        sizes = (self.gpu_total_bytes, self.allocated_bytes, self.reserved_bytes, self.device_bytes, self.limit_bytes)
        texts = (self.fingerprint, self.run_id, self.peak_phase, self.allocator_settings)
        counts = (
            *(size for size in sizes if size is not None),
            self.attempt,
            self.rank,
            *(self.largest_batch_shape or ()),
        )
        return (
            all(isinstance(count, int | float) and 0 <= count < 2**60 for count in counts)
            and all(isinstance(text, str | None) for text in texts)
            and isinstance(self.workload, dict | None)
            and isinstance(self.versions, dict)
            and all(isinstance(text, str) for text in (self.gpu_name, self.id, *self.versions.values()))
            and isinstance(self.oom, bool)
            and isinstance(self.complete, bool)
            and 0 <= self.recorded_at < _LAST_SECOND
        )

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> "Profile":
        """Fields that a later release added are skipped."""
        return cls(**{item.name: values[item.name] for item in fields(cls) if item.name in values})
