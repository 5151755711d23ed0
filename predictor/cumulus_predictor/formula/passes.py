"""One micro-batch through a model, forward and backward. A training loop only repeats it."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import NamedTuple

from cumulus_predictor.formula.stacks import Expansion
from cumulus_predictor.formula.tape import Component, Tape, Tensor
from cumulus_predictor.memory.optimizers import Matrix
from cumulus_predictor.memory.timeline import Timeline
from cumulus_predictor.plan import Plan

Forward = Callable[[Tape], tuple[Tensor, object]]
"""Runs a model once, and returns the loss and the other outputs."""

_LOOP_SETTINGS = ("optimizer", "optimizer_implementation", "gradient_accumulation", "keeps_gradients", "ema")
"""A pass is the same whatever these are."""
_MOST_KEPT = 12

_recent: dict[Hashable, "RecordedPass"] = {}


class SweepTraits(NamedTuple):
    length_varies: bool
    """Whether each size is a whole power of the length, as it is of the batch size."""
    branches: Hashable
    """The outcome of each test of those two numbers in the forward pass."""


@dataclass(frozen=True)
class RecordedPass:
    """In `timeline` each gradient is freed as soon as it is complete, as when it is added to an earlier one."""

    timeline: Timeline
    loading: list[int]
    """The events that bring the weights to the GPU."""
    forward_end: int
    backward_end: int
    """Positions among the events. Those after the second free the model's outputs."""
    matrices: list[Matrix]
    notes: tuple[str, ...]


def pass_of(plan: Plan, forward: Forward) -> RecordedPass:
    """The latest few are kept, because a search for remedies comes back to each with another loop."""
    settings = tuple(value for name, value in vars(plan.workload).items() if name not in ("config", *_LOOP_SETTINGS))
    key = settings, plan.model.as_text, plan.targets.assumed, plan.batch_size, plan.sequence_length
    _recent[key] = recorded = _recent.pop(key, None) or record_pass(plan, forward)
    if len(_recent) > _MOST_KEPT:
        del _recent[next(iter(_recent))]
    return recorded


def record_pass(plan: Plan, forward: Forward) -> RecordedPass:
    tape = Tape(plan, _main_component(plan))
    loss, outputs = forward(tape)
    tape.cast_weights.clear()
    if plan.drops_outputs:
        outputs = None
    tape.timeline.begin("backward")
    if plan.training:
        tape.backward(loss)
    del loss
    tape.timeline.begin("optimizer")
    del outputs
    expansion = Expansion(tape.timeline, tape.crossings)
    _, forward_end, backward_end = (position for position, _ in expansion.timeline.phases)
    loading = expansion.loading(tape.loading + tape.upcasting)
    notes = tuple(plan.targets.check(tape.linear_layers, tape.adapted_layers))
    return RecordedPass(expansion.timeline, loading, forward_end, backward_end, tape.matrices, notes)


def _main_component(plan: Plan) -> Component:
    return Component(
        itemsize=plan.weight_size,
        trained=plan.training and not plan.lora_rank,
        adapted=bool(plan.lora_rank),
        quantized=plan.quantization != "none" or plan.upcasts,
        checkpointed=plan.training and plan.workload.gradient_checkpointing,
        sharded=True,
        dropout=plan.training,
    )
