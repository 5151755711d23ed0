"""Triton's kernels are compiled, but compute nothing here, and PyTorch's dispatcher does not see them."""

from functools import wraps
from types import ModuleType
from typing import Any

import torch

from .contents import Filling, is_small, on_host, set_state, state_of


def watch_launches(jit: ModuleType) -> None:
    """Zeros that a kernel is given are most likely a sum or a count that it was to work out."""
    run = jit.JITFunction.run

    @wraps(run)
    def run_and_mark(*args: Any, **kwargs: Any) -> Any:
        for item in (*args, *kwargs.values()):
            is_real = type(item) is torch.Tensor and item.is_cuda and state_of(item) is Filling.REAL
            if is_real and is_small(item) and not on_host(item).any():
                set_state(item, Filling.BLANK)
        return run(*args, **kwargs)

    jit.JITFunction.run = run_and_mark
