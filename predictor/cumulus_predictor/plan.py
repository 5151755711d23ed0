"""A workload with every gap filled, and what follows from its library versions and its GPU."""

import re
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from cumulus.errors import InputError, suggest
from cumulus.workload import DTYPE_BYTES, Workload
from cumulus_predictor.catalogue.gpus import Gpu, find_gpu
from cumulus_predictor.catalogue.models import Model, load_model

Version = tuple[int, int]

_CURRENT: Version = (99, 0)
_UNNAMED_GPU = Gpu("unnamed", 0, (8, 0))
_USUAL_LENGTH = 2048
_MOST_LAYERS = 1024

# The transformers release that was current for each torch release, for records that name only torch.
_CONTEMPORARY = {0: 28, 1: 36, 2: 40, 3: 42, 4: 45, 5: 47, 6: 50, 7: 53, 8: 56, 9: 57}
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

# Each role under the names that the model families give it, so that "q_proj" also finds a fused projection.
_ATTENTION_INPUTS = ("qkv_proj", "query_key_value", "c_attn", "Wqkv", "qkv")
_SAME_LAYER = {
    "q_proj": ("query", "query_proj", "q", "q_lin", "to_q", *_ATTENTION_INPUTS),
    "k_proj": ("key", "key_proj", "k", "k_lin", "to_k", *_ATTENTION_INPUTS),
    "v_proj": ("value", "value_proj", "v", "v_lin", "to_v", *_ATTENTION_INPUTS),
    "o_proj": ("out_proj", "dense", "o", "out_lin", "to_out.0"),
    # A diffusion job's targets reach its trained text encoders too.
    **{f"to_{letter}": (f"{letter}_proj",) for letter in "qkv"},
    "to_out.0": ("out_proj",),
    "gate_proj": ("gate_up_proj",),
    "up_proj": ("gate_up_proj", "fc1", "dense_h_to_4h", "c_fc"),
    "down_proj": ("fc2", "dense_4h_to_h"),
    "mlp": ("gate_proj", "up_proj", "down_proj", "gate_up_proj", "fc1", "fc2", "dense_h_to_4h", "dense_4h_to_h"),
}


class Plan:
    """What the formula and the trace work from. `assumed` holds the values that the workload left open."""

    def __init__(self, given: Workload, model: Model | None = None) -> None:
        self.model = model or load_model(given)
        self.gpu = (find_gpu(given.gpu) if given.gpu else None) or _UNNAMED_GPU
        self.torch = _version("torch_version", given.torch_version)
        self.transformers = _transformers_version(given, self.torch)
        usual = _usual_values(given, self.model, self.torch)
        self.assumed = {name: value for name, value in usual.items() if getattr(given, name) is None}
        self.workload = workload = replace(given, **self.assumed)
        _check(workload, self.model)

        self.training = workload.mode == "training"
        self.head = workload.head or "none"
        self.loss = workload.loss
        self.attention = workload.attention
        self.quantization = workload.quantization
        self.batch_size = workload.batch_size or 1
        self.sequence_length = workload.sequence_length or 1
        self.decoder_length = workload.decoder_length or self.sequence_length
        self.image_shape = workload.image_shape or (0, 0)
        self.batched = self.batch_size > 1
        self.padded = workload.variable_length and self.batched
        self.drops_outputs = bool(workload.drops_outputs)
        self.keeps_outputs = workload.keeps_outputs
        self.frees_gradients = (
            None if workload.keeps_gradients else "backward" if workload.late_zero_grad else "forward"
        )
        """The phase before which the last step's gradients go."""
        self.sharded = workload.sharding not in (None, "none", "ddp")
        self.shards_weights = workload.sharding in ("fsdp", "zero3")
        self.upcasts = bool(workload.kbit_upcast) and not self.shards_weights
        """Sharding flattens a block into one tensor of one type, so trainers skip the k-bit preparation there."""
        self.lora_rank = workload.lora_rank or 0
        self.lora_dropout = bool(workload.lora_dropout)
        self.lora_targets = workload.lora_targets or ()
        self._adapted = {*self.lora_targets, *(name for key in self.lora_targets for name in _SAME_LAYER.get(key, ()))}
        self._adapts: dict[str, bool] = {}

        weights, autocast = workload.weights_dtype or "fp32", workload.autocast_dtype or "none"
        self.compute_dtype = weights if autocast == "none" else autocast
        self.computes_in_fp16 = self.compute_dtype == "fp16"
        self.narrowed = weights == "fp32" and autocast != "none" and self.sharded
        """In mixed precision, FSDP and ZeRO run the model in 16 bits, and keep only their shards in fp32."""
        self.weights_dtype = autocast if self.narrowed else weights
        self.weight_size = DTYPE_BYTES[self.weights_dtype]
        self.autocast_size = DTYPE_BYTES.get(autocast, 0)
        self.adapter_size = DTYPE_BYTES[workload.adapter_dtype or "fp32"]
        self.frozen_size = DTYPE_BYTES[self.compute_dtype]
        """Text encoders and the VAE are cast to the type that the denoiser computes in."""
        overflows = self.computes_in_fp16 and (self.model.vae or {}).get("force_upcast")
        self.vae_size = 4 if overflows else self.frozen_size

        self.workspace_bytes = self.gpu.workspace_bytes
        self.groups_keys = self.transformers >= (4, 54) and self.gpu.capability >= (8, 0)
        """Whether SDPA gets grouped keys as they are. Older cards have no kernel for that, so they must be repeated."""
        self.cache_copies = self.transformers >= (4, 56)
        self.reentrant = self.transformers < (5, 0) and not self.model.is_diffusion
        self.quantized_saves_input = self.torch < (2, 3)
        """The bitsandbytes of that time did, though no gradient needs it."""
        self.pins_block_inputs = self.reentrant and workload.sharding == "fsdp" and bool(self.lora_rank)
        """FSDP's hooks on a frozen block hold its recomputed input, and that one's gradient, until backward ends."""

    @property
    def notes(self) -> list[str]:
        workload, model, notes = self.workload, self.model, []
        if workload.gpu and self.gpu is _UNNAMED_GPU:
            notes.append(f"GPU {workload.gpu!r} is not in the catalogue, so an A100's overheads are assumed.")
        if model.sketched:
            sizes = ", ".join(f"{key}={value}" for key, value in model.config.items())
            notes.append(f"The hints were filled out to: {sizes}.")
        if model.config.get("quantization_config") and self.quantization == "none":
            notes.append("The config's quantization_config is not read. Set quantization to count packed weights.")
        for role, present in (("text_encoder", model.text_encoders), ("vae", model.vae)):
            if model.is_diffusion and getattr(workload, role) != "cached" and not present:
                notes.append(f"The model has no config for its {role}, so that is not counted.")
        return notes

    @property
    def micro_batches(self) -> tuple[int, ...]:
        """For each step to follow. From the second micro-batch on, gradients are there during the forward pass."""
        if not self.training:
            return (1,)
        return (1, 2) if self.workload.gradient_accumulation > 1 else (1, 1)

    @property
    def latent_shape(self) -> tuple[int, int, int]:
        """Frames, height and width after the VAE."""
        frames, pixels = self.model.compression
        height, width = self.image_shape
        return 1 + ((self.workload.frames or 1) - 1) // frames, height // pixels, width // pixels

    def mask_size(self, itemsize: int) -> int:
        """Bytes per element of the mask for SDPA, which newer releases build as booleans."""
        return 1 if self.transformers >= (4, 53) else itemsize

    def adapts(self, layer: str, head: bool = False) -> bool:
        """Whether LoRA targets the linear layer of this name."""
        if "all-linear" in self._adapted and not head:
            return True
        if layer not in self._adapts:
            self._adapts[layer] = any(_is_named(layer, name) for name in self._adapted)
        return self._adapts[layer]

    def check_targets(self, layers: Collection[str], adapted: Collection[str]) -> list[str]:
        """As in PEFT, it is an error only if no target names one of the linear `layers`. The others get a note."""
        if not self.lora_rank:
            return []
        names = {layer.rpartition(".")[2] if layer.count(".") > 2 else layer for layer in layers}
        if not adapted:
            fix = suggest(self.lora_targets[0], names)
            raise InputError("lora_targets", " ".join(self.lora_targets), "name no layer of this model", fix)
        return [
            f"LoRA target {target!r} names no linear layer, so it is not counted. {suggest(target, names)}"
            for target in (() if "lora_targets" in self.assumed else self.lora_targets)
            if target != "all-linear"
            and not any(_is_named(layer, name) for name in (target, *_SAME_LAYER.get(target, ())) for layer in adapted)
        ]


def _is_named(layer: str, name: str) -> bool:
    return f".{layer}".endswith(f".{name}") or name.endswith(f".{layer}")


def _version(name: str, text: str | None) -> Version:
    if text is None:
        return _CURRENT
    if match := re.match(r"v?(\d{1,3})(?:[.,](\d{1,3}))?", text):
        return int(match[1]), int(match[2] or 0)
    raise InputError(name, text, "is not a version", "Write it like '2.5.1'.")


def _transformers_version(workload: Workload, torch: Version) -> Version:
    if workload.transformers_version or torch >= (2, 10):
        return _version("transformers_version", workload.transformers_version)
    return 4, _CONTEMPORARY[torch[1]] if torch >= (2, 0) else 25


def _usual_values(given: Workload, model: Model, torch: Version) -> dict[str, Any]:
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
    if given.mode == "training":
        usual["optimizer"] = "adamw"
        if given.optimizer in (None, "adam", "adamw"):
            deepspeed = (given.sharding or "").startswith("zero")
            usual["optimizer_implementation"] = "fused" if deepspeed else "foreach" if torch >= (2, 0) else "single"
        if quantized:
            usual["kbit_upcast"] = not model.is_diffusion
        if not model.is_diffusion and not model.is_factory:
            # These settings usually come with a trainer, whose step returns only the loss.
            by_trainer = given.sharding not in (None, "none") or given.attention == "flash"
            usual["drops_outputs"] = by_trainer and not given.keeps_outputs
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
    vision = config.get("vision_config")
    if isinstance(vision, dict) and (head == "none" or family in _TWO_TOWERS):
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


def _check_depth(config: dict[str, Any]) -> None:
    """The time that an estimate takes grows with the number of layers."""
    for key, value in config.items():
        if isinstance(value, dict):
            _check_depth(value)
        elif "layer" in key and "size" not in key and "dim" not in key:
            counts = value if isinstance(value, list) else [value]
            if any(isinstance(count, int | float) and count > _MOST_LAYERS for count in counts):
                raise InputError(key, value, "is out of range", f"Use at most {_MOST_LAYERS:,} layers.")


def _check(workload: Workload, model: Model) -> None:
    for config in (model.config, model.vae or {}, *model.text_encoders):
        _check_depth(config)
    if workload.quantization != "none" and workload.mode == "training" and not workload.lora_rank:
        problem = "freezes the weights, which leaves nothing to train"
        raise InputError("quantization", workload.quantization, problem, "Add a lora_rank, or set mode to inference.")
    smallest = 2 * model.compression[1] if model.is_diffusion else model.config.get("patch_size")
    if workload.image_shape and isinstance(smallest, int) and min(workload.image_shape) < smallest:
        raise InputError("image_size", workload.image_size, "is less than one patch", f"Use {smallest} or more.")
