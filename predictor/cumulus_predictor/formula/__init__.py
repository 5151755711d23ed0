"""A training step on paper.

Each model is written as its forward pass, over tensors that have a size and no data. Every operation says what it
makes, what autograd saves for it and what its backward pass needs. Python's reference counting frees the tensors, as
it does in PyTorch, so a local variable that keeps a tensor alive there keeps it alive here.
"""

from functools import partial

from cumulus_predictor.formula import diffusion, transformer
from cumulus_predictor.formula.shapes import read_shape
from cumulus_predictor.formula.step import run_steps
from cumulus_predictor.memory.timeline import Timeline
from cumulus_predictor.plan import Plan


def knows(plan: Plan) -> bool:
    if plan.model.is_diffusion:
        return diffusion.knows(plan.model, plan.workload.text_encoder, plan.workload.vae)
    return read_shape(plan.model.config) is not None


def timeline(plan: Plan) -> Timeline:
    """The allocations of a plan that the formula `knows`."""
    if shape := read_shape(plan.model.config):
        return run_steps(plan, partial(transformer.forward, shape=shape))
    return run_steps(plan, partial(diffusion.forward, model=plan.model))
