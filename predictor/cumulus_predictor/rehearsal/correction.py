"""What is learned of the memory that a rehearsal cannot see, from measured runs that were also rehearsed."""

import math
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from cumulus_predictor.catalogue.gpus import GpuModel
from cumulus_predictor.correction.features import QUANTITIES, as_row
from cumulus_predictor.correction.trees import Correction, read_correction
from cumulus_predictor.memory.footprint import NCCL_BYTES
from cumulus_predictor.memory.timeline import ACTIVATIONS, BACKWARD_SCRATCH, COMMUNICATION, WEIGHTS, Peak
from cumulus_predictor.rehearsal.observation import Observation

SHIPPED_MODEL = Path(__file__).with_name("model.json")


@dataclass(frozen=True)
class Rehearsed:
    """An observation with the usual context of its GPU, before anything is learned."""

    observation: Observation
    gpu: GpuModel
    peak: Peak

    @classmethod
    def of(cls, observation: Observation, gpu: GpuModel) -> "Rehearsed":
        return cls(observation, gpu, observation.timeline.peak())

    @property
    def context_bytes(self) -> int:
        return self.gpu.context_bytes + NCCL_BYTES * self.observation.uses_nccl

    @property
    def sizes(self) -> dict[str, int]:
        seen = self.observation
        device_bytes = seen.reserved_bytes + self.context_bytes + seen.paged_bytes
        return dict(zip(QUANTITIES, (seen.allocated_bytes, seen.reserved_bytes, device_bytes), strict=True))

    @property
    def is_sharded(self) -> bool:
        """FSDP and its kin gather weights on streams of their own."""
        return self.observation.uses_nccl and COMMUNICATION in self.observation.timeline.kinds

    @property
    def transient_bytes(self) -> int:
        return sum(self.peak.breakdown.get(kind, 0) for kind in (ACTIVATIONS, BACKWARD_SCRATCH))

    def features(self) -> list[float]:
        """Those of the formula's that a rehearsal can tell."""
        seen, sizes = self.observation, self.sizes
        known = {
            "training": seen.backward_passes > 0,
            "sharded": self.is_sharded,
            "data_parallel": seen.uses_nccl and not self.is_sharded,
            "variable_length": seen.batches_vary,
            "accumulation": seen.backward_passes > seen.steps > 0,
            "capability": self.gpu.capability[0],
            "log_weights": round(math.log2(1 + self.peak.breakdown.get(WEIGHTS, 0))),
            "log_bytes": math.log2(seen.reserved_bytes),
            "activation_share": self.transient_bytes / seen.allocated_bytes,
            "cache_share": 1 - seen.allocated_bytes / seen.reserved_bytes,
            "context_share": self.context_bytes / sizes["device"],
        }
        return as_row(known)


@cache
def shipped_correction() -> Correction:
    return read_correction(SHIPPED_MODEL)
