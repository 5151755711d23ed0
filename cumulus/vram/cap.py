"""Holds PyTorch's allocator to what is left of a job's share, so that it gives its cache back when that is full."""

import atexit
import math
import os
import threading
from contextlib import suppress

import torch
import torch.distributed as dist

from cumulus.process.ranks import world_size
from cumulus.vram.meter import process_bytes, torch_release
from cumulus.vram.shares import allocator_bytes

_FOLLOW_SECONDS = 0.5


class Cap:
    """It makes no CUDA context on a GPU that the process leaves alone, where that would cost another rank's memory."""

    def __init__(self, share_bytes: int, promised_bytes: int | None) -> None:
        self._share_bytes, self._promised_bytes = share_bytes, promised_bytes
        self._fractions: dict[int, float] = {}
        self._outside_bytes: dict[int, int] = {}
        self._left_to_script: set[int] = set()
        self._stop = threading.Event()

    def start(self) -> None:
        """Call this as CUDA starts. An allocator that the script has plugged in has no cap to set."""
        if torch.cuda.get_allocator_backend() not in ("native", "cudaMallocAsync"):
            return
        for device in _safe_to_cap_now():
            self._set(device)
        threading.Thread(target=self._follow, name="cumulus cap", daemon=True).start()
        atexit.register(self._stop.set)

    def _follow(self) -> None:
        while not self._stop.wait(_FOLLOW_SECONDS):
            for device in range(torch.cuda.device_count()):
                with suppress(RuntimeError):  # CUDA has failed, which the script is about to report.
                    if torch._C._cuda_hasPrimaryContext(device):  # type: ignore[attr-defined]
                        self._read(device)
                        self._set(device)

    def _read(self, device: int) -> None:
        """Only while the allocator stands still: a segment that came or went meanwhile would pass for context."""
        before = _reserved(device)
        in_use = process_bytes(f"GPU-{torch.cuda.get_device_properties(device).uuid}")
        if before and before == _reserved(device) and in_use is not None and in_use > before["current"]:
            self._outside_bytes[device] = in_use - before["current"]

    def _set(self, device: int) -> None:
        gpu = torch.cuda.get_device_properties(device)
        allowed = allocator_bytes(
            self._share_bytes,
            major_capability=gpu.major,
            uses_nccl=_uses_nccl(),
            outside_bytes=self._outside_bytes.get(device),
            promised_bytes=self._promised_bytes,
        )
        # PyTorch multiplies the fraction out again and rounds down, which must not cost the last segment.
        fraction = min(1.0, (allowed + 1) / gpu.total_memory)
        if fraction == self._fractions.get(device) or device in self._left_to_script:
            return
        # Where setting it makes a context, it also changes this thread's device.
        with torch.cuda.device(device if _setting_makes_a_context() else -1):
            if self._is_set_by_script(device):
                self._left_to_script.add(device)
            else:
                torch.cuda.set_per_process_memory_fraction(fraction, device)
                self._fractions[device] = fraction

    def _is_set_by_script(self, device: int) -> bool:
        """A script's own cap stands. torch 2.5 cannot tell of one."""
        if not (torch.cuda.is_initialized() and hasattr(torch.cuda, "get_per_process_memory_fraction")):
            return False
        present = min(1.0, torch.cuda.get_per_process_memory_fraction(device))  # cudaMallocAsync starts far above 1.
        return not math.isclose(present, self._fractions.get(device, 1.0), abs_tol=1e-6)


def _setting_makes_a_context() -> bool:
    return torch.cuda.get_allocator_backend() != "native" or torch_release() < (2, 10)


def _safe_to_cap_now() -> list[int]:
    """The others are capped once the process has a context on them. A rank of `mp.spawn` does not say which is its."""
    devices = list(range(torch.cuda.device_count()))
    if len(devices) == 1 or not _setting_makes_a_context():
        return devices
    return [int(os.environ["LOCAL_RANK"]) % len(devices)] if "LOCAL_RANK" in os.environ else []


def _reserved(device: int) -> dict[str, int]:
    """The present bytes, and running totals that move with every segment."""
    return dict(torch.cuda.memory_stats_as_nested_dict(device).get("reserved_bytes", {}).get("all", {}))


def _uses_nccl() -> bool:
    """A rank that has no process group yet is expected to."""
    with suppress(ValueError, RuntimeError):  # The script may destroy the group at any moment.
        if dist.is_available() and dist.is_initialized():
            return "nccl" in dist.get_backend_config()
    return world_size() > 1
