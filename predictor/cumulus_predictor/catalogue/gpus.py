"""NVIDIA GPUs by name, and the memory that a process costs on each before it allocates anything."""

import re
from dataclasses import dataclass
from functools import lru_cache

from cumulus.errors import InputError, suggest
from cumulus.profiles.profile import STAND_IN_MARK
from cumulus.units import MIB
from cumulus.vram.shares import context_bytes


@dataclass(frozen=True)
class GpuModel:
    name: str
    memory_mib: int
    """The total that nvidia-smi shows, with ECC as shipped."""
    capability: tuple[int, int]
    aliases: tuple[str, ...] = ()
    host_sizes_gb: tuple[int, ...] = ()
    """A superchip's name gives the size of its CPU's memory, not its GPU's."""

    @property
    def memory_bytes(self) -> int:
        return self.memory_mib * MIB

    @property
    def usable_bytes(self) -> int:
        """The total, less about what the driver keeps for itself."""
        return self.memory_bytes - 250 * MIB - self.memory_bytes // 256

    @property
    def context_bytes(self) -> int:
        return context_bytes(self.capability[0])

    @property
    def workspace_bytes(self) -> int:
        """What PyTorch gives each cuBLAS handle."""
        return 32 * MIB if self.capability[0] >= 9 else 8 * MIB + 128 * 1024


# A name without a size means the first entry that has it, which is the smaller card: that errs on the safe side.
GPUS = (
    GpuModel("RTX-2060", 6144, (7, 5)),
    GpuModel("RTX-2060-Super", 8192, (7, 5)),
    GpuModel("RTX-2080", 8192, (7, 5), ("2080super", "2070", "2070super")),
    GpuModel("RTX-4060Ti-8GB", 8188, (8, 9)),
    GpuModel("RTX-5060Ti-8GB", 8151, (12, 0)),
    GpuModel("RTX-3070", 8192, (8, 6)),
    GpuModel("RTX-4060", 8188, (8, 9)),
    GpuModel("RTX-3080", 10240, (8, 6)),
    GpuModel("GTX-1080Ti", 11264, (6, 1)),
    GpuModel("RTX-2080Ti", 11264, (7, 5)),
    GpuModel("RTX-3060", 12288, (8, 6)),
    GpuModel("RTX-3080Ti", 12288, (8, 6)),
    GpuModel("RTX-4070", 12282, (8, 9), ("4070super",)),
    GpuModel("RTX-4070Ti", 12282, (8, 9)),
    GpuModel("RTX-5070", 12227, (12, 0)),
    GpuModel("T4", 15360, (7, 5)),
    GpuModel("P100", 16384, (6, 0)),
    GpuModel("V100-16GB", 16384, (7, 0), ("v100",)),
    GpuModel("RTX-3080Ti-Laptop", 16384, (8, 6)),
    GpuModel("RTX-A4000", 16376, (8, 6)),
    GpuModel("RTX-4060Ti-16GB", 16380, (8, 9)),
    GpuModel("RTX-4070Ti-Super", 16376, (8, 9)),
    GpuModel("RTX-4080", 16376, (8, 9), ("4080super",)),
    GpuModel("RTX-4090-Laptop", 16376, (8, 9)),
    GpuModel("RTX-5060Ti-16GB", 16311, (12, 0)),
    GpuModel("RTX-5070Ti", 16303, (12, 0)),
    GpuModel("RTX-5080", 16303, (12, 0)),
    GpuModel("RTX-A4500", 20470, (8, 6)),
    GpuModel("RTX-4000-Ada", 20475, (8, 9)),
    GpuModel("P40", 23040, (6, 1)),
    GpuModel("RTX-6000", 23040, (7, 5)),
    GpuModel("A10G", 23028, (8, 6)),
    GpuModel("A10", 23028, (8, 6)),
    GpuModel("L4", 23034, (8, 9)),
    GpuModel("A30", 24576, (8, 0)),
    GpuModel("Titan-RTX", 24576, (7, 5)),
    GpuModel("RTX-3090", 24576, (8, 6), ("3090ti",)),
    GpuModel("RTX-A5000", 24564, (8, 6)),
    GpuModel("RTX-4090", 24564, (8, 9), ("4090d",)),
    GpuModel("V100-32GB", 32768, (7, 0), ("v100s", "v100l")),
    GpuModel("RTX-5000-Ada", 32760, (8, 9)),
    GpuModel("RTX-5090", 32607, (12, 0)),
    GpuModel("A100-40GB", 40960, (8, 0), ("a100",)),
    GpuModel("A40", 46068, (8, 6)),
    GpuModel("L20", 46068, (8, 9)),
    GpuModel("L40", 46068, (8, 9)),
    GpuModel("L40S", 46068, (8, 9)),
    GpuModel("RTX-8000", 46080, (7, 5)),
    GpuModel("RTX-A6000", 49140, (8, 6)),
    GpuModel("RTX-6000-Ada", 49140, (8, 9)),
    GpuModel("A100-80GB", 81920, (8, 0), ("a100l", "a800")),
    GpuModel("H100", 81559, (9, 0), ("h800",)),
    GpuModel("H100-NVL", 95830, (9, 0), ("h100",)),
    GpuModel("H20", 97871, (9, 0)),
    GpuModel("GH200", 97871, (9, 0), host_sizes_gb=(120, 240, 480)),
    GpuModel("RTX-PRO-6000", 97887, (12, 0)),
    GpuModel("H200", 143771, (9, 0), ("h200nvl",)),
    GpuModel("GH200-144GB", 146831, (9, 0)),
    GpuModel("B200", 183359, (10, 0)),
    GpuModel("GB200", 189471, (10, 0)),
    GpuModel("B300", 275040, (10, 3), ("b300ac", "b300pc")),
    GpuModel("GB300", 284208, (10, 3)),
)
COMMON_GPUS = ("T4", "L4", "RTX-4090", "RTX-5090", "A100-40GB", "L40S", "A100-80GB", "H100", "H200", "B200")

_FILLER = re.compile(r"nvidia|geforce|tesla|quadro|[rg]tx|sxm\d?(?!\d)|pcie|hbm\de?|gpu|generation|blackwell.*")
_SIZE = re.compile(r"(?:[-_ ](\d{1,3}) ?(?:gi?b?)|(?<=100)[-_ ]?(16|32|40|80)(?:gi?b?)?)(?![a-z0-9])")


def _key(name: str) -> tuple[str, int | None]:
    """The letters that identify a card, and its size in GB if the name gives one."""
    name = _FILLER.sub("", name.lower()[:100].replace(STAND_IN_MARK, ""))
    size = _SIZE.search(name)
    return re.sub(r"[^a-z0-9]", "", _SIZE.sub("", name)), int(size[1] or size[2]) if size else None


@lru_cache(maxsize=256)
def find_gpu(name: str) -> GpuModel | None:
    """The card that NVML, Slurm or a person calls `name`."""
    letters, gigabytes = _key(name)
    for gpu in GPUS:
        fits_size = gigabytes is None or abs(gpu.memory_mib / 1024 - gigabytes) <= 0.1 * gigabytes
        if (fits_size or gigabytes in gpu.host_sizes_gb) and letters in (_key(gpu.name)[0], *gpu.aliases):
            return gpu
    return None


def require_gpu(name: str) -> GpuModel:
    if gpu := find_gpu(name):
        return gpu
    fix = suggest(name, [gpu.name.lower() for gpu in GPUS])
    raise InputError("gpu", name, "is not in the catalogue", f"{fix} A size such as '24Gi' works too.")


def gpu_memory_bytes(name: str) -> int | None:
    """The memory of a GPU such as "a100_80gb", "rtx4090" or "NVIDIA H100 80GB HBM3", or None if it is not known."""
    gpu = find_gpu(name)
    return gpu.memory_bytes if gpu else None
