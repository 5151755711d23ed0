"""Reads the `model_architecture` and `training_config` dictionaries that a job is submitted with."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from cumulus.errors import InputError, suggest
from cumulus_predictor.catalogue.models import catalogue_entries, load_model
from cumulus_predictor.kinds.readers import read_count, read_flag, read_parameters
from cumulus_predictor.kinds.settings import USUAL_LORA_RANK
from cumulus_predictor.kinds.workload import KINDS, SETTINGS, Workload

_WORKLOAD_TYPES = ("training", "finetuning", "inference")
_KINDS = {kind.architecture_type: kind for kind in KINDS.values() if kind.architecture_type}
_SHARED_KEYS = tuple(name for name, setting in SETTINGS.items() if "model_architecture" in setting.hints)
_SIZES = {key: largest for kind in _KINDS.values() for key, largest in kind.size_hints.items()}
_ARCHITECTURE_KEYS = ("architecture_type", "base_model", "total_params", *_SIZES, *_SHARED_KEYS)
_TRAINING_KEYS = (
    *("precision", "peft", "cfg_scale"),
    *(name for name, setting in SETTINGS.items() if "training_config" in setting.hints),
)


def workload_from_hints(
    model_architecture: Mapping[str, Any] | None,
    training_config: Mapping[str, Any] | None,
    *,
    workload_type: str = "training",
    gpu_count: int = 1,
) -> Workload:
    """`training_config` also takes any field of `Workload`.

    Without a `model_architecture` the result names no model, and `estimate` refuses it.
    """
    architecture = _checked("model_architecture", model_architecture, _ARCHITECTURE_KEYS)
    training = _checked("training_config", training_config, _TRAINING_KEYS)
    if workload_type not in _WORKLOAD_TYPES:
        raise InputError("workload_type", workload_type, "is not known", suggest(workload_type, _WORKLOAD_TYPES))
    values = {key: architecture[key] for key in _SHARED_KEYS if key in architecture} | training
    values |= {**_model(architecture), "mode": workload_type, "gpu_count": gpu_count}
    if workload_type != "inference" and "trainer" not in values:
        values.setdefault("late_zero_grad", True)  # Lightning's order, which never needs less than the other.
    values["lora_rank"] = _lora_rank(values.get("lora_rank"), training.get("peft"))
    workload = Workload.from_dict(values)
    if workload.model or workload.config:
        _check_type(architecture.get("architecture_type"), workload)
    if _is_guided(training.get("cfg_scale", 1)) and workload.mode == "inference":
        # Guidance runs each sample with and without its prompt. It is a sampling setting, so training ignores it.
        workload = replace(workload, batch_size=2 * (workload.batch_size or 1))
    return workload


def _checked(name: str, hints: Mapping[str, Any] | None, keys: tuple[str, ...]) -> dict[str, Any]:
    if hints is None:
        return {}
    if not isinstance(hints, Mapping):
        raise InputError(name, hints, "is not a dictionary", f"Write, for example, {{{keys[0]!r}: ...}}.")
    for key in hints:
        if key not in keys:
            other = {"model_architecture": _TRAINING_KEYS, "training_config": _ARCHITECTURE_KEYS}[name]
            fix = "It belongs in the other dictionary of hints." if key in other else suggest(key, keys)
            raise InputError(f"{name} key", key, "is not known", fix)
    return {key: value for key, value in hints.items() if value is not None}


def _model(architecture: dict[str, Any]) -> dict[str, Any]:
    kind = architecture.get("architecture_type", "transformer")
    if kind not in tuple(_KINDS):
        raise InputError("architecture_type", kind, "is not known", suggest(kind, _KINDS))
    sizes = {key: read_count(key, architecture[key], largest) for key, largest in _SIZES.items() if key in architecture}
    total = read_parameters("total_params", architecture["total_params"]) if "total_params" in architecture else 0
    if "base_model" in architecture:
        return {"model": architecture["base_model"]}
    if not architecture.keys() - _SHARED_KEYS:
        return {}
    catalogued = {entry["names"][0]: entry["parameters"] for entry in catalogue_entries()}
    return _KINDS[kind].hinted(architecture | sizes, total, catalogued)


def _lora_rank(given: Any, peft: object) -> int | None:
    rank = Workload(lora_rank=given).lora_rank
    if peft is None:
        return rank
    if read_flag("peft", peft):
        return rank or USUAL_LORA_RANK
    if rank:
        raise InputError("peft", peft, "contradicts lora_rank", "Set peft to True, or drop lora_rank.")
    return None


def _check_type(kind: str | None, workload: Workload) -> None:
    actual = load_model(workload).architecture_type
    if kind not in (None, actual):
        raise InputError("architecture_type", kind, f"does not match {workload.model!r}", f"Use {actual!r}.")


def _is_guided(scale: object) -> bool:
    if not re.fullmatch(r"\d{1,3}(\.\d*)?", text := str(scale).strip()):
        raise InputError("cfg_scale", scale, "is not a guidance scale", "Use a number such as 7.5.")
    return float(text) > 1
