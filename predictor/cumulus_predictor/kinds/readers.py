"""Reading a setting's value as people type it. Each reader takes the name, for its errors, and the value."""

import json
import os
import re
from collections.abc import Mapping
from typing import Any

from cumulus.errors import InputError, suggest

DTYPE_BYTES = {"fp64": 8, "fp32": 4, "bf16": 2, "fp16": 2}

# Lightning's names, each as (weights, autocast). A bare 16-bit type means mixed precision.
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

_WHOLE_NUMBER = re.compile(r"(\d{1,30}|[1-9]\d{0,2}(?:[,_ '\u00a0\u202f]\d{3}){1,9})(?:[.,]0{1,2})?")
_FLAGS = {
    **dict.fromkeys(("true", "t", "yes", "y", "on", "1", "1.0"), True),
    **dict.fromkeys(("false", "f", "no", "n", "off", "0", "0.0"), False),
}


def precision_dtypes(precision: object, *, frozen: bool = False) -> tuple[str, str]:
    """`weights_dtype` and `autocast_dtype` for a precision such as Lightning's "bf16-mixed".

    Under a bare "bf16" or "fp16", weights that are `frozen` are loaded in that type, and others stay in fp32.
    """
    word = _word(precision)
    if word not in PRECISIONS:
        raise InputError("precision", precision, "is not known", suggest(word, PRECISIONS))
    weights, autocast = PRECISIONS[word]
    return (autocast if frozen and autocast != "none" and "mixed" not in word else weights), autocast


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


def read_choice(name: str, value: object, choices: tuple[str, ...]) -> str:
    word = _word(value)
    if name == "autocast_dtype" and word in ("fp32", "no"):
        return "none"
    if word not in choices:
        raise InputError(name, value, "is not known", suggest(word, choices))
    return word


def read_parameters(name: str, value: object) -> int:
    """A model's size, also as in its name: "7B" or "350M"."""
    if match := re.fullmatch(r"(\d{1,4}(?:\.\d{1,3})?) ?([mbt])", str(value).strip().lower()):
        value = round(float(match[1]) * 1000 ** (2 + "mbt".index(match[2])))
    return read_count(name, value, 10**14)


def read_rank(name: str, value: object) -> int | None:
    return None if str(value).strip() in ("0", "0.0") else read_count(name, value, 2**16)


def read_dropout(name: str, value: object) -> bool:
    """A rate such as 0.05, of which only "above zero" matters, or a flag."""
    if re.fullmatch(r"0?[.,]\d{1,20}", text := str(value).strip()):
        return bool(text.strip("0.,"))
    if re.fullmatch(r"\d(\.\d*)?[eE]-\d{1,2}", text):
        return float(text) > 0
    return read_flag(name, value)


def read_text(name: str, value: object) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int | float | os.PathLike) or "\0" in str(value):
        raise InputError(name, value, "is not a name", "Give it as one piece of text.")
    return str(value).strip()


def read_image_size(name: str, value: object) -> int | str:
    parts = value if isinstance(value, list | tuple) else re.split("[xX\u00d7]", str(value))
    if len(parts) not in (1, 2):
        raise InputError(name, value, "is not an image size", "Give one side, such as 1024, or both, as '480x720'.")
    height, width = read_count(name, parts[0], 2**16), read_count(name, parts[-1], 2**16)
    return height if height == width else f"{height}x{width}"


def read_names(name: str, value: object) -> tuple[str, ...] | None:
    names = re.split(r"[\s,;]+", value) if isinstance(value, str) else value
    if not isinstance(names, list | tuple | set | frozenset) or not all(isinstance(item, str) for item in names):
        raise InputError(name, value, "is not a list of layer names", "Write, for example, 'q_proj v_proj'.")
    return tuple(sorted({"all-linear" if item in ("all", "all_linear") else item for item in names if item})) or None


def read_config(name: str, value: object) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        raise InputError(name, value, "is not a mapping", "Pass the model's `config.to_dict()`.")
    # A round trip both copies it and turns a live config's dtypes, tuples and paths into what JSON can store.
    return dict(json.loads(json.dumps(dict(value), default=str)))
