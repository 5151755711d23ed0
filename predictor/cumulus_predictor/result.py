"""The predictor's answer."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

ALLOCATOR_CACHE = "allocator cache"
CONTEXT = "CUDA context"
PAGED = "paged optimizer state"
LEARNED = "learned correction"

MOST_RUNS_NAMED = 20

Verdict = Literal["fits", "tight", "too small"]


@dataclass(frozen=True, kw_only=True)
class Estimate:
    """Peak memory of one GPU. Always `allocated <= reserved <= device <= required`, and `minimum <= device`."""

    allocated_bytes: int
    """Live tensors: `torch.cuda.max_memory_allocated`."""
    reserved_bytes: int
    """What the caching allocator holds: `torch.cuda.max_memory_reserved`."""
    device_bytes: int
    """What nvidia-smi shows."""
    required_bytes: int
    """An upper bound on `device_bytes`: what to reserve on a shared GPU."""
    minimum_bytes: int
    """The least memory that runs the job, once the allocator gives its cache back."""
    breakdown: Mapping[str, int]
    """`device_bytes` by use, at the peak."""
    method: str
    """formula, trace, sweep (the formula without the allocator's replay), rehearsal or history."""
    peak_phase: str | None = None
    assumed: Mapping[str, Any] = field(default_factory=dict)
    """The workload's fields that were left open, and the values taken for them."""
    notes: tuple[str, ...] = ()
    learned_from: tuple[str, ...] = ()
    """The ids of the history's profiles that moved it, up to the newest 20."""

    def verdict(self, memory_bytes: int) -> Verdict:
        """A tight GPU runs the job if the job has all of it."""
        if memory_bytes >= self.required_bytes:
            return "fits"
        return "tight" if memory_bytes >= self.minimum_bytes else "too small"

    def to_dict(self) -> dict[str, Any]:
        assumed = {name: list(value) if isinstance(value, tuple) else value for name, value in self.assumed.items()}
        lists = {"notes": list(self.notes), "learned_from": list(self.learned_from)}
        return {**vars(self), "breakdown": dict(self.breakdown), "assumed": assumed, **lists}
