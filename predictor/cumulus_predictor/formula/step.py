"""The training loop around a model's forward pass."""

from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import NamedTuple

from cumulus_predictor.formula.stacks import Expansion
from cumulus_predictor.formula.tape import Component, Tape, Tensor
from cumulus_predictor.memory import optimizers
from cumulus_predictor.memory.timeline import EMA, WORKSPACE, Timeline
from cumulus_predictor.plan import Plan

Forward = Callable[[Tape], tuple[Tensor, object]]
"""Runs a model once, and returns the loss and the other outputs."""


class SweepTraits(NamedTuple):
    length_varies: bool
    """Whether each size is a whole power of the length, as it is of the batch size."""
    branches: Hashable
    """The outcome of each test of those two numbers in the forward pass."""


def run_steps(plan: Plan, forward: Forward) -> Timeline:
    """Two steps, because only the second starts with the optimizer's state and the first one's leftovers."""
    tape = Tape(plan, _main_component(plan))
    timeline = tape.timeline
    outputs: object = None
    for step, micro_batches in enumerate(plan.micro_batches):
        for micro_batch in range(micro_batches):
            first = step == micro_batch == 0
            if micro_batch == 0 and plan.frees_gradients == "forward":
                tape.free_gradients()
            timeline.begin("forward")
            if plan.sharded:  # The rank's own timeline decides what becomes of each micro-batch's gradients.
                tape.free_gradients()
            if first:
                timeline.allocate(plan.workspace_bytes, WORKSPACE)
            tape.restart()
            loss, outputs = forward(tape)
            tape.cast_weights.clear()
            if plan.drops_outputs:
                outputs = None
            if plan.training:
                if micro_batch == 0 and plan.frees_gradients == "backward":
                    tape.free_gradients()
                timeline.begin("backward")
                if first:  # The backward pass runs on another thread, which gets a cuBLAS handle of its own.
                    timeline.allocate(plan.workspace_bytes, WORKSPACE)
                tape.backward(loss)
            del loss
            if not plan.keeps_outputs:
                outputs = None
        if plan.training:
            _optimize(tape, first=step == 0)
    del outputs
    return _finished(tape)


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


def _optimize(tape: Tape, first: bool) -> None:
    workload = tape.plan.workload
    tape.timeline.begin("optimizer")
    if first:
        optimizers.create_state(tape.timeline, tape.plan, tape.matrices)
    optimizers.update(tape.timeline, workload, tape.matrices)


def _finished(tape: Tape) -> Timeline:
    """The timeline of every block, with the loading of the model in front."""
    expansion, plan = Expansion(tape.timeline, tape.crossings), tape.plan
    timeline, loading = expansion.timeline, expansion.loading(tape.loading + tape.upcasting)
    trained_sizes = [rows * width * itemsize for rows, width, itemsize, _ in tape.matrices]
    if plan.workload.ema:
        loading += [timeline.number(size, EMA) for size in trained_sizes]
    shift = len(loading)
    return replace(
        timeline,
        events=loading + timeline.events,
        phases=[(0, "load")] + [(position + shift, phase) for position, phase in timeline.phases[1:]],
        visits=[(position + shift, unit) for position, unit in timeline.visits],
        notes=tuple(plan.targets.check(tape.linear_layers, tape.adapted_layers)),
        trained_elements=sum(matrix.rows * matrix.columns for matrix in tape.matrices),
        trained_bytes=sum(trained_sizes),
    )
