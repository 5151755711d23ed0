"""What NVIDIA's management library says of this machine's GPUs."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from cumulus.errors import CumulusError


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


def read_gpus() -> list[GpuReading]:
    """Every GPU that answers. One that has fallen off the bus, or hides its memory from us, is left out."""
    readings = []
    with _library() as nvml:
        for index in range(nvml.nvmlDeviceGetCount()):
            try:
                readings.append(_read_gpu(nvml, index))
            except nvml.NVMLError:
                continue
    return readings


@contextmanager
def _library() -> Iterator[Any]:
    try:
        import pynvml
    except ImportError:
        raise NoDriverError("The nvidia-ml-py package is not installed.") from None
    if not hasattr(pynvml, "nvmlMemory_v2"):  # Other people's images often have an early fork under this name.
        raise NoDriverError("The pynvml module is too old. Install nvidia-ml-py in its place.")
    try:
        pynvml.nvmlInit()
        try:
            yield pynvml
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError as error:
        raise NoDriverError(f"The NVIDIA driver does not answer ({error}).") from None


def _read_gpu(nvml: Any, index: int) -> GpuReading:
    handle = nvml.nvmlDeviceGetHandleByIndex(index)
    try:
        memory = nvml.nvmlDeviceGetMemoryInfo(handle, version=nvml.nvmlMemory_v2)
    except nvml.NVMLError_FunctionNotFound:
        memory = nvml.nvmlDeviceGetMemoryInfo(handle)  # Older drivers count their own reserve as used.
    try:
        processes = nvml.nvmlDeviceGetComputeRunningProcesses(handle)
    except nvml.NVMLError:
        processes = []
    return GpuReading(
        uuid=nvml.nvmlDeviceGetUUID(handle),
        index=index,
        name=nvml.nvmlDeviceGetName(handle),
        capacity_bytes=memory.total - getattr(memory, "reserved", 0),
        used_bytes=memory.used,
        process_bytes={process.pid: process.usedGpuMemory or None for process in processes},
    )
