"""Plugs the stand-in into a Python process, as the STAND_IN_ variables ask."""

import ctypes
import os
import sys
from pathlib import Path
from types import ModuleType

from .imports import around_import
from .libraries import UnavailableError, cuda_library

PROBLEM_FILE = "problem.txt"


def plug_in() -> None:
    if _is_rehearsal():
        if _is_another_rank():
            os._exit(0)
        around_import("mlflow.tracking._tracking_service.utils", after=_keep_mlflow_here)
    around_import("torch", before=_load_library, after=_adapt_torch)
    # Dynamo would otherwise compile our own functions, when a script calls them between two graphs.
    around_import("torch._dynamo", after=lambda dynamo: dynamo.trace_rules.add(__package__))


def _is_rehearsal() -> bool:
    return "STAND_IN_COMPUTES" not in os.environ


def _is_another_rank() -> bool:
    """Launchers take a rank that ends at once with status 0 for one that has finished."""
    # Not RANK, which may be a script's name for the rank of its adapters.
    return os.environ.get("LOCAL_RANK", "") not in ("0", "-1", "")


def _load_library(torch: ModuleType) -> None:
    """It comes before NVIDIA's libraries in the search for symbols, and so hides them."""
    try:
        library = cuda_library(Path(os.environ["STAND_IN_CACHE"]), Path(torch.__path__[0]))
    except UnavailableError as error:
        Path(os.environ["STAND_IN_FOLDER"], PROBLEM_FILE).write_text(str(error))
        sys.exit(str(error))
    ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL)
    os.environ["TRITON_LIBCUDA_PATH"] = str(library.parent)
    os.environ["TORCH_CUDNN_V8_API_DISABLED"] = "1"
    if _is_rehearsal():  # Only PyTorch's own allocator keeps a history.
        for name in {"PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"} & set(os.environ):
            if "cudaMallocAsync" in os.environ[name]:
                os.environ[name] = os.environ[name].replace("cudaMallocAsync", "native")
                os.environ["STAND_IN_REPLACED_ALLOCATOR"] = "1"


def _adapt_torch(_: ModuleType) -> None:
    from . import cudnn, kernels

    cudnn.avoid_what_is_not_imitated()
    kernels.install(computes_everything=not _is_rehearsal())
    if _is_rehearsal():
        from . import custom_kernels, probe, ranks

        around_import("triton.runtime.jit", after=custom_kernels.watch_launches)
        ranks.stand_for_all()
        probe.install()


def _keep_mlflow_here(module: ModuleType) -> None:
    """A script may name its server in its code, and MLflow would wait minutes for it."""
    vars(module)["_resolve_tracking_uri"] = lambda *_, **__: os.environ["STAND_IN_MLFLOW_URI"]
