"""The variables that put a command, and all that it starts, on a machine of stand-in GPUs."""

import os
import shlex
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from cumulus.errors import CumulusError
from cumulus.profiles.profile import STAND_IN_MARK
from cumulus_predictor.catalogue.gpus import GpuModel
from cumulus_predictor.memory.footprint import NCCL_BYTES
from cumulus_predictor.rehearsal.stand_in.libraries import UnavailableError, machine_library

_STARTUP_FOLDER = Path(__file__).with_name("startup")


@dataclass(frozen=True, kw_only=True)
class StandInMachine:
    gpu: GpuModel
    gpu_count: int = 1
    capacity_bytes: int | None = None
    """Beyond this an allocation is refused. None stands for a card that has the GPU's size and never fills up."""
    computes: bool = False
    """For tests on tiny models: every value is computed, every rank runs, and a full card raises the usual error."""

    def environment(self, inherited: Mapping[str, str], folder: Path, cache: Path) -> dict[str, str]:
        """`folder` gets the machine's state, and `cache` the compiled libraries."""
        try:
            library = machine_library(cache)
        except UnavailableError as error:
            raise CumulusError(str(error)) from None
        programs = folder / "programs"
        programs.mkdir(parents=True)
        # Under the driver's name it offers none of the driver's functions, so no program can reach a real GPU.
        for name in (library.name, "libcuda.so.1"):
            (programs / name).symlink_to(library)
        lister = shlex.join([sys.executable, "-I", "-S", str(Path(__file__).with_name("nvidia_smi.py"))])
        (programs / "nvidia-smi").write_text(f'#!/bin/sh\nexec {lister} "$@"\n')
        (programs / "nvidia-smi").chmod(0o755)

        def first(entry: Path, name: str) -> dict[str, str]:
            return {name: os.pathsep.join(filter(None, [str(entry), inherited.get(name)]))}

        major, minor = self.gpu.capability
        settings = {
            "FOLDER": folder,
            "CACHE": cache,
            "STARTUP": _STARTUP_FOLDER,
            "NAME": f"NVIDIA {self.gpu.name} {STAND_IN_MARK}",
            "GPUS": self.gpu_count,
            "CAPABILITY": 10 * major + minor,
            "TOTAL_BYTES": self.capacity_bytes or self.gpu.usable_bytes,
            "CAPACITY_BYTES": self.capacity_bytes or 0,
            "CONTEXT_BYTES": self.gpu.context_bytes,
            "NCCL_BYTES": NCCL_BYTES,
            "COMPUTES" if self.computes else "OVERFLOWS": 1,
        }
        return {
            **{name: value for name, value in inherited.items() if name != "CUDA_VISIBLE_DEVICES"},
            **{f"STAND_IN_{name}": str(value) for name, value in settings.items()},
            **first(_STARTUP_FOLDER, "PYTHONPATH"),
            **first(programs, "PATH"),
            **first(programs, "LD_LIBRARY_PATH"),
            **first(programs / library.name, "LD_PRELOAD"),
            # What a compiler learns from timing the stand-in must not reach a real run.
            "TORCHINDUCTOR_CACHE_DIR": str(cache / "torchinductor"),
            "TORCH_EXTENSIONS_DIR": str(cache / "extensions"),
            "TRITON_CACHE_DIR": str(cache / "triton"),
        }
