"""The values that are assumed where a workload leaves a field open."""

from typing import Any

from cumulus.workload import Workload
from cumulus_predictor.catalogue.models import Model
from cumulus_predictor.plan.versions import Version

_USUAL_LENGTH = 2048
_CONFIG_DTYPES = {"bfloat16": "bf16", "float16": "fp16"}
_HEAD_SUFFIXES = {
    "MaskedLM": "masked-lm",
    "PreTraining": "masked-lm",
    "Classification": "classification",
    "CausalLM": "causal-lm",
    "LMHeadModel": "causal-lm",
    "QuestionAnswering": "classification",
    **dict.fromkeys(("Model", "CTC", "Detection", "Segmentation"), "none"),
}
_ENCODERS = ("bert", "roberta", "xlm-roberta", "camembert", "distilbert")
_TWO_TOWERS = ("clip", "siglip")

# Side in pixels and text tokens, as in each model's own training script.
_DIFFUSION_DEFAULTS = {"SD3Transformer2DModel": (1024, 154), "CogVideoXTransformer3DModel": ("480x720", 226)}


def usual_values(given: Workload, model: Model, torch: Version) -> dict[str, Any]:
    """The libraries' defaults, for the fields that matter to this job."""
    config = model.config
    quantized = given.quantization != "none"
    stored = _CONFIG_DTYPES.get(str(config.get("dtype") or config.get("torch_dtype")))
    needs_16_bits = quantized or (given.attention == "flash" and given.autocast_dtype in (None, "none"))
    mixed = given.autocast_dtype not in (None, "none") and not given.lora_rank
    usual: dict[str, Any] = {
        "batch_size": 1,
        "weights_dtype": "fp32" if mixed else stored or ("bf16" if needs_16_bits else "fp32"),
        "attention": "eager" if config.get("model_type") == "gemma2" else "sdpa",  # SDPA cannot cap scores.
    }
    if not model.is_factory:
        usual |= _usual_for_diffusion(model) if model.is_diffusion else _usual_for_transformer(config)
    if given.gpu_count > 1:
        usual["sharding"] = "ddp" if given.mode == "training" else "none"
    if given.lora_rank:
        usual["lora_targets"] = ("to_k", "to_out.0", "to_q", "to_v") if model.is_diffusion else ("q_proj", "v_proj")
        flattened = quantized and given.sharding in ("fsdp", "zero3")
        usual["adapter_dtype"] = (given.weights_dtype or usual["weights_dtype"]) if flattened else "fp32"
    return usual | _usual_for_training(given, model, torch) if given.mode == "training" else usual


def _usual_for_training(given: Workload, model: Model, torch: Version) -> dict[str, Any]:
    usual: dict[str, Any] = {"optimizer": "adamw"}
    by_trainer = False
    if not model.is_diffusion and not model.is_factory:
        # These settings usually come with a trainer, whose step returns only the loss.
        by_trainer = given.sharding not in (None, "none") or given.attention == "flash"
        usual["drops_outputs"] = by_trainer and not given.keeps_outputs
    if given.optimizer in (None, "adam", "adamw"):
        # DeepSpeed fuses it, as the transformers Trainer does from torch 2.8. Without a version, foreach is safer.
        trainer_fuses = by_trainer and not given.late_zero_grad and given.torch_version and torch >= (2, 8)
        fused = (given.sharding or "").startswith("zero") or trainer_fuses
        usual["optimizer_implementation"] = "fused" if fused else "foreach" if torch >= (2, 0) else "single"
    if given.quantization != "none":
        usual["kbit_upcast"] = not model.is_diffusion
    return usual


def _usual_for_diffusion(model: Model) -> dict[str, Any]:
    image_size, text_tokens = _DIFFUSION_DEFAULTS.get(model.architecture, (1024, 512))
    if "UNet" in model.architecture:
        side = model.config.get("sample_size")
        image_size, text_tokens = (side if isinstance(side, int) else 64) * model.compression[1], 77
    usual = {
        "image_size": image_size,
        "sequence_length": text_tokens,
        "text_encoder": "resident" if model.text_encoders else "cached",
        "vae": "resident" if model.vae else "cached",
    }
    if not model.is_video:
        return usual
    frames = model.config.get("num_frames") or model.config.get("video_length")
    return {**usual, "frames": frames or (16 if model.compression[0] == 1 else 49)}


def _usual_for_transformer(config: dict[str, Any]) -> dict[str, Any]:
    family = str(config["model_type"])
    classes = config.get("architectures")
    class_name = str(classes[0]) if isinstance(classes, list) and classes else ""
    head = next((head for suffix, head in _HEAD_SUFFIXES.items() if class_name.endswith(suffix)), None)
    vision = config.get("vision_config") or {}
    if family in _TWO_TOWERS or (head == "none" and vision):
        text_length = config.get("text_config", {}).get("max_position_embeddings", 77)
        return {"head": "none", "image_size": vision.get("image_size", 224), "sequence_length": min(text_length, 77)}
    if "vocab_size" not in config and ("image_size" in config or "num_channels" in config or family == "vit"):
        return {"head": head or "classification", "image_size": config.get("image_size") or 224}
    if config.get("is_encoder_decoder") or family in ("t5", "mt5", "bart", "whisper"):
        head = head or "seq2seq"
    longest = config.get("max_position_embeddings") or config.get("n_positions")
    length = min(longest if isinstance(longest, int) else _USUAL_LENGTH, _USUAL_LENGTH)
    if family in (*_ENCODERS, "t5"):
        length = min(length, 512)
    return {"head": head or ("masked-lm" if family in _ENCODERS else "causal-lm"), "sequence_length": length}
