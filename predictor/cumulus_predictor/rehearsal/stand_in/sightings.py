"""What the kernels notice in passing, for the probe to report."""

from collections.abc import Callable
from dataclasses import dataclass, field


@dataclass
class Sightings:
    guesses: dict[str, None] = field(default_factory=dict)
    """Where the script read an integer, a truth value or a shape that rests on values which were never computed."""
    batch_shapes: set[tuple[int, ...]] = field(default_factory=set)
    """The shapes that were copied to the GPU since the probe last looked."""
    convolution_bytes: int = 0
    """The tensors of the largest convolution."""
    has_recurrent_layers: bool = False
    on_layer: Callable[[], None] = lambda: None
    """Called before each matrix product, convolution and look-up of embeddings."""


seen = Sightings()
