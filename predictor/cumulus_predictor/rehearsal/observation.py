"""What the probe saw of one process on the stand-in GPU. These are the raw figures, before anything is learned."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

from cumulus_predictor.memory.timeline import Timeline

Place = tuple[str, int]
Ending = Literal["settled", "growing", "steps", "time", "end"]


@dataclass(frozen=True, kw_only=True)
class Observation:
    ending: Ending
    steps: int
    backward_passes: int
    means_to_train: bool
    """Whether it made an optimizer or ran a backward pass."""
    allocated_bytes: int
    reserved_bytes: int
    paged_bytes: int
    overflowed: bool
    """Whether the chosen card would have run out of memory."""
    uses_nccl: bool
    peak_phase: str
    batches_vary: bool
    kept_per_step_bytes: int
    """How much more was live after each of the last steps than after the one before."""
    guesses: list[str]
    convolution_bytes: int
    has_recurrent_layers: bool
    replaced_allocator: bool
    torch_version: str
    history: dict[str, Any]
    """See `stand_in.history.condense`. A long run keeps only its last 200,000 allocations or so."""
    others_bytes: int = 0
    """What the command's other processes held on the same GPU when this one reported."""
    idle_optimizers: int = 0
    """How many had not made their second step."""
    other_processes: int = 0
    """How many more used the GPU and ended, each with a lower peak."""
    tried_to_push: bool = False

    @cached_property
    def timeline(self) -> Timeline:
        history = self.history
        return Timeline(
            events=history["events"],
            sizes=[0, *history["sizes"]],
            kinds=["", *history["uses"]],
            phases=[(position, phase) for position, phase in history["phases"]],
            streams={number: stream for number, stream in enumerate(history["streams"], start=1) if stream},
        )

    def origin(self, block: int) -> tuple[Place | None, Place | None]:
        """The user's line that asked for that block of the timeline, and the library's line that did so for it."""
        user, library = self.history["places"][self.history["origins"][block - 1]]
        return user and tuple(user), library and tuple(library)
