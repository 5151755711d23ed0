"""What a training loop does that shows in its memory. This is the one place that knows the trainers."""

from dataclasses import dataclass, replace

from cumulus_predictor.kinds.model import Model
from cumulus_predictor.kinds.workload import Workload


@dataclass(frozen=True)
class Habits:
    drops_outputs: bool = False
    """Its step returns only the loss."""
    late_zero_grad: bool = False
    fuses_optimizer: bool = False
    """From torch 2.8."""
    spares_embeddings: bool = False
    """Its 8-bit optimizers keep the embeddings' state in 32 bits."""


_TRAINERS = {
    "plain": Habits(),
    "transformers": Habits(drops_outputs=True, fuses_optimizer=True, spares_embeddings=True),
    "lightning": Habits(drops_outputs=True, late_zero_grad=True),
}


def habits_of(given: Workload, model: Model) -> Habits:
    """Those of its `trainer`, except where a setting says otherwise."""
    usual = _TRAINERS[given.trainer or _likely_trainer(given, model)]
    drops = usual.drops_outputs and not given.keeps_outputs if given.drops_outputs is None else given.drops_outputs
    habits = replace(usual, drops_outputs=drops, late_zero_grad=usual.late_zero_grad or given.late_zero_grad)
    # Stored workloads name no trainer. Among them only the transformers one drops outputs and frees gradients early.
    return habits if given.trainer else replace(habits, spares_embeddings=drops and not habits.late_zero_grad)


def _likely_trainer(given: Workload, model: Model) -> str:
    """Few people shard a model, or set flash attention up, in a loop of their own."""
    is_elaborate = given.sharding not in (None, "none") or given.attention == "flash"
    if not (is_elaborate and model.often_has_trainer and given.mode == "training"):
        return "plain"
    return "lightning" if given.late_zero_grad else "transformers"
