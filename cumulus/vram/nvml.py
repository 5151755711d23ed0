"""What NVIDIA's management library says of this machine's GPUs."""

import os
import re
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from cumulus.errors import CumulusError
from cumulus.units import GIB

ComputeMode = Literal["shared", "exclusive", "prohibited"]

_COMPUTE_MODES: dict[int, ComputeMode] = {1: "exclusive", 2: "prohibited", 3: "exclusive"}
# The driver gives no memory figures for these. That it gives none does not prove a GPU to be one of them.
_INTEGRATED = re.compile(r"\b(GB10|Jetson|Orin|Tegra|Thor|Xavier|nvgpu)\b", re.IGNORECASE)
_MEMORY_FIGURES = Path("/proc/meminfo")
_SYSTEMS_PART = 1 / 8
_SYSTEMS_LEAST_BYTES = 2 * GIB


class NoDriverError(CumulusError):
    """NVML cannot be used here."""


@dataclass(frozen=True)
class GpuReading:
    uuid: str
    """NVML and CUDA may number GPUs differently, but they agree on this."""
    index: int
    name: str
    capacity_bytes: int
    """All memory but what the driver keeps for itself."""
    used_bytes: int
    process_bytes: dict[int, int | None]
    """By process id. None where the driver does not say; in a container the ids may be the host's."""
    compute_mode: ComputeMode = "shared"
    """An exclusive GPU admits one process at a time, and a prohibited one admits no new process."""
    is_unified: bool = False
    """Whether its memory is the machine's RAM. Some is then kept for the system, and use beyond that counts as used."""
    pci_address: tuple[int, int, int] | None = field(default=None, compare=False)


@dataclass(frozen=True)
class LeftOutGpu:
    """One that the driver counts, and that cannot be given to a job."""

    index: int
    uuid: str | None
    name: str | None
    cause: Literal["denied", "mig", "prohibited", "unsized", "broken"]
    """ "denied" is a device that this process may not open, as outside its cgroup."""
    reason: str
    """The problem and its fix."""

    def __str__(self) -> str:
        return f"GPU {self.index}{f' ({self.name})' if self.name else ''} is left out: {self.reason}."


@dataclass(frozen=True)
class Survey:
    """Each GPU that the driver counts is in one of the two lists."""

    readings: list[GpuReading]
    unread: list[LeftOutGpu]

    @property
    def usable(self) -> list[GpuReading]:
        return [gpu for gpu in self.readings if gpu.compute_mode != "prohibited"]

    @property
    def left_out(self) -> list[LeftOutGpu]:
        reason = "its compute mode admits no process. An admin can run `nvidia-smi -i {} -c DEFAULT`"
        prohibited = [
            LeftOutGpu(gpu.index, gpu.uuid, gpu.name, "prohibited", reason.format(gpu.index))
            for gpu in self.readings
            if gpu.compute_mode == "prohibited"
        ]
        return sorted([*self.unread, *prohibited], key=lambda gpu: gpu.index)


def read_gpus() -> list[GpuReading]:
    """Every GPU whose memory can be read. `survey_gpus` also tells of the others."""
    return survey_gpus().readings


def survey_gpus() -> Survey:
    return _library.survey()


def release_driver() -> None:
    """Let go until the next reading. While any process holds the driver, it cannot be reloaded or a GPU be reset."""
    _library.close()


class _Library:
    """Initialised at the first reading and then kept so, since that takes far longer than a reading does."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._nvml: Any = None
        # A forked child must get neither the parent's connection to the driver, nor a lock that a reading holds.
        os.register_at_fork(before=self._pause, after_in_parent=self._resume, after_in_child=self._start_afresh)

    def survey(self) -> Survey:
        nvml = _bindings()
        with self._lock:
            if self._nvml is not None:
                # Other code in this process may have shut it down. If the fault is the driver's, it shows again below.
                with suppress(NoDriverError):
                    return self._read(nvml)
            return self._read(nvml)

    def close(self) -> None:
        with self._lock:
            if (nvml := self._nvml) is not None:
                self._nvml = None
                with suppress(nvml.NVMLError):
                    nvml.nvmlShutdown()

    def _read(self, nvml: Any) -> Survey:
        try:
            if self._nvml is None:
                nvml.nvmlInit()
                self._nvml = nvml
            gpus = [_examine(nvml, index) for index in range(nvml.nvmlDeviceGetCount())]
        except nvml.NVMLError as error:
            self.close()
            raise NoDriverError(f"The NVIDIA driver does not answer ({error}).") from None
        unread = [gpu for gpu in gpus if isinstance(gpu, LeftOutGpu)]
        if any(gpu.cause == "broken" for gpu in unread):
            self.close()  # Holding on would keep it from being reset, and us from finding it again.
        return Survey([gpu for gpu in gpus if isinstance(gpu, GpuReading)], unread)

    def _pause(self) -> None:
        self._lock.acquire()
        self.close()

    def _resume(self) -> None:
        self._lock.release()

    def _start_afresh(self) -> None:
        self._lock = threading.RLock()


_library = _Library()


def _bindings() -> Any:
    try:
        import pynvml
    except ImportError:
        raise NoDriverError("The nvidia-ml-py package is not installed.") from None
    if not hasattr(pynvml, "nvmlMemory_v2"):  # Other people's images often have an early fork under this name.
        raise NoDriverError("The pynvml module is too old. Install nvidia-ml-py in its place.")
    return pynvml


def _examine(nvml: Any, index: int) -> GpuReading | LeftOutGpu:
    """Raises only the errors that are about the whole driver."""
    handle = name = uuid = None
    try:
        handle = nvml.nvmlDeviceGetHandleByIndex(index)
        name = nvml.nvmlDeviceGetName(handle)
        uuid = _optional(nvml, nvml.nvmlDeviceGetUUID, handle)
        # Asked first, because root is given a divided GPU's total, which no process can have.
        if (_optional(nvml, nvml.nvmlDeviceGetMigMode, handle) or [0])[0]:
            fix = f"An admin can make it whole with `nvidia-smi -i {index} -mig 0`, or offer its slices through Slurm"
            return LeftOutGpu(index, uuid, name, "mig", f"it is divided by MIG. {fix}")
        return _read_gpu(nvml, handle, index, name, uuid)
    except (nvml.NVMLError_Uninitialized, nvml.NVMLError_DriverNotLoaded, nvml.NVMLError_LibRmVersionMismatch):
        raise
    except (nvml.NVMLError_NoPermission, nvml.NVMLError_NotSupported) as error:
        if handle is None and isinstance(error, nvml.NVMLError_NoPermission):
            reason = "this user may not open it. Look at the permissions of /dev/nvidia*, and at the cgroup's devices"
            return LeftOutGpu(index, None, None, "denied", reason)
        reason = f"the driver does not tell its memory ({error}). `nvidia-smi -i {index} -q` shows whether MIG is on"
        return LeftOutGpu(index, uuid, name, "unsized", reason)
    except nvml.NVMLError as error:
        reason = f"it does not answer ({error}). See what `nvidia-smi` says; it may need a reset or a reboot"
        return LeftOutGpu(index, uuid, name, "broken", reason)


def _read_gpu(nvml: Any, handle: Any, index: int, name: str, uuid: str | None) -> GpuReading:
    processes = _optional(nvml, nvml.nvmlDeviceGetComputeRunningProcesses, handle) or []
    process_bytes = {process.pid: process.usedGpuMemory or None for process in processes}
    try:
        capacity_bytes, used_bytes = _own_memory(nvml, handle)
        is_unified = False
    except nvml.NVMLError_NotSupported:
        if not (_INTEGRATED.search(name) and _MEMORY_FIGURES.exists()):
            raise
        capacity_bytes, used_bytes = _unified_memory(sum(filter(None, process_bytes.values())))
        is_unified = True
    pci = _optional(nvml, nvml.nvmlDeviceGetPciInfo, handle)
    return GpuReading(
        # An integrated GPU may have no UUID, and then CUDA knows it by its number. Any other must have one.
        uuid=uuid or (str(index) if is_unified else nvml.nvmlDeviceGetUUID(handle)),
        index=index,
        name=name,
        capacity_bytes=capacity_bytes,
        used_bytes=used_bytes,
        process_bytes=process_bytes,
        compute_mode=_COMPUTE_MODES.get(_optional(nvml, nvml.nvmlDeviceGetComputeMode, handle), "shared"),
        is_unified=is_unified,
        pci_address=None if pci is None else (pci.domain, pci.bus, pci.device),
    )


def _optional(nvml: Any, query: Callable[[Any], Any], handle: Any) -> Any:
    """None where this driver, or this GPU, has no answer."""
    try:
        return query(handle)
    # For some functions that an older driver lacks, the bindings raise the second, which is no kind of the first.
    except (nvml.NVMLError, getattr(nvml, "NVMLLibraryMismatchError", nvml.NVMLError)):
        return None


def _own_memory(nvml: Any, handle: Any) -> tuple[int, int]:
    try:
        memory = nvml.nvmlDeviceGetMemoryInfo(handle, version=nvml.nvmlMemory_v2)
    except nvml.NVMLError_FunctionNotFound:
        memory = nvml.nvmlDeviceGetMemoryInfo(handle)  # Older drivers count their own reserve as used.
    return memory.total - getattr(memory, "reserved", 0), memory.used


def _unified_memory(processes_bytes: int) -> tuple[int, int]:
    """The system's part is fixed, so that the capacity does not move with every program that starts."""
    figures = dict(re.findall(r"^(\w+):\s+(\d+) kB", _MEMORY_FIGURES.read_text(), re.MULTILINE))
    total, available = (int(figures[name]) * 1024 for name in ("MemTotal", "MemAvailable"))
    capacity = total - min(max(int(total * _SYSTEMS_PART), _SYSTEMS_LEAST_BYTES), total // 2)
    return capacity, max(processes_bytes, capacity - available)
