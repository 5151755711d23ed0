"""What a rehearsal did not reach, and where it may be wrong, in words."""

import re
from collections.abc import Iterator
from pathlib import Path

from cumulus.units import format_duration, format_size
from cumulus_predictor.rehearsal.observation import Observation
from cumulus_predictor.rehearsal.request import RehearsalRequest

_MOST_PLACES_NAMED = 3
_LONG_RUN_STEPS = 10_000
_LATER = "What it does later, such as validation and saving, was not reached"


def is_complete(seen: Observation) -> bool:
    """Only the second step runs with the optimizer's state in place."""
    if seen.ending == "growing":
        return False
    return seen.ending == "end" or seen.steps >= 2 or (seen.ending == "settled" and not seen.means_to_train)


def short_path(file: str, folder: Path) -> str:
    """From the working folder, or from the package's name."""
    inside_package = re.sub(r".*/(site|dist)-packages/", "", file)
    return inside_package.removeprefix(f"{folder}/")


def caveats(seen: Observation, request: RehearsalRequest) -> Iterator[str]:
    yield from _reach(seen, request)
    if seen.overflowed and request.card:
        yield f"It runs out of memory on {request.card.name}. The figures are what it takes where it has room."
    if seen.ending != "end" and _LONG_RUN_STEPS * seen.kept_per_step_bytes > seen.allocated_bytes:
        yield f"Each step kept {format_size(seen.kept_per_step_bytes)} for good. If that goes on, no size will do."
    if seen.batches_vary:
        yield (
            f"Its batches vary in shape, and the largest may come after these {seen.steps} steps. The bound allows a "
            "quarter more for activations. To be sure, rehearse it with every sample padded to the longest."
        )
    if seen.guesses:
        places = ", ".join(short_path(place, request.working_folder) for place in seen.guesses[:_MOST_PLACES_NAMED])
        more = f" and {count} more" if (count := len(seen.guesses) - _MOST_PLACES_NAMED) > 0 else ""
        yield (
            f"It read values that were never computed, at {places}{more}. They were made up, so a branch or a shape "
            "that follows from them may differ in a real run."
        )
    if seen.convolution_bytes:
        yield "cuDNN's workspaces cannot be seen. The bound allows as much for them as the largest convolution holds."
    if seen.has_recurrent_layers:
        yield "Recurrent layers ran on PyTorch's own kernels. cuDNN's keep other tensors, and may take more."
    if seen.replaced_allocator:
        yield "It ran with PyTorch's own allocator instead of cudaMallocAsync, whose cache may differ."
    if seen.other_processes:
        yield f"{seen.other_processes + 1} processes used the GPU one after another, and this is the largest."
    if seen.others_bytes:
        yield "Other processes of the command share its GPU. What they held at the end is counted, but not their peaks."
    if seen.idle_optimizers and seen.steps >= 2 and seen.ending != "end":
        yield "One of its optimizers had not begun to step, so what that one trains may be missing."
    if seen.tried_to_push:
        yield "It tried to write to the Hugging Face Hub. Nothing was sent."


def _reach(seen: Observation, request: RehearsalRequest) -> Iterator[str]:
    steps = f"{seen.steps} optimizer step{'' if seen.steps == 1 else 's'}"
    if seen.ending == "time":
        stopped = f"The time limit of {format_duration(request.seconds)} stopped it after {steps}."
        yield f"{stopped} It may need {'more' if is_complete(seen) else 'far more'}: raise --time-limit."
    elif seen.ending == "growing":
        yield f"Its memory was still growing after {steps}, so it may need far more. {_LATER}."
    elif seen.ending != "end" and seen.steps:
        yield f"It was stopped after {steps}. {_LATER}; --steps takes it further."
    elif seen.ending != "end":
        yield "It was stopped before it had made an optimizer. If it trains later on, add --steps 4 to wait for that."
    elif seen.means_to_train and seen.steps < 2:
        yield f"It ended by itself after {steps}. A longer run holds the optimizer's state throughout, and needs more."
