"""Everything about a job that decides how much GPU memory it needs."""

import json
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from cumulus.errors import InputError, suggest

DTYPE_BYTES = {"fp64": 8, "fp32": 4, "bf16": 2, "fp16": 2}

CHOICES: dict[str, tuple[str, ...]] = {
    "mode": ("training", "inference"),
    "head": ("causal-lm", "masked-lm", "seq2seq", "classification", "none"),
    "sharding": ("none", "ddp", "fsdp", "zero1", "zero2", "zero3"),
    "weights_dtype": tuple(DTYPE_BYTES),
    "autocast_dtype": ("none", "bf16", "fp16"),
    "adapter_dtype": ("fp32", "bf16", "fp16"),
    "optimizer": (
        *("adam", "adamw", "adamw-8bit", "paged-adamw", "paged-adamw-8bit"),
        *("adafactor", "lion", "sgd", "sgd-momentum", "none"),
    ),
    "optimizer_implementation": ("foreach", "fused", "single"),
    "attention": ("eager", "sdpa", "flash"),
    "quantization": ("none", "nf4", "nf4-dq", "int8"),
    "loss": ("standard", "chunked", "sum"),
    "text_encoder": ("resident", "cached", "trained"),
    "vae": ("resident", "cached", "trained"),
}

# Lightning's names, each as (weights, autocast). As in Lightning, a bare 16-bit type means mixed precision.
PRECISIONS = {
    **dict.fromkeys(("64-true", "64", "fp64"), ("fp64", "none")),
    **dict.fromkeys(("32-true", "32", "fp32", "tf32"), ("fp32", "none")),
    **dict.fromkeys(("16-mixed", "16", "fp16", "fp16-mixed", "mixed"), ("fp32", "fp16")),
    **dict.fromkeys(("bf16-mixed", "bf16"), ("fp32", "bf16")),
    **dict.fromkeys(("16-true", "fp16-true", "transformer-engine-float16"), ("fp16", "none")),
    **dict.fromkeys(("bf16-true", "transformer-engine"), ("bf16", "none")),
}

# What the libraries themselves call some of the choices.
_SPELLINGS = {
    "float64": "fp64",
    "float32": "fp32",
    "float16": "fp16",
    "half": "fp16",
    "bfloat16": "bf16",
    "flash-attention-2": "flash",
    "flash-attention-3": "flash",
    "xformers": "sdpa",
    "adam-8bit": "adamw-8bit",
    "adamw-torch-fused": "adamw",
    "adamw8bit": "adamw-8bit",
    "adamw-bnb-8bit": "adamw-8bit",
    "paged-adamw-32bit": "paged-adamw",
    "adamw-torch": "adamw",
    "finetuning": "training",
    "zero-1": "zero1",
    "zero-2": "zero2",
    "zero-3": "zero3",
}

# Each is far beyond any real job, so a larger value is a mistake, and refusing it keeps every estimate quick.
_LARGEST = {
    "parameters": 10**14,
    "gpu_count": 2**20,
    "batch_size": 2**24,
    "sequence_length": 2**25,
    "decoder_length": 2**25,
    "image_size": 2**16,
    "frames": 2**16,
    "gradient_accumulation": 2**24,
    "lora_rank": 2**16,
}
_WHOLE_NUMBER = re.compile(r"(\d{1,30}|[1-9]\d{0,2}(?:[,_ '\u00a0\u202f]\d{3}){1,9})(?:[.,]0{1,2})?")
_FLAGS = {
    **dict.fromkeys(("true", "t", "yes", "y", "on", "1", "1.0"), True),
    **dict.fromkeys(("false", "f", "no", "n", "off", "0", "0.0"), False),
}


@dataclass(frozen=True, kw_only=True)
class Workload:
    """One GPU's share of a job. None means "not known": the predictor assumes a value and says so.

    Values may be given as people type them (`"1,024"`, `"TRUE"`, `torch.bfloat16`), and are stored in one spelling.

    >>> Workload(model="gpt2", sequence_length="1,024", weights_dtype="bfloat16").to_dict()
    {'model': 'gpt2', 'sequence_length': 1024, 'weights_dtype': 'bf16'}
    """

    model: str | None = None
    """A catalogue name, a hub id or a local folder. Only a label when there is a `config`."""
    config: dict[str, Any] | None = field(default=None, hash=False, repr=False)
    """A transformers config (it has `model_type`), a diffusers denoiser's config (it has `_class_name`), or a
    pipeline's configs by component name: `unet` or `transformer`, `vae`, `text_encoder`, `text_encoder_2`."""
    parameters: int | None = None
    """The model's size, for when neither `model` nor `config` gives all of its shape."""
    mode: str = "training"
    head: str | None = None
    gpu: str | None = None
    gpu_count: int = 1
    sharding: str | None = None
    batch_size: int | None = None
    """Per GPU."""
    sequence_length: int | None = None
    """Tokens. For diffusion, the text tokens; for inference, the most that the KV cache holds."""
    decoder_length: int | None = None
    """Target tokens of an encoder-decoder, where they differ from `sequence_length`."""
    variable_length: bool = False
    """Batches are padded to their longest sample, and `sequence_length` is the cap."""
    image_size: int | str | None = None
    """Pixels: one side, or "HxW"."""
    frames: int | None = None
    weights_dtype: str | None = None
    """For a quantised model, the type that it loads and computes in."""
    autocast_dtype: str | None = None
    optimizer: str | None = None
    optimizer_implementation: str | None = None
    gradient_accumulation: int = 1
    gradient_checkpointing: bool = False
    attention: str | None = None
    lora_rank: int | None = None
    lora_targets: tuple[str, ...] | None = None
    lora_dropout: bool | None = None
    """Whether the adapters' dropout is above zero."""
    adapter_dtype: str | None = None
    quantization: str = "none"
    kbit_upcast: bool | None = None
    """PEFT's k-bit preparation has cast the weights that are not quantised to fp32."""
    loss: str = "standard"
    keeps_outputs: bool = False
    """The loop still holds one step's logits during the next."""
    drops_outputs: bool | None = None
    """Only the loss outlives the forward pass, as when `training_step` returns it. A plain loop holds the logits."""
    keeps_gradients: bool = False
    """The loop zeroes gradients instead of freeing them."""
    late_zero_grad: bool = False
    """One step's gradients are freed only after the next forward pass, as Lightning does."""
    text_encoder: str | None = None
    vae: str | None = None
    ema: bool = False
    """An average of the trained weights is kept on the GPU."""
    expandable_segments: bool = False
    """The setting of that name in PYTORCH_CUDA_ALLOC_CONF."""
    torch_version: str | None = None
    transformers_version: str | None = None

    def __post_init__(self) -> None:
        for name, default in _DEFAULTS.items():
            value = getattr(self, name)
            if value is not default:
                blank = value is None or (isinstance(value, str) and not value.strip())
                object.__setattr__(self, name, default if blank else _READERS[name](name, value))

    @property
    def image_shape(self) -> tuple[int, int] | None:
        """Height and width in pixels."""
        if self.image_size is None:
            return None
        height, _, width = str(self.image_size).partition("x")
        return int(height), int(width or height)

    def to_dict(self) -> dict[str, Any]:
        """The fields that are not at their defaults, ready for JSON."""
        values = {name: value for name, default in _DEFAULTS.items() if (value := getattr(self, name)) != default}
        if self.lora_targets:
            values["lora_targets"] = list(self.lora_targets)
        return values

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> "Workload":
        """The inverse of `to_dict`. Keys that are not fields are skipped, except `precision`.

        That takes one of Lightning's names, and fills whichever of the two dtypes is not given.
        """
        known = {name: value for name, value in values.items() if name in _DEFAULTS and value != ""}
        if values.get("precision") not in (None, ""):
            weights, autocast = precision_dtypes(values["precision"])
            known["weights_dtype"] = known.get("weights_dtype") or weights
            known["autocast_dtype"] = known.get("autocast_dtype") or autocast
        return cls(**known)


def precision_dtypes(precision: object) -> tuple[str, str]:
    """`weights_dtype` and `autocast_dtype` for a precision such as Lightning's "bf16-mixed"."""
    word = _word(precision)
    if word not in PRECISIONS:
        raise InputError("precision", precision, "is not known", suggest(word, PRECISIONS))
    return PRECISIONS[word]


def read_count(name: str, value: object, largest: int) -> int:
    """A whole number from 1 to `largest`, also from text such as "1,024"."""
    fix = f"Use a whole number from 1 to {largest:,}."
    if isinstance(value, float) and value.is_integer():
        count = int(value)
    elif type(value) is int:
        count = value
    elif match := _WHOLE_NUMBER.fullmatch(str(value).strip()):
        count = int(re.sub(r"\D", "", match[1]))
    else:
        raise InputError(name, value, "is not a positive whole number", fix)
    if not 1 <= count <= largest:
        raise InputError(name, value, "is out of range", fix)
    return count


def read_flag(name: str, value: object) -> bool:
    """True or false, as a spreadsheet or a shell may spell it."""
    flag = _FLAGS.get(str(value).strip().lower())
    if flag is None:
        raise InputError(name, value, "is neither true nor false", "Write true or false.")
    return flag


def _word(value: object) -> str:
    word = str(value).strip().lower().removeprefix("torch.").replace("_", "-")
    return _SPELLINGS.get(word, word)


def _choice(name: str, value: object) -> str:
    word = _word(value)
    if name == "autocast_dtype" and word in ("fp32", "no"):
        return "none"
    if word not in CHOICES[name]:
        raise InputError(name, value, "is not known", suggest(word, CHOICES[name]))
    return word


def _count(name: str, value: object) -> int:
    return read_count(name, value, _LARGEST[name])


def read_parameters(name: str, value: object) -> int:
    """A model's size, also as in its name: "7B" or "350M"."""
    if match := re.fullmatch(r"(\d{1,4}(?:\.\d{1,3})?) ?([mbt])", str(value).strip().lower()):
        value = round(float(match[1]) * 1000 ** (2 + "mbt".index(match[2])))
    return read_count(name, value, _LARGEST["parameters"])


def _rank(name: str, value: object) -> int | None:
    return None if str(value).strip() in ("0", "0.0") else _count(name, value)


def _dropout(name: str, value: object) -> bool:
    """A rate such as 0.05, of which only "above zero" matters, or a flag."""
    if re.fullmatch(r"0?[.,]\d{1,20}", text := str(value).strip()):
        return bool(text.strip("0.,"))
    return read_flag(name, value)


def _text(name: str, value: object) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int | float | os.PathLike) or "\0" in str(value):
        raise InputError(name, value, "is not a name", "Give it as one piece of text.")
    return str(value).strip()


def _image_size(name: str, value: object) -> int | str:
    parts = value if isinstance(value, list | tuple) else re.split("[xX\u00d7]", str(value))
    if len(parts) not in (1, 2):
        raise InputError(name, value, "is not an image size", "Give one side, such as 1024, or both, as '480x720'.")
    height, width = _count(name, parts[0]), _count(name, parts[-1])
    return height if height == width else f"{height}x{width}"


def _names(name: str, value: object) -> tuple[str, ...] | None:
    names = re.split(r"[\s,;]+", value) if isinstance(value, str) else value
    if not isinstance(names, list | tuple | set | frozenset) or not all(isinstance(item, str) for item in names):
        raise InputError(name, value, "is not a list of layer names", "Write, for example, 'q_proj v_proj'.")
    return tuple(sorted({"all-linear" if item in ("all", "all_linear") else item for item in names if item})) or None


def _config(name: str, value: object) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        raise InputError(name, value, "is not a mapping", "Pass the model's `config.to_dict()`.")
    # A round trip both copies it and turns a live config's dtypes, tuples and paths into what JSON can store.
    return dict(json.loads(json.dumps(dict(value), default=str)))


_DEFAULTS = {item.name: item.default for item in fields(Workload)}
_READERS: dict[str, Callable[[str, object], Any]] = {
    **{name: read_flag for name, default in _DEFAULTS.items() if default is False},
    **dict.fromkeys(("kbit_upcast", "drops_outputs"), read_flag),
    **dict.fromkeys(("model", "gpu", "torch_version", "transformers_version"), _text),
    **dict.fromkeys(CHOICES, _choice),
    **dict.fromkeys(_LARGEST, _count),
    "parameters": read_parameters,
    "lora_rank": _rank,
    "lora_dropout": _dropout,
    "lora_targets": _names,
    "image_size": _image_size,
    "config": _config,
}
