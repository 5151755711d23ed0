"""Holding an attempt to its time, its RAM and its share of each GPU."""

import time
from collections.abc import Callable
from contextlib import suppress

import psutil

from cumulus.profiles.profile import STAND_IN_MARK, is_stand_in
from cumulus.units import format_duration, format_size
from cumulus.vram.nvml import GpuReading, NoDriverError, read_gpus
from cumulus.vram.shares import TOLERANCE_BYTES
from cumulus_scheduler.jobs.attempts import Exit, Launch
from cumulus_scheduler.jobs.job import Job


class Limits:
    def __init__(self, job: Job, launch: Launch, processes: Callable[[], list[psutil.Process]]) -> None:
        self._job, self._launch, self._processes = job, launch, processes
        self._started = time.monotonic()
        self.peak_vram_bytes = 0
        self.fullest_gpu: GpuReading | None = None

    def breach(self) -> Exit | None:
        """Take a reading, and say which limit the attempt is over, if any."""
        spec, launch = self._job.spec, self._launch
        if launch.seconds_left is not None and time.monotonic() - self._started > launch.seconds_left:
            return Exit("over_limit", f"ran past its time limit of {format_duration(spec.time_limit_seconds or 0)}")
        if (limit := spec.ram_limit_bytes) and (used := _ram_bytes(self._processes(), limit)) > limit:
            return Exit("over_limit", f"used {format_size(used)} of RAM, above its memory_limit of {spec.memory_limit}")
        if launch.gpu_ids and not self._job.simulated:
            used = self._vram_bytes()
            if launch.is_capped and launch.share_bytes and used > launch.share_bytes + TOLERANCE_BYTES:
                mark = f" {STAND_IN_MARK}" if self.fullest_gpu and is_stand_in(self.fullest_gpu.name) else ""
                share = format_size(launch.share_bytes)
                message = f"used {format_size(used)} of GPU memory{mark}, above its share of {share}"
                return Exit("oom", message, used_bytes=used)
        return None

    def _vram_bytes(self) -> int:
        """On the GPU where it uses most. What the driver cannot put down to our processes is not held against them."""
        ours = {process.pid for process in self._processes()}
        most = 0
        with suppress(NoDriverError):
            for gpu in read_gpus():
                used = sum(size or 0 for pid, size in gpu.process_bytes.items() if pid in ours)
                most = max(most, used)
                if used > self.peak_vram_bytes:
                    self.peak_vram_bytes, self.fullest_gpu = used, gpu
        return most


def _ram_bytes(processes: list[psutil.Process], limit: int) -> int:
    resident = proportional = 0
    for process in processes:
        with suppress(psutil.Error):
            resident += process.memory_info().rss
    if resident <= limit:
        return resident
    # Forked loader workers share most of their pages. Counting each page once is slow, so it is done only now.
    for process in processes:
        with suppress(psutil.Error):
            details = process.memory_full_info()
            proportional += getattr(details, "pss", details.uss)
    return proportional
