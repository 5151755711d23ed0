"""Giving a resumed DistributedDataParallel the gradient buckets that it had.

DDP sums gradients in buckets, and lays them out anew after its first step, in the order in which the gradients came.
With three ranks or more, a gradient's place in its bucket decides the order of the sum, and so its last bits.
"""

from functools import partial
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel


class BucketOrder:
    """Notes the order of the first backward pass, or imposes the order that an earlier attempt noted."""

    def __init__(self, model: Any) -> None:
        # With either option DDP keeps its first layout, or chooses one in a way that cannot be rehearsed.
        applies = isinstance(model, DistributedDataParallel) and not (
            model.find_unused_parameters or model.static_graph
        )
        self._model = model
        named = model.module.named_parameters() if applies else ()
        self._parameters = {
            name: value for name, value in named if value.requires_grad and name not in model.parameters_to_ignore
        }
        self.order: list[str] = []
        self._hooks = {
            name: value.register_post_accumulate_grad_hook(partial(self._arrived, name))
            for name, value in self._parameters.items()
        }

    def rehearse(self, order: list[str]) -> None:
        """Run a backward pass of zeros in that order, from which DDP lays out its buckets at the next forward pass."""
        if not order or set(order) != set(self._parameters):
            return
        self._model.reducer.prepare_for_backward([])
        for name in order:
            parameter = self._parameters[name]
            parameter.backward(parameter.new_zeros(()).expand_as(parameter))
        for parameter in self._parameters.values():
            parameter.grad = None

    def settle(self) -> None:
        """Drop the hooks that have done their work. A hook cannot remove itself while it runs."""
        if self._hooks and len(self.order) == len(self._hooks):
            self.close()

    def close(self) -> None:
        for hook in self._hooks.values():
            hook.remove()
        self._hooks = {}

    def _arrived(self, name: str, _: torch.Tensor) -> None:
        if name not in self.order:
            self.order.append(name)
