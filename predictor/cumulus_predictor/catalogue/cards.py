"""The GPU that a job is judged against."""

import re
from dataclasses import dataclass

from cumulus.errors import InputError
from cumulus.units import GIB, MIB
from cumulus_predictor.catalogue.gpus import GpuModel, require_gpu

_SIZE = re.compile(r"(\d{1,9}(?:\.\d{1,9})?) ?([gm])i?b?", re.IGNORECASE)
_LARGEST_GIB = 4096


@dataclass(frozen=True)
class Card:
    name: str
    usable_bytes: int
    model: str | None = None
    """Its name in the catalogue, unless only a size was given."""
    half_dtype: str = "bf16"

    @classmethod
    def of(cls, gpu: GpuModel) -> "Card":
        return cls(gpu.name, gpu.usable_bytes, gpu.name, "bf16" if gpu.capability >= (8, 0) else "fp16")

    @classmethod
    def named(cls, text: str) -> "Card":
        """A catalogue name, or a size. "24GB" means 24 GiB, as it does on a GPU's box."""
        if not (match := _SIZE.fullmatch(text.strip())):
            return cls.of(require_gpu(text))
        unit = match[2].upper()
        size = round(float(match[1]) * (GIB if unit == "G" else MIB))
        if not GIB // 10 <= size <= _LARGEST_GIB * GIB:
            raise InputError("gpu", text, "is not the size of a GPU", f"Use 0.1Gi to {_LARGEST_GIB}Gi.")
        return cls(f"{match[1]} {unit}iB", size)
