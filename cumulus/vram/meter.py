"""Follows this process's peak GPU memory, and writes it to the run's event log.

The scheduler takes a job's profiles from there to the history. A standalone run adds its own.
"""

import logging
import os
import re
import sys
import threading
import uuid
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from cumulus.errors import CumulusError
from cumulus.process.ranks import global_rank
from cumulus.profiles.history import History
from cumulus.profiles.profile import Profile
from cumulus.runs.attempt import Attempt
from cumulus.vram.nvml import NoDriverError, read_gpus

OUT_OF_MEMORY_PHRASES = (
    "CUDA out of memory",
    "CUDA error: out of memory",
    "CUBLAS_STATUS_ALLOC_FAILED",
    # From cudaMallocAsync. Older releases go on with the device's number as a character, so on GPU 0 it ends here.
    "Allocation on device",
)

_SAMPLE_SECONDS = 2.0
_LIBRARIES = ("torch", "lightning", "transformers", "peft", "diffusers")

logger = logging.getLogger("cumulus")


class Meter:
    """Reads counters only: it never starts CUDA, waits for the GPU or resets a peak. Without CUDA it does nothing."""

    def __init__(self, attempt: Attempt) -> None:
        self._attempt = attempt
        self._peaks: dict[str, int] = {}
        self._details = _new_details()
        self._is_standalone = Attempt.from_environment() is None
        self._concluded_bytes = 0
        self._recorded: object = None
        self._lock = threading.RLock()
        self._stop = threading.Event()

    def start(self) -> None:
        """Record in the background, since a process that is killed cannot at its end."""
        threading.Thread(target=self._follow, name="cumulus vram", daemon=True).start()

    def observe(self, **details: Any) -> None:
        """Set fields of `Profile` for the next record. Unlike `record`, this is quick enough for every step."""
        self._details = {**self._details, **details}

    def observe_peaks(self, readings: Mapping[str, int | None]) -> None:
        """Keep the higher of each, so that a peak stands even if the script resets its counters."""
        for name, value in readings.items():
            if value and value > self._peaks.get(name, 0):
                self._peaks[name] = value

    def record(self, **details: Any) -> Profile | None:
        """Take a reading, and log it if it is news. `details` are fields of `Profile`, and stay set."""
        with self._lock:
            if details:
                self.observe(**details)
            profile = self._read()
            news = {**self._peaks, **self._details}
            if profile is not None and news != self._recorded:
                self._recorded = news
                self._attempt.events.profile(profile)
                if self._is_standalone:
                    _add_to_history(profile)
            return profile

    def conclude(self, **details: Any) -> None:
        """Record the last word on one workload. If a job goes on to use more memory, that is another profile."""
        with self._lock:
            self.record(**details)
            self._details, self._concluded_bytes = _new_details(), self._peaks.get("reserved_bytes", 0)
            if self._is_standalone:
                self._stop.set()

    def _follow(self) -> None:
        while not self._stop.wait(_SAMPLE_SECONDS):
            self.record()

    def _read(self) -> Profile | None:
        cuda = getattr(sys.modules.get("torch"), "cuda", None)
        if cuda is None or not cuda.is_initialized() or self._stop.is_set():
            return None
        try:
            # The current device belongs to a thread, so it would mislead here.
            device = max(range(cuda.device_count()), key=cuda.max_memory_reserved)
        except RuntimeError:  # A plugged-in allocator keeps no statistics. A job still gets the supervisor's profile.
            return None
        properties = cuda.get_device_properties(device)
        readings = {
            "allocated_bytes": cuda.max_memory_allocated(device),
            "reserved_bytes": cuda.max_memory_reserved(device),
            "device_bytes": None,
        }
        if (outside := _bytes_outside_allocator(cuda, device, f"GPU-{properties.uuid}")) is not None:
            # Beside the allocator's segments a process holds its context, so a peak between samples is not missed.
            readings["device_bytes"] = max(readings["reserved_bytes"], self._peaks.get("reserved_bytes", 0)) + outside
        self.observe_peaks(readings)
        is_news = self._peaks.get("reserved_bytes", 0) > self._concluded_bytes
        if not (is_news or self._details.get("oom") or self._details.get("workload")):
            return None
        fields: dict[str, Any] = {"rank": global_rank(), **self._peaks, **self._details}
        return Profile(
            gpu_name=properties.name,
            gpu_total_bytes=properties.total_memory,
            limit_bytes=self._attempt.vram_limit_bytes,
            fingerprint=self._attempt.fingerprint,
            run_id=self._attempt.run_id,
            attempt=self._attempt.number,
            versions={name: str(sys.modules[name].__version__) for name in _LIBRARIES if _has_version(name)},
            allocator_settings=allocator_settings(),
            **fields,
        )


def allocator_settings() -> str | None:
    """As PyTorch reads them: the older variable wins, even if it is empty, and older releases know no other."""
    newer = os.environ.get("PYTORCH_ALLOC_CONF") if torch_release() >= (2, 10) else None
    return os.environ.get("PYTORCH_CUDA_ALLOC_CONF", newer) or None


def torch_release() -> tuple[int, ...]:
    """Major and minor, of the torch that this process has imported."""
    version = str(getattr(sys.modules.get("torch"), "__version__", ""))
    return tuple(int(number) for number in re.findall(r"\d+", version)[:2])


def _new_details() -> dict[str, Any]:
    return {"id": uuid.uuid4().hex, "complete": False}


def _add_to_history(profile: Profile) -> None:
    try:
        History().add([profile])
    except (OSError, CumulusError) as error:
        logger.warning("The memory profile did not reach the history: %s", error)


def _has_version(module: str) -> bool:
    return hasattr(sys.modules.get(module), "__version__")


def _bytes_outside_allocator(cuda: Any, device: int, gpu_uuid: str) -> int | None:
    # Training goes on while NVML is asked. Cache that it gave back meanwhile would pass for context, and for good.
    before = cuda.memory_reserved(device)
    in_use = process_bytes(gpu_uuid)
    return None if in_use is None else max(0, in_use - max(before, int(cuda.memory_reserved(device))))


def process_bytes(gpu_uuid: str) -> int | None:
    """All that this process holds on that GPU, where the driver says."""
    with suppress(NoDriverError):
        for gpu in read_gpus():
            if gpu.uuid == gpu_uuid:
                return gpu.process_bytes.get(os.getpid())
    return None


_meters: dict[tuple[int, str, int], Meter] = {}


def meter_for(attempt: Attempt) -> Meter:
    """The one running meter of this process for that attempt, so that all who know something add to one profile."""
    key = (os.getpid(), attempt.run_id, attempt.number)
    if key not in _meters:
        _meters[key] = Meter(attempt)
        _meters[key].start()
    return _meters[key]


def is_out_of_memory(error: BaseException | None) -> bool:
    """Whether `error` is CUDA running out of memory, inside PyTorch's allocator or outside it."""
    return isinstance(error, RuntimeError) and any(phrase in str(error) for phrase in OUT_OF_MEMORY_PHRASES)
