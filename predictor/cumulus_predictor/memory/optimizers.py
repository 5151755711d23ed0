"""The tensors that each optimizer keeps, and those that it makes during a step."""

from collections.abc import Sequence
from typing import NamedTuple

from cumulus_predictor.kinds.workload import Workload
from cumulus_predictor.memory.timeline import OPTIMIZER_SCRATCH, OPTIMIZER_STATE, Timeline
from cumulus_predictor.plan import Plan


class Matrix(NamedTuple):
    """A trained parameter."""

    rows: int
    columns: int
    itemsize: int
    embeds_tokens: bool = False


_MOMENTS = {"adam": 2, "adamw": 2, "lion": 1, "sgd-momentum": 1, "sgd": 0, "none": 0}

# bitsandbytes' defaults.
_SMALLEST_8BIT = 4096
_SMALLEST_PAGED = 100_000
_VALUES_PER_SCALE = 256


def create_state(timeline: Timeline, plan: Plan, parameters: Sequence[Matrix]) -> None:
    """What the first step adds for good."""
    name, spares_embeddings = plan.workload.optimizer or "none", plan.habits.spares_embeddings
    for rows, columns, itemsize, embeds_tokens in parameters:
        elements = rows * columns
        if name in _MOMENTS:
            state = [elements * itemsize] * _MOMENTS[name]
        elif name == "adafactor":
            state = [4 * rows, 4 * columns]  # The second moment, factored into row and column means.
        else:
            eight_bit = (
                name.endswith("8bit") and elements >= _SMALLEST_8BIT and not (embeds_tokens and spares_embeddings)
            )
            state = [elements * (1 if eight_bit else 4)] * 2
            if name.startswith("paged") and elements >= _SMALLEST_PAGED:
                timeline.paged_bytes += sum(state)
                state = []
            if eight_bit:
                state += [4 * elements // _VALUES_PER_SCALE] * 2
        for size in state:
            timeline.allocate(size, OPTIMIZER_STATE)


def update(timeline: Timeline, workload: Workload, parameters: Sequence[Matrix]) -> None:
    """The temporaries of one step. Fused kernels, bitsandbytes' among them, and SGD work in place."""
    name = workload.optimizer
    sizes = [rows * columns * itemsize for rows, columns, itemsize, _ in parameters]
    if name in ("adam", "adamw") and workload.optimizer_implementation == "foreach":
        timeline.pulse(OPTIMIZER_SCRATCH, *sizes)  # The root of every second moment, all at once.
    elif name in ("adam", "adamw") and workload.optimizer_implementation == "single":
        denominator: list[int] = []
        for size in sizes:
            root, quotient = timeline.allocate(size, OPTIMIZER_SCRATCH), timeline.allocate(size, OPTIMIZER_SCRATCH)
            timeline.free(root, *denominator)  # The previous one lives until its name is bound again.
            denominator = [quotient]
        timeline.free(*denominator)
    elif name == "lion":
        for size in sizes:
            timeline.pulse(OPTIMIZER_SCRATCH, size, size)  # A copy of the momentum, and its blend with the gradient.
    elif name == "adafactor":
        for rows, columns, itemsize, _ in parameters:
            # The squared gradient and the update, in fp32; for 16-bit weights also fp32 copies of gradient and weight.
            timeline.pulse(OPTIMIZER_SCRATCH, *[4 * rows * columns] * (2 if itemsize >= 4 else 4))
