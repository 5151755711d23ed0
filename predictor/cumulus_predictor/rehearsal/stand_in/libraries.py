"""Compiles the stand-in's two libraries on first use, since one of them must match the user's build of PyTorch."""

import hashlib
import os
import re
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

_SOURCES = Path(__file__).with_name("c")
_CUDA_PARTS = ("machine", "memory", "device", "streams", "libraries", "nccl")
_MACHINE_PARTS = ("machine", "nvml", "search_path")
_OLDEST_CUDA = 12

_NVIDIA_LIBRARY = re.compile(r"lib(cudart|cublas|cublasLt|cudnn|cusparse|cusolver|cufft|curand|nccl)\b\S* => (.+) \(")
_FUNCTION = re.compile(r" [TW] ((?:__)?(?:cu|nccl)\w+)")
_DRIVER_FUNCTION = re.compile(rb"\0(cu[A-Z]\w+)(?=\0)")
# These answer without a GPU, and PyTorch decides by what they say.
_LEFT_TO_NVIDIA = re.compile(r"(Version|Property|ErrorString|StatusString|StatusName|ErrorName|ncclGetLastError)$")
_STARTS_A_KERNEL = re.compile(r"Launch.*Kernel|[gG]emm|Matmul$|Convolution(Forward|Backward\w{4,6})$")


class UnavailableError(Exception):
    """The stand-in cannot run here. The message has the fix."""


def machine_library(cache: Path) -> Path:
    """NVML, which every process of a command gets."""
    return _built(cache, "libnvidia-ml.so.1", _MACHINE_PARTS, [], lambda _: [])


def cuda_core(torch_folder: Path) -> Path:
    """The part of PyTorch that calls CUDA."""
    core = torch_folder / "lib" / "libtorch_cuda.so"
    if not core.exists():
        fix = "Install a CUDA build there, as `pip install --force-reinstall torch` does on Linux. It needs no GPU."
        raise UnavailableError(f"The PyTorch in {torch_folder} is not a CUDA build. {fix}")
    return core


def cuda_library(cache: Path, torch_folder: Path) -> Path:
    """CUDA's runtime, driver and libraries, for the torch that is installed in that folder."""
    core = cuda_core(torch_folder)
    stamp = [str(core), str(core.stat().st_size), str(core.stat().st_mtime_ns)]
    return _built(cache, "libcuda.so.1", _CUDA_PARTS, stamp, lambda scratch: _cuda_arguments(core, scratch))


def _built(
    cache: Path, name: str, parts: Sequence[str], stamp: list[str], more_arguments: Callable[[Path], list[str]]
) -> Path:
    texts = [path.read_text() for path in (Path(__file__), *sorted(_SOURCES.iterdir()))]
    system = [*os.uname()[4:], os.confstr("CS_GNU_LIBC_VERSION") or ""]  # A home may serve unlike machines.
    library = cache / hashlib.sha256(repr([texts, system, stamp]).encode()).hexdigest()[:16] / name
    if not library.exists():
        library.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=library.parent) as scratch:
            sources = [str(_SOURCES / f"{part}.c") for part in parts]
            flags = ["-O1", "-shared", "-fPIC", "-pthread", "-Wl,-Bsymbolic", "-o", f"{scratch}/{name}"]
            _run("cc", *flags, *sources, *more_arguments(Path(scratch)), "-ldl", "-lm")
            Path(scratch, name).replace(library)
    return library


def _cuda_arguments(core: Path, scratch: Path) -> list[str]:
    """Whatever else NVIDIA's libraries export is defined too, and does nothing."""
    found = dict(_NVIDIA_LIBRARY.findall(_run("ldd", *map(str, core.parent.glob("libtorch_cuda*.so")))))
    release = re.search(r"\.so\.(\d+)", found.get("cudart", ""))
    if release is None or int(release[1]) < _OLDEST_CUDA:
        problem = f"The PyTorch in {core.parents[1]} does not find the runtime of CUDA {_OLDEST_CUDA} or later."
        raise UnavailableError(f"{problem} Install a current build there: `pip install --upgrade torch`.")
    names = set(_FUNCTION.findall(_run("nm", "--dynamic", "--defined-only", *found.values())))
    # These hold the names of the driver's functions, to look them up by.
    callers = (Path(found["cudart"]), core.with_name("libc10_cuda.so"))
    for name in _DRIVER_FUNCTION.findall(b"\0".join(map(Path.read_bytes, callers))):
        names.update(name.decode() + suffix for suffix in ("", "_v2", "_v3"))
    (scratch / "rest.c").write_text("\n".join(_definitions(names)))
    return [str(scratch / "rest.c"), f"-DCUDA_MAJOR={release[1]}", "-Wl,-soname,libcuda.so.1"]


def _definitions(names: set[str]) -> Iterator[str]:
    yield "int stand_in_launch(void);"
    yield "static int launch(void) { return stand_in_launch(); }"
    yield "static int nothing(void) { return 0; }"
    for name in sorted(names):
        if not _LEFT_TO_NVIDIA.search(name):
            target = "launch" if _STARTS_A_KERNEL.search(name) else "nothing"
            yield f'int {name}(void) __attribute__((weak, alias("{target}")));'


def _run(*command: str) -> str:
    fix = "Install a C compiler, as with `apt install gcc libc6-dev` or `conda install c-compiler`."
    try:
        return subprocess.run(command, capture_output=True, text=True, errors="replace", check=True).stdout
    except FileNotFoundError:
        raise UnavailableError(
            f"The stand-in GPU is compiled on first use, and {command[0]} is missing. {fix}"
        ) from None
    except subprocess.CalledProcessError as error:
        raise UnavailableError(
            f"The stand-in GPU could not be compiled: {error.stderr.strip()[-500:]}\n{fix}"
        ) from None
