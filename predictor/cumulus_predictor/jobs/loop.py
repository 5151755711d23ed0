"""A job, and the plain training loop that runs it."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from cumulus_predictor.plan import Plan

DTYPES = {"fp64": torch.float64, "fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
TORCH_OPTIMIZERS = ("adam", "adamw", "sgd", "sgd-momentum")
NO_CHECKPOINTING = "The library has no gradient checkpointing for this model, so it ran without."


@dataclass
class ModelJob:
    model: nn.Module
    forward: Callable[[], tuple[torch.Tensor, object]]
    """Returns the loss, and the outputs that came with it."""
    companions: list[nn.Module] = field(default_factory=list)
    """Other networks on the GPU."""
    optimizers: list[torch.optim.Optimizer] | None = None
    """The model's own, if it has any."""
    steps_itself: bool = False
    """`forward` also runs the backward pass and the optimizers."""
    notes: list[str] = field(default_factory=list)

    def trained(self) -> list[nn.Parameter]:
        return [p for module in (*self.companions, self.model) for p in module.parameters() if p.requires_grad]

    def free_gradients(self) -> None:
        for parameter in self.trained():
            parameter.grad = None


def autocast(plan: Plan, device: str) -> AbstractContextManager[Any]:
    dtype = DTYPES.get(plan.workload.autocast_dtype or "none")
    return torch.autocast(device, dtype) if dtype else nullcontext()


def optimizers_for(job: ModelJob, plan: Plan) -> list[torch.optim.Optimizer]:
    """Empty for an optimizer that is not PyTorch's own."""
    name, implementation = plan.workload.optimizer, plan.workload.optimizer_implementation or "foreach"
    if job.optimizers is not None or name not in TORCH_OPTIMIZERS:
        return job.optimizers or []
    options: dict[str, Any] = {"fused": True} if implementation == "fused" else {"foreach": implementation == "foreach"}
    if name.startswith("sgd"):
        return [torch.optim.SGD(job.trained(), lr=1e-6, momentum=0.9 * (name != "sgd"), **options)]
    return [(torch.optim.Adam if name == "adam" else torch.optim.AdamW)(job.trained(), lr=1e-6, **options)]


def phases(job: ModelJob, plan: Plan) -> Iterator[str]:
    """Run the plan's steps, yielding the name of each phase before it starts and "updated" after each update."""
    if job.steps_itself:
        for _ in plan.micro_batches:
            yield "forward"
            job.forward()
            yield from ("optimizer", "updated")
        return
    optimizers = optimizers_for(job, plan) if plan.training else []
    by_lightning = hasattr(job.model, "training_step")
    frees_gradients = "backward" if by_lightning and plan.frees_gradients else plan.frees_gradients
    outputs: object = None
    for micro_batches in plan.micro_batches:
        for micro_batch in range(micro_batches):
            if micro_batch == 0 and frees_gradients == "forward" and not plan.sharded:
                job.free_gradients()
            yield "forward"
            if plan.sharded:  # The rank's own timeline decides what becomes of each micro-batch's gradients.
                job.free_gradients()
            with torch.set_grad_enabled(plan.training):
                loss, outputs = job.forward()
            if plan.drops_outputs:
                outputs = None
            if plan.training:
                if micro_batch == 0 and frees_gradients == "backward":
                    job.free_gradients()
                yield "backward"
                loss.backward()
            del loss
            if not plan.keeps_outputs:
                outputs = None
        if plan.training:
            yield "optimizer"
            for optimizer in optimizers:
                optimizer.step()
            yield "updated"
    del outputs
