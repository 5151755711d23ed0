"""Finds the configs of a model: in the catalogue, in a folder, on the hub or in the workload itself."""

import json
import re
from collections.abc import Mapping
from dataclasses import replace
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

from cumulus.errors import InputError, suggest
from cumulus.storage.files import check_format
from cumulus_predictor.kinds.diffusion.model import DENOISER_FOLDERS
from cumulus_predictor.kinds.language import sketch
from cumulus_predictor.kinds.language.model import Transformer
from cumulus_predictor.kinds.model import Config, Model
from cumulus_predictor.kinds.workload import KINDS, Workload

FORMAT_VERSION = 1
COMPONENT_FOLDERS = (*DENOISER_FOLDERS, "vae", "text_encoder", "text_encoder_2", "text_encoder_3", "text_encoder_4")

HUB_ID = re.compile(r"\w[\w.-]{0,95}/\w[\w.-]{0,95}")
_NOT_A_NETWORK = re.compile("Scheduler|Tokenizer|Processor|Extractor|SafetyChecker|Guidance")
_LARGEST_CONFIG_BYTES = 2**24


def load_model(workload: Workload) -> Model:
    if workload.config and workload.config.get("model_type") != sketch.MODEL_TYPE:
        return _from_configs(workload.model or "the given config", workload.config)
    if workload.config or (workload.parameters and not workload.model):
        return Transformer(
            "hinted transformer", sketch.transformer(workload.config or {}, workload.parameters), sketched=True
        )
    if not workload.model:
        fix = (
            "Give a catalogue name, a hub id, a folder or a parameter count. In a job's hints, that is "
            "model_architecture={'base_model': ...} or {'total_params': ...}."
        )
        raise InputError("model", None, "is missing", fix)
    return find_model(workload.model)


def find_model(name: str) -> Model:
    """A folder that holds a model comes first, then the catalogue, then the hub."""
    try:
        path = Path(name).expanduser()
        stamp = (path / "config.json" if (path / "config.json").is_file() else path).stat().st_mtime_ns
    except (OSError, RuntimeError):
        stamp = None
    if stamp is not None and (model := _from_disk(path.absolute(), stamp)):
        return model
    if model := catalogued(name):
        return model
    if stamp is not None:
        raise InputError("model", name, "holds no config.json", "Give a folder in transformers or diffusers layout.")
    if HUB_ID.fullmatch(name) and not Path(name).parent.is_dir():
        return _from_hub(name)
    if "/" in name:
        raise InputError("model", name, "does not exist", "Check the path.")
    fix = f"{suggest(name, catalogue_names())} A hub id or a folder works too."
    raise InputError("model", name, "is not in the catalogue", fix)


def is_at_hand(workload: Workload) -> bool:
    """Whether its model can be loaded without asking the hub."""
    name = workload.model or ""
    return bool(workload.config or not HUB_ID.fullmatch(name) or catalogued(name) or Path(name).parent.is_dir())


def _key(name: str) -> str:
    return re.sub(r"[^a-z0-9]", "", name.lower())


@cache
def _catalogue() -> dict[str, Any]:
    path = Path(__file__).with_name("models.json")
    catalogue: dict[str, Any] = json.loads(path.read_bytes())
    check_format(catalogue.get("format_version"), FORMAT_VERSION, path)
    return catalogue


def catalogue_entries() -> list[dict[str, Any]]:
    """Each has `names`, `parameters`, and `sizes` or, for a pipeline, `parts`."""
    return list(_catalogue()["models"])


def catalogue_names() -> list[str]:
    return [entry["names"][0] for entry in catalogue_entries()]


@cache
def _entries_by_key() -> dict[str, dict[str, Any]]:
    return {
        _key(spelling): entry
        for entry in catalogue_entries()
        for name in entry["names"]
        for spelling in (name, name.rpartition("/")[2])
    }


@lru_cache(maxsize=256)
def catalogued(name: str) -> Model | None:
    """Case and punctuation do not count, and a tuned variant has the sizes of its base model."""
    entries = _entries_by_key()
    entry = entries.get(_key(name)) or entries.get(re.sub(r"(instruct|chat|it|hf)+$", "", _key(name)))
    if entry is None:
        return None
    shared = _catalogue()["shared_parts"]
    parts = {role: shared[part] if isinstance(part, str) else part for role, part in entry.get("parts", {}).items()}
    return _from_configs(entry["names"][0], entry.get("sizes") or parts)


@lru_cache(maxsize=256)
def _from_disk(path: Path, _stamp: int) -> Model | None:
    if path.is_file():
        return _from_configs(str(path), _read_config(path)) if path.suffix.lower() == ".json" else None
    if (path / "config.json").is_file() and not (path / "model_index.json").is_file():
        return _from_configs(str(path), _read_config(path / "config.json"))
    files = {role: path / role / "config.json" for role in COMPONENT_FOLDERS}
    parts = {role: _read_config(file) for role, file in files.items() if file.is_file()}
    index = _read_config(path / "model_index.json") if (path / "model_index.json").is_file() else {}
    return _pipeline(str(path), parts, index) if parts else None


def _pipeline(name: str, parts: dict[str, Config], index: Config) -> Model:
    """The index says which class loads each part, which a part's own config may not."""
    uncounted = []
    for role, entry in index.items():
        match entry:
            case ["diffusers", str(class_name)] if role in parts:
                parts[role]["_class_name"] = class_name
            case ["transformers", str(class_name)] if role in parts:
                parts[role]["architectures"] = [class_name]
            case [str(), str(class_name)] if role not in parts and not _NOT_A_NETWORK.search(class_name):
                uncounted.append(role)
    return replace(_from_configs(name, parts), uncounted=tuple(uncounted))


def _read_config(path: Path) -> Config:
    try:
        with path.open("rb") as stream:
            config = json.loads(stream.read(_LARGEST_CONFIG_BYTES))
    except (ValueError, RecursionError) as error:
        raise InputError("config", str(path), f"is not JSON ({error})", "Restore the file.") from None
    if not isinstance(config, dict):
        raise InputError("config", str(path), "is not a JSON object", "Use the model's own config.json.")
    return config


@lru_cache(maxsize=256)
def _from_hub(name: str) -> Model:
    from cumulus_predictor.catalogue.hub import download

    if path := download(name, "config.json"):
        return _from_configs(name, _read_config(path))
    if not (path := download(name, "model_index.json")):
        raise InputError("model", name, "has no config.json on the hub", "Use a transformers or diffusers repository.")
    index = _read_config(path)
    roles = [role for role in COMPONENT_FOLDERS if index.get(role) not in (None, [None, None])]
    files = {role: download(name, f"{role}/config.json") for role in roles}
    return _pipeline(name, {role: _read_config(file) for role, file in files.items() if file}, index)


def _from_configs(name: str, configs: Mapping[str, Any]) -> Model:
    for kind in KINDS.values():
        if model := kind.from_configs(name, configs):
            return model
    problem = "has neither a model_type nor a denoiser with a _class_name"
    raise InputError("model", name, problem, "Use a config that transformers or diffusers saved.")
