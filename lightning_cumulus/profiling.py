"""What only the trainer knows of the workload that a fit's memory profile is of."""

from typing import Any

from torch.nn.parallel import DistributedDataParallel

from cumulus.runs.attempt import Attempt
from cumulus.vram.description import Batches, describe_workload
from cumulus.vram.watch import MemoryWatch

_AUTOCAST_DTYPES = {"16-mixed": "fp16", "bf16-mixed": "bf16"}


def watch_memory(trainer: Any, attempt: Attempt, rank: int, *, has_workload: bool) -> MemoryWatch | None:
    """Only a fit on a GPU has a profile."""
    device = trainer.strategy.root_device
    if device.type != "cuda":
        return None
    return MemoryWatch(
        attempt, rank, device, lambda batches: infer_workload(trainer, batches) if has_workload else None
    )


def infer_workload(trainer: Any, batches: Batches) -> dict[str, Any]:
    counts = {"gpu_count": trainer.world_size, "gradient_accumulation": trainer.accumulate_grad_batches}
    return describe_workload(
        trainer.lightning_module,
        trainer.optimizers,
        batches,
        is_ddp=isinstance(trainer.strategy.model, DistributedDataParallel),
        autocast_dtype=_AUTOCAST_DTYPES.get(trainer.precision, "none"),
        drops_outputs=True,
        late_zero_grad=trainer.lightning_module.automatic_optimization,
        ema=any("WeightAveraging" in kind.__name__ for item in trainer.callbacks for kind in type(item).__mro__),
        **{name: count for name, count in counts.items() if count > 1},
    )
