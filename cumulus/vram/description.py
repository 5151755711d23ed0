"""A live module in the terms of a `Workload`, so that its measurements can teach the predictor without any hints."""

import json
import re
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from cumulus.vram.meter import allocator_settings

_DTYPES: dict[object, str] = {
    torch.float64: "fp64",
    torch.float32: "fp32",
    torch.bfloat16: "bf16",
    torch.float16: "fp16",
}
_HEADS = {
    **dict.fromkeys(("ForCausalLM", "LMHeadModel"), "causal-lm"),
    **dict.fromkeys(("ForMaskedLM", "ForPreTraining"), "masked-lm"),
    "Classification": "classification",
    "Model": "none",
}
_SIZED_OPTIMIZER = re.compile("adam|(paged-)?adamw(-8bit)?|adafactor|lion|sgd(-momentum)?")
_MOST_IMAGE_CHANNELS = 3


@dataclass
class Batches:
    """The shapes of the largest batch seen."""

    size: int | None = None
    tokens: int | None = None
    target_tokens: int | None = None
    image: tuple[int, ...] | None = None
    """Channels, height and width."""
    frames: int | None = None
    lengths: set[int] = field(default_factory=set)

    def add(self, batch: Any, tensors: list[torch.Tensor], *, is_largest: bool) -> None:
        named = batch if isinstance(batch, Mapping) else {}
        tokens = named.get("input_ids")
        if not isinstance(tokens, torch.Tensor):
            tokens = next((item for item in tensors if item.ndim == 2 and item.dtype in (torch.long, torch.int)), None)
        if tokens is not None:
            self.lengths.add(tokens.shape[-1])
        if not is_largest:
            return
        largest = max(tensors, key=torch.Tensor.numel)
        self.size = largest.shape[0] if largest.ndim else None
        self.tokens = None if tokens is None else tokens.shape[-1]
        targets = named.get("decoder_input_ids", named.get("labels"))
        self.target_tokens = targets.shape[-1] if isinstance(targets, torch.Tensor) and targets.ndim == 2 else None
        pictures = [item for item in tensors if item.ndim in (4, 5)]
        if (picture := max(pictures, key=torch.Tensor.numel, default=None)) is not None:
            self.image = (picture.shape[1], *picture.shape[-2:])
            self.frames = picture.shape[2] if picture.ndim == 5 else None


def describe_workload(
    module: torch.nn.Module, optimizers: list[Any], batches: Batches, *, is_ddp: bool, **of_the_loop: Any
) -> dict[str, Any]:
    """As `Workload.to_dict` would give it. `of_the_loop` has the settings that only the trainer knows."""
    parameters = list(module.parameters())
    base = [value for name, value in module.named_parameters() if "lora_" not in name]
    allocator = allocator_settings() or ""
    values: dict[str, Any] = {
        "parameters": sum(value.numel() for value in base) or None,
        "sharding": _sharding(parameters, optimizers, is_ddp),
        "batch_size": batches.size or None,
        "sequence_length": batches.tokens or None,
        "variable_length": len(batches.lengths) > 1,
        "image_size": batches.image and _image_size(*batches.image[1:]),
        "frames": batches.frames,
        "weights_dtype": _commonest_dtype(base),
        "gradient_checkpointing": any(
            getattr(part, "gradient_checkpointing", None) is True for part in module.modules()
        ),
        "expandable_segments": "expandable_segments:true" in allocator.replace(" ", "").lower(),
        "torch_version": str(torch.__version__),
        **_optimizer(optimizers),
        **of_the_loop,
        **_lora(module),
    }
    language_models = list(_outermost(module, "transformers", "PreTrainedModel"))
    if diffusion_models := list(_outermost(module, "diffusers", "ModelMixin")):
        values |= _diffusion(diffusion_models, language_models, batches)
    elif language_models:
        values |= _transformer(max(language_models, key=_trained_then_total), batches)
    else:
        values["model"] = type(module).__name__
    is_off = {name for name, value in values.items() if value is False} - {"kbit_upcast", "lora_dropout"}
    known = {name: value for name, value in values.items() if value is not None and name not in is_off}
    return dict(json.loads(json.dumps(known, default=str)))


def _image_size(height: int, width: int) -> int | str:
    return height if height == width else f"{height}x{width}"


def _outermost(module: torch.nn.Module, library: str, class_name: str) -> Iterator[Any]:
    # By name, since asking the library for the class would import half of it.
    if any(kind.__name__ == class_name and kind.__module__.startswith(library) for kind in type(module).__mro__):
        yield module
    else:
        for child in module.children():
            yield from _outermost(child, library, class_name)


def _trained_then_total(model: torch.nn.Module) -> tuple[bool, int]:
    return any(value.requires_grad for value in model.parameters()), sum(value.numel() for value in model.parameters())


def _commonest_dtype(parameters: Iterable[torch.Tensor]) -> str | None:
    sizes: Counter[str] = Counter()
    for value in parameters:
        if value.dtype in _DTYPES:
            sizes[_DTYPES[value.dtype]] += value.numel()
    return sizes.most_common(1)[0][0] if sizes else None


def _sharding(parameters: list[Any], optimizers: list[Any], is_ddp: bool) -> str:
    if any(hasattr(value, "placements") for value in parameters):
        return "fsdp"
    if any(type(optimizer).__name__ == "ZeroRedundancyOptimizer" for optimizer in optimizers):
        return "zero1"
    return "ddp" if is_ddp else "none"


def _optimizer(optimizers: list[Any]) -> dict[str, Any]:
    if not optimizers:
        return {}
    optimizer = getattr(optimizers[0], "optim", optimizers[0])
    settings, name = optimizer.defaults, type(optimizer).__name__.lower()
    if name == "sgd" and settings.get("momentum"):
        name = "sgd-momentum"
    name = name.replace("paged", "paged-").replace("8bit", "-8bit").replace("32bit", "").replace("adam-8", "adamw-8")
    implementation = "fused" if settings.get("fused") else "single" if settings.get("foreach") is False else "foreach"
    return {
        "optimizer": name if _SIZED_OPTIMIZER.fullmatch(name) else None,
        "optimizer_implementation": implementation if "foreach" in settings else None,
    }


def _lora(module: torch.nn.Module) -> dict[str, Any]:
    layers = {
        name: part for name, part in module.named_modules() if getattr(part, "lora_A", None) and hasattr(part, "r")
    }
    if not layers:
        return {}
    dropouts = (part for layer in layers.values() for part in layer.lora_dropout.values())
    return {
        "lora_rank": max(rank for layer in layers.values() for rank in layer.r.values()),
        "lora_targets": sorted({_target_name(name) for name in layers}),
        "lora_dropout": any(getattr(part, "p", 0) > 0 for part in dropouts),
        "adapter_dtype": _commonest_dtype(value for layer in layers.values() for value in layer.lora_A.parameters()),
    }


def _target_name(path: str) -> str:
    """As in a LoraConfig: "q_proj", or "to_out.0" for a layer in a list."""
    parts = path.split(".")
    return ".".join(parts[-2:] if parts[-1].isdecimal() else parts[-1:])


def _transformer(model: Any, batches: Batches) -> dict[str, Any]:
    config, class_name = model.config, type(model).__name__
    head = next((head for ending, head in _HEADS.items() if class_name.endswith(ending)), None)
    is_seq2seq = getattr(config, "is_encoder_decoder", False) and class_name.endswith("ForConditionalGeneration")
    attention = str(getattr(config, "_attn_implementation", "")).partition("_")[0]
    return {
        "model": config.name_or_path or class_name,
        "config": config.to_dict(),
        "parameters": None,
        "head": "seq2seq" if is_seq2seq else head,
        "attention": attention if attention in ("eager", "sdpa", "flash") else None,
        "decoder_length": batches.target_tokens if is_seq2seq and batches.target_tokens != batches.tokens else None,
        "transformers_version": sys.modules["transformers"].__version__,
        **_quantization(getattr(config, "quantization_config", None), model),
    }


def _quantization(config: Any, model: torch.nn.Module) -> dict[str, Any]:
    settings = config.to_dict() if hasattr(config, "to_dict") else config or {}
    if not settings.get("load_in_4bit") and not settings.get("load_in_8bit"):
        return {}
    rest = _commonest_dtype(value for name, value in model.named_parameters() if "lora_" not in name)
    if settings.get("load_in_8bit"):
        return {"quantization": "int8", "kbit_upcast": rest == "fp32"}
    return {
        "quantization": "nf4-dq" if settings.get("bnb_4bit_use_double_quant") else "nf4",
        "weights_dtype": _DTYPES.get(
            getattr(torch, str(settings.get("bnb_4bit_compute_dtype")).removeprefix("torch."), None)
        ),
        "kbit_upcast": rest == "fp32",
    }


def _diffusion(models: list[Any], text_encoders: list[Any], batches: Batches) -> dict[str, Any]:
    autoencoders = [model for model in models if type(model).__name__.startswith(("Autoencoder", "VQ"))]
    denoiser = max([model for model in models if model not in autoencoders] or models, key=_trained_then_total)
    configs = {"unet" if "UNet" in type(denoiser).__name__ else "transformer": _diffusers_config(denoiser)}
    if autoencoders:
        configs["vae"] = _diffusers_config(autoencoders[0])
    names = ("text_encoder", "text_encoder_2", "text_encoder_3")
    configs |= {name: encoder.config.to_dict() for name, encoder in zip(names, text_encoders, strict=False)}
    values = {
        "model": denoiser.config.get("_name_or_path") or type(denoiser).__name__,
        "config": configs if len(configs) > 1 else _diffusers_config(denoiser),
        "parameters": None,
        "weights_dtype": _commonest_dtype(value for name, value in denoiser.named_parameters() if "lora_" not in name),
        "vae": _residence(autoencoders, denoiser),
        "text_encoder": _residence(text_encoders, denoiser),
    }
    if batches.image and batches.image[0] > _MOST_IMAGE_CHANNELS:
        # These are latents. Without its autoencoder at hand, the usual eightfold reduction is the best guess.
        blocks = autoencoders[0].config.get("block_out_channels") if autoencoders else None
        scale = 2 ** (len(blocks) - 1) if blocks else 8
        values["image_size"] = _image_size(*(side * scale for side in batches.image[1:]))
    return values


def _diffusers_config(model: Any) -> dict[str, Any]:
    return {**model.config, "_class_name": type(model).__name__}


def _residence(parts: list[Any], denoiser: Any) -> str:
    parameters = [value for part in parts for value in part.parameters() if value.device == denoiser.device]
    if not parameters:
        return "cached"
    return "trained" if any(value.requires_grad for value in parameters) else "resident"
