"""What the trees may look at: settings and computed shares, never a name of a model or of a source."""

import math

from cumulus_predictor.memory.footprint import Footprint
from cumulus_predictor.memory.timeline import ACTIVATIONS, BACKWARD_SCRATCH, LOGITS
from cumulus_predictor.plan import Plan

QUANTITIES = ("allocated", "reserved", "device")

_SETTINGS = (
    *("diffusion", "traced", "training", "lora", "quantized", "checkpointing", "autocast", "eager", "sharded"),
    *("data_parallel", "variable_length", "accumulation", "chunked_loss", "capability", "log_weights"),
)
_SIZES = ("log_bytes", "activation_share", "cache_share", "context_share")
FEATURES = (*_SETTINGS, *_SIZES)


def features(plan: Plan, footprint: Footprint) -> dict[str, list[float]]:
    """One row for each quantity.

    The row for allocated bytes leaves out all that depends on batch and length. Its correction is then the same
    for every batch size, so the estimate cannot fall as the batch grows.
    """
    workload, breakdown = plan.workload, footprint.peak.breakdown
    settings = [
        plan.model.is_diffusion,
        footprint.method == "trace",
        plan.training,
        plan.lora_rank > 0,
        plan.quantization != "none",
        workload.gradient_checkpointing,
        plan.autocast_size > 0,
        plan.attention == "eager",
        plan.sharded,
        workload.sharding == "ddp",
        workload.variable_length,
        workload.gradient_accumulation > 1,
        plan.loss == "chunked",
        plan.gpu.capability[0],
        round(math.log2(1 + breakdown.get("weights", 0))),
    ]
    transient = sum(breakdown.get(kind, 0) for kind in (ACTIVATIONS, LOGITS, BACKWARD_SCRATCH))
    sizes = [
        math.log2(footprint.reserved_bytes),
        transient / footprint.allocated_bytes,
        1 - footprint.allocated_bytes / footprint.reserved_bytes,
        footprint.context_bytes / footprint.device_bytes,
    ]
    return {name: [*settings, *([0.0] * len(sizes) if name == "allocated" else sizes)] for name in QUANTITIES}


def computed_bytes(footprint: Footprint) -> dict[str, int]:
    return dict(
        zip(QUANTITIES, (footprint.allocated_bytes, footprint.reserved_bytes, footprint.device_bytes), strict=True)
    )
