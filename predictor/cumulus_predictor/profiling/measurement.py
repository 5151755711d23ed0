"""One workload on the GPU, in a process that has not used it before."""

from contextlib import suppress
from dataclasses import replace
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from cumulus.errors import CumulusError
from cumulus.profiles.profile import Profile
from cumulus.runs.attempt import Attempt
from cumulus.storage.run_folder import RunFolder
from cumulus.units import MIB
from cumulus.vram.meter import Meter, is_out_of_memory
from cumulus.vram.nvml import NoDriverError, read_gpus
from cumulus_predictor.kinds.workload import Workload
from cumulus_predictor.plan import Plan
from cumulus_predictor.profiling.steps import run_steps

_IDLE_BYTES = 64 * MIB


def describe_machine() -> dict[str, Any]:
    if not torch.cuda.is_available():
        fix = "Run it on a machine with an NVIDIA GPU; `cumulus doctor` says what this one lacks."
        raise CumulusError(f"Profiling needs a real GPU, and PyTorch {torch.__version__} sees none. {fix}")
    versions = {"torch": str(torch.__version__)}
    with suppress(metadata.PackageNotFoundError):
        versions["transformers"] = metadata.version("transformers")
    gpu = torch.cuda.get_device_properties(0)
    return {"gpu_name": gpu.name, "total_bytes": gpu.total_memory, "has_bf16": gpu.major >= 8, "versions": versions}


def measure(workload: dict[str, Any], loop: str, device: str, scratch: Path) -> Profile | None:
    """Read by the meter that jobs use, which gives nothing unless CUDA held memory."""
    meter = Meter(Attempt(folder=RunFolder(scratch), number=1, checkpoint_url=""))
    before = _used_bytes()
    try:
        run_steps(Plan(Workload.from_dict(workload)), loop, device)
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        profile = meter.record(oom=True)
    else:
        profile = meter.record(complete=True)
    if profile is None:
        return None
    return replace(profile, run_id=None, device_bytes=profile.device_bytes or _device_bytes(before))


def _used_bytes() -> dict[str, int]:
    try:
        return {gpu.uuid: gpu.used_bytes for gpu in read_gpus() if len(gpu.process_bytes) <= 1}
    except NoDriverError:
        return {}


def _device_bytes(before: dict[str, int]) -> int | None:
    """In a container NVML may not know our process id. On a GPU that was idle, all that it gained is ours."""
    uuid, after = f"GPU-{torch.cuda.get_device_properties(0).uuid}", _used_bytes()
    if uuid not in after or before.get(uuid, _IDLE_BYTES) >= _IDLE_BYTES:
        return None
    context = after[uuid] - before[uuid] - torch.cuda.memory_reserved(0)
    return torch.cuda.max_memory_reserved(0) + context if context > 0 else None
