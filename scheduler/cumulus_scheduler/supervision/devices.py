"""A job's GPUs by number, for programs that take no UUIDs, and by UUID, for container engines."""

from collections.abc import Sequence

from cumulus.errors import CumulusError
from cumulus.vram.nvml import GpuReading, NoDriverError, survey_gpus

DEVICE_ORDER = "PCI_BUS_ID"
"""The CUDA_DEVICE_ORDER in which the numbers hold, as Slurm's do. CUDA's own order puts the fastest GPU first."""


class UncertainGpuError(CumulusError):
    """Which GPU a number means cannot be told."""


def as_numbers(gpu_ids: Sequence[str]) -> list[str]:
    """What CUDA calls them, in this process's cgroup. Slurm's numbers and MIG slices stay as they are."""
    if all(gpu_id.isdigit() or gpu_id.startswith("MIG-") for gpu_id in gpu_ids):
        return list(gpu_ids)
    uuids, doubt = _cuda_order()
    return _translate(gpu_ids, {uuid: str(number) for number, uuid in enumerate(uuids)}, doubt)


def as_uuids(gpu_ids: Sequence[str]) -> list[str]:
    """Slurm's numbers count only the GPUs in the job's cgroup, and a container engine counts all of the node's."""
    if not any(gpu_id.isdigit() for gpu_id in gpu_ids):
        return list(gpu_ids)
    uuids, doubt = _cuda_order()
    names = {gpu_id: gpu_id for gpu_id in gpu_ids if not gpu_id.isdigit()}
    return _translate(gpu_ids, names | {str(number): uuid for number, uuid in enumerate(uuids)}, doubt)


def _translate(gpu_ids: Sequence[str], names: dict[str, str], doubt: str | None) -> list[str]:
    if unknown := [gpu_id for gpu_id in gpu_ids if gpu_id not in names]:
        raise UncertainGpuError(doubt or f"The driver does not show GPU {unknown[0]}.")
    return [names[gpu_id] for gpu_id in gpu_ids]


def _cuda_order() -> tuple[list[str], str | None]:
    """The UUIDs of CUDA's GPUs from number 0, as far as they are certain, and what puts the rest in doubt."""
    try:
        survey = survey_gpus()
    except NoDriverError as error:
        return [], str(error)
    by_bus = _by_bus(survey.readings)
    # CUDA does not count a GPU that it may not open. Whether it counts a lost one cannot be told from outside.
    doubtful = [gpu for gpu in survey.unread if gpu.cause != "denied"]
    if not doubtful:
        return [gpu.uuid for gpu in by_bus], None
    # One GPU that MIG divides, or may, changes how CUDA counts all of them.
    if divided := [gpu for gpu in doubtful if gpu.cause != "broken"]:
        return [], str(divided[0])
    is_in_bus_order = by_bus == survey.readings
    return [gpu.uuid for gpu in by_bus if is_in_bus_order and gpu.index < doubtful[0].index], str(doubtful[0])


def _by_bus(gpus: list[GpuReading]) -> list[GpuReading]:
    """NVML goes by the bus too, but does not promise to."""
    return sorted(gpus, key=lambda gpu: gpu.pci_address or ()) if all(gpu.pci_address for gpu in gpus) else gpus
