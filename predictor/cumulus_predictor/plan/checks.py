"""Refuses workloads whose fields are each valid, but do not suit each other or the model."""

from typing import Any

from cumulus.errors import InputError
from cumulus_predictor.kinds.model import Model
from cumulus_predictor.kinds.workload import Workload
from cumulus_predictor.plan.notes import rehearsal_command

_MOST_LAYERS = 1024
_CAN_OFFLOAD = {"optimizer": ("zero1", "zero2", "zero3"), "parameters": ("fsdp", "fsdp2", "zero3")}


def check(workload: Workload, model: Model) -> None:
    for config in model.configs:
        _check_depth(config)
    if workload.quantization != "none" and workload.mode == "training" and not workload.lora_rank:
        problem = "freezes the weights, which leaves nothing to train"
        raise InputError("quantization", workload.quantization, problem, "Add a lora_rank, or set mode to inference.")
    if workload.objective == "grpo":
        problem = "generates text as it trains, so only a rehearsal can size it"
        raise InputError("objective", "grpo", problem, f"Run {rehearsal_command(workload)}.")
    for name, usual in (("objective", "sft"), ("liger", False)):
        if getattr(workload, name) != usual and workload.head != "causal-lm":
            problem = f"is modelled only for causal language models, which {model.name} is not"
            raise InputError(name, getattr(workload, name), problem, f"Run {rehearsal_command(workload)}.")
    if workload.loss in ("fused", "tiled") and workload.head != "causal-lm":
        raise InputError("loss", workload.loss, "is for causal language models", "Set loss to standard.")
    if workload.images and not (workload.head == "causal-lm" and model.config.get("vision_config")):
        problem = f"are for a vision-language model, which {model.name} is not"
        raise InputError("images", workload.images, problem, "Leave them out.")
    if workload.offload != "none" and workload.sharding not in (able := _CAN_OFFLOAD[workload.offload]):
        problem = f"does not exist with sharding {workload.sharding or 'none'}"
        raise InputError("offload", workload.offload, problem, f"Set sharding to one of: {', '.join(able)}.")
    if workload.mode == "serving":
        _check_serving(workload, model)
    smallest = model.smallest_image
    if workload.image_shape and isinstance(smallest, int) and min(workload.image_shape) < smallest:
        raise InputError("image_size", workload.image_size, "is less than one patch", f"Use {smallest} or more.")


def _check_serving(workload: Workload, model: Model) -> None:
    if workload.head != "causal-lm":
        problem = f"is for causal language models, which {model.name} is not"
        raise InputError("mode", "serving", problem, "Set mode to inference.")
    if workload.sharding not in (None, "none"):
        problem = "does not apply to serving, which splits each layer over the GPUs"
        raise InputError("sharding", workload.sharding, problem, "Leave it out, and set only gpu_count.")


def _check_depth(config: dict[str, Any]) -> None:
    """The time that an estimate takes grows with the number of layers."""
    for key, value in config.items():
        if isinstance(value, dict):
            _check_depth(value)
        elif "layer" in key and "size" not in key and "dim" not in key:
            counts = value if isinstance(value, list) else [value]
            if any(isinstance(count, int | float) and count > _MOST_LAYERS for count in counts):
                raise InputError(key, value, "is out of range", f"Use at most {_MOST_LAYERS:,} layers.")
