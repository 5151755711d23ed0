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
    caches_casts: bool = True
    """Autocast keeps its 16-bit copies of the weights until the forward pass ends."""
    defers_reduction: bool = False
    """It accumulates under `no_sync`, so FSDP keeps whole gradients until the last micro-batch."""
    upcasts_shards: bool = False
    """In mixed precision it casts FSDP's trained shards up to fp32, as Accelerate does."""
    shards_adapters_apart: bool = False
    """Under the first FSDP each LoRA layer is a unit of its own, by PEFT's policy."""
    shards_ends_apart: bool = False
    """Under FSDP2 its embeddings and its head are units of their own."""


_TRAINERS = {
    "plain": Habits(),
    "transformers": Habits(
        drops_outputs=True,
        fuses_optimizer=True,
        spares_embeddings=True,
        defers_reduction=True,
        upcasts_shards=True,
        shards_adapters_apart=True,
        shards_ends_apart=True,
    ),
    "lightning": Habits(drops_outputs=True, late_zero_grad=True, caches_casts=False, defers_reduction=True),
}


def habits_of(given: Workload, model: Model) -> Habits:
    """Those of its `trainer`, except where a setting says otherwise."""
    usual = _TRAINERS[given.trainer or likely_trainer(given, model)]
    drops = usual.drops_outputs and not given.keeps_outputs if given.drops_outputs is None else given.drops_outputs
    habits = replace(usual, drops_outputs=drops, late_zero_grad=usual.late_zero_grad or given.late_zero_grad)
    # Stored workloads name no trainer. Among them only the transformers one drops outputs and frees gradients early.
    return habits if given.trainer else replace(habits, spares_embeddings=drops and not habits.late_zero_grad)


def likely_trainer(given: Workload, model: Model) -> str:
    """Few people shard a model, set flash attention up or train on preferences in a loop of their own."""
    is_elaborate = given.sharding not in (None, "none") or given.attention == "flash" or given.objective != "sft"
    if not (is_elaborate and model.often_has_trainer and given.mode == "training"):
        return "plain"
    return "lightning" if given.late_zero_grad else "transformers"
