"""A training step on paper.

Each model is written as its forward pass, over tensors that have a size and no data. Every operation says what it
makes, what autograd saves for it and what its backward pass needs. Python's reference counting frees the tensors, as
it does in PyTorch, so a local variable that keeps a tensor alive there keeps it alive here.
"""

from cumulus_predictor.formula.passes import pass_of
from cumulus_predictor.formula.step import run_steps
from cumulus_predictor.memory.timeline import Timeline
from cumulus_predictor.plan import Plan


def knows(plan: Plan) -> bool:
    if plan.packing and plan.packing.spares_inner_layers:  # Only the real model has the names of its layers.
        return False
    return not plan.model.is_factory and plan.model.module("formula").forward_of(plan) is not None


def timeline(plan: Plan, *, abridged: bool = False) -> Timeline:
    """The allocations of a plan that the formula `knows`."""
    return run_steps(plan, pass_of(plan, plan.model.module("formula").forward_of(plan)), abridged=abridged)
