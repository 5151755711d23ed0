"""The parts of cuDNN that the C library does not imitate. PyTorch's own kernels run in their place."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch

from .sightings import seen


def avoid_what_is_not_imitated() -> None:
    # Flash and memory-efficient attention keep the same tensors as cuDNN's.
    torch.backends.cuda.enable_cudnn_sdp(False)
    torch.nn.RNNBase.flatten_parameters = lambda self: None  # type: ignore[method-assign]
    for layer in (torch.nn.RNN, torch.nn.GRU, torch.nn.LSTM):
        layer.forward = _without_cudnn(layer.forward)  # type: ignore[method-assign]


def _without_cudnn(forward: Callable[..., Any]) -> Any:
    @wraps(forward)
    def natively(*args: Any, **kwargs: Any) -> Any:
        seen.has_recurrent_layers = True
        was_enabled = torch._C._get_cudnn_enabled()
        torch._C._set_cudnn_enabled(False)
        try:
            return forward(*args, **kwargs)
        finally:
            torch._C._set_cudnn_enabled(was_enabled)

    return natively
