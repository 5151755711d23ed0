"""The values that are assumed where a workload leaves a field open."""

from typing import Any

from cumulus_predictor.kinds.model import Model
from cumulus_predictor.kinds.workload import Workload
from cumulus_predictor.plan.habits import Habits
from cumulus_predictor.plan.versions import Version

_CONFIG_DTYPES = {"bfloat16": "bf16", "float16": "fp16"}
_USUAL_IMAGE_SIDE = 1024


def usual_values(given: Workload, model: Model, habits: Habits, torch: Version) -> dict[str, Any]:
    """The libraries' defaults, for the fields that matter to this job."""
    config = model.config
    quantized = given.quantization != "none"
    stored = _CONFIG_DTYPES.get(str(model.config_value("dtype", "torch_dtype")))
    needs_16_bits = quantized or (given.attention == "flash" and given.autocast_dtype in (None, "none"))
    mixed = given.autocast_dtype not in (None, "none") and not given.lora_rank
    usual: dict[str, Any] = {
        "batch_size": 1,
        "weights_dtype": "fp32" if mixed else stored or ("bf16" if needs_16_bits else "fp32"),
        "attention": "eager" if config.get("model_type") == "gemma2" else "sdpa",  # SDPA cannot cap scores.
    }
    usual |= model.usual_values()
    vision = config.get("vision_config")
    if vision and (given.head or usual.get("head")) == "causal-lm" and (given.images or given.image_size):
        side = vision.get("image_size")
        usual |= {"images": 1, "image_size": side if isinstance(side, int) else _USUAL_IMAGE_SIDE}
    if given.mode == "serving":  # vLLM has its own attention, and narrows a checkpoint that is in fp32.
        del usual["attention"]
        usual["weights_dtype"] = stored or "bf16"
    if given.gpu_count > 1:
        usual["sharding"] = "ddp" if given.mode == "training" else "none"
    if given.lora_rank:
        usual["lora_targets"] = model.usual_lora_targets
        flattened = quantized and given.sharding in ("fsdp", "fsdp2", "zero3")
        usual["adapter_dtype"] = (given.weights_dtype or usual["weights_dtype"]) if flattened else "fp32"
    return usual | _usual_for_training(given, model, habits, torch) if given.mode == "training" else usual


def _usual_for_training(given: Workload, model: Model, habits: Habits, torch: Version) -> dict[str, Any]:
    usual: dict[str, Any] = {"optimizer": "adamw"}
    if model.often_has_trainer:
        usual["drops_outputs"] = habits.drops_outputs
    if given.optimizer in (None, "adam", "adamw"):
        # DeepSpeed fuses it, as the transformers Trainer does from torch 2.8. Without a version, foreach is safer.
        trainer_fuses = habits.fuses_optimizer and given.torch_version and torch >= (2, 8)
        fused = (given.sharding or "").startswith("zero") or trainer_fuses
        usual["optimizer_implementation"] = "fused" if fused else "foreach" if torch >= (2, 0) else "single"
    if given.objective == "dpo" and not given.lora_rank:
        usual["reference_model"] = "resident"
    if given.quantization != "none":
        usual["kbit_upcast"] = model.follows_transformers
    return usual
