"""What one rank's module holds beyond its state dict: generators, buffers, modes and the state of its metrics."""

import copy
from collections.abc import Iterator
from itertools import accumulate
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel
from torchmetrics import Metric

from cumulus.training.data.randomness import RandomState, is_generator
from cumulus.training.state.outline import is_dense

_MOST_BUFFER_BYTES = 16 * 2**20


def random_state(trainer: Any) -> RandomState:
    """The global generators, the GPU's, and those that the module or a callback holds."""
    own = {name: value for name, value in _attributes(trainer) if is_generator(value)}
    return RandomState(trainer.strategy.root_device, own)


def module_state(trainer: Any) -> dict[str, Any]:
    """What a state dict leaves out, or holds only for the first rank."""
    module, model = trainer.lightning_module, trainer.strategy.model
    return {
        "buffers": _smallest_buffers(module),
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


def _smallest_buffers(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Running statistics differ between ranks, and are small."""
    buffers = [(name, value) for name, value in module.named_buffers() if is_dense(value)]
    buffers.sort(key=lambda item: item[1].nbytes)
    totals = accumulate(value.nbytes for _, value in buffers)
    return dict(item for item, total in zip(buffers, totals, strict=True) if total <= _MOST_BUFFER_BYTES)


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
