"""What one rank needs, beyond Lightning's checkpoint, to go on as if it had never stopped."""

import copy
import io
import pickle
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.nn.parallel import DistributedDataParallel
from torchmetrics import Metric

from lightning_cumulus.data.randomness import Generators, is_generator

_MOST_BUFFER_BYTES = 16 * 2**20
_NUMPY_PARTS = [
    *(np.ndarray, np.dtype, np.zeros(1).__reduce__()[0], np.float64(0).__reduce__()[0]),
    *(type(np.dtype(code)) for code in "?bBhHiIlLefdU"),
]


def pack(state: dict[str, Any]) -> torch.Tensor:
    """As one tensor, so that whatever it holds, the checkpoint around it loads in torch's weights-only mode."""
    stream = io.BytesIO()
    torch.save(state, stream)
    return torch.frombuffer(bytearray(stream.getbuffer()), dtype=torch.uint8)


def unpack(packed: torch.Tensor, *, trusted: bool, device: torch.device) -> dict[str, Any]:
    """Tensors that were on a GPU come back on `device`. Raises UnpicklingError for objects that need trust."""

    def place(storage: Any, location: str) -> Any:
        return storage if location == "cpu" or device.type != "cuda" else storage.cuda(device.index)

    with torch.serialization.safe_globals(_NUMPY_PARTS):  # type: ignore[arg-type]
        return dict(torch.load(io.BytesIO(packed.numpy().tobytes()), map_location=place, weights_only=not trusted))


def can_pack(value: object) -> bool:
    try:
        torch.save(value, io.BytesIO())
    except (pickle.PicklingError, AttributeError, TypeError):
        return False
    return True


class Randomness:
    """The global generators, the GPU's, and those that the module or a callback holds."""

    def __init__(self, trainer: Any) -> None:
        self._device = trainer.strategy.root_device
        self._generators = Generators({name: value for name, value in _attributes(trainer) if is_generator(value)})

    def capture(self) -> dict[str, Any]:
        on_gpu = torch.cuda.get_rng_state(self._device) if self._device.type == "cuda" else None
        return {"host": self._generators.capture(), "gpu": on_gpu}

    def restore(self, state: dict[str, Any]) -> None:
        self._generators.restore(state["host"])
        if state["gpu"] is not None and self._device.type == "cuda":
            torch.cuda.set_rng_state(state["gpu"], self._device)


def module_state(trainer: Any) -> dict[str, Any]:
    """What a state dict leaves out, or holds only for the first rank."""
    module, model = trainer.lightning_module, trainer.strategy.model
    buffers = {name: value for name, value in module.named_buffers() if type(value) is torch.Tensor}
    if sum(value.nbytes for value in buffers.values()) > _MOST_BUFFER_BYTES:
        buffers = {}
    return {
        "buffers": buffers,
        "shares_buffers_next": getattr(model, "require_forward_param_sync", None),
        "evaluating": [name for name, part in module.named_modules() if not part.training],
        "frozen": [name for name, value in module.named_parameters() if not value.requires_grad],
        "metrics": {
            name: {"update_count": metric.update_count, "states": metric.metric_state}
            for name, metric in _metrics(trainer)
        },
    }


def load_module_state(trainer: Any, state: dict[str, Any]) -> None:
    module, model = trainer.lightning_module, trainer.strategy.model
    with torch.no_grad():
        for name, value in module.named_buffers():
            if name in state["buffers"] and state["buffers"][name].shape == value.shape:
                value.copy_(state["buffers"][name])
    if isinstance(model, DistributedDataParallel) and state["shares_buffers_next"] is not None:
        model.require_forward_param_sync = state["shares_buffers_next"]
    evaluating, frozen = set(state["evaluating"]), set(state["frozen"])
    for name, part in module.named_modules():
        part.training = name not in evaluating
    for name, parameter in module.named_parameters():
        parameter.requires_grad_(name not in frozen)
    for name, metric in _metrics(trainer):
        if saved := state["metrics"].get(name):
            # torchmetrics has no public way to set these, and its state dict leaves them out unless told otherwise.
            # The members of a collection share their states, but on its first update each adds to its own.
            vars(metric).update(copy.deepcopy(saved["states"]), _update_count=saved["update_count"], _computed=None)


def _attributes(trainer: Any) -> Iterator[tuple[str, Any]]:
    owners = [*trainer.lightning_module.named_modules(prefix="module")]
    owners += [(callback.state_key, callback) for callback in trainer.callbacks]
    for place, owner in owners:
        yield from ((f"{place}.{name}", value) for name, value in vars(owner).items())


def _metrics(trainer: Any) -> Iterator[tuple[str, Metric]]:
    roots = [("module", trainer.lightning_module)]
    for callback in trainer.callbacks:
        held = ((f"{callback.state_key}.{name}", value) for name, value in vars(callback).items())
        roots += [(name, value) for name, value in held if isinstance(value, torch.nn.Module)]
    for place, root in roots:
        yield from ((name, part) for name, part in root.named_modules(prefix=place) if isinstance(part, Metric))
