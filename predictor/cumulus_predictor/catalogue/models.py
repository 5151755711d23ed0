"""Finds the configs of a model: in the catalogue, in a folder, on the hub or in the workload itself."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache, cached_property, lru_cache
from pathlib import Path
from typing import Any

from cumulus.errors import InputError, suggest
from cumulus.files import check_format
from cumulus.workload import Workload
from cumulus_predictor.catalogue import sketch

FORMAT_VERSION = 1
DENOISER_FOLDERS = ("unet", "transformer", "denoiser")
COMPONENT_FOLDERS = (*DENOISER_FOLDERS, "vae", "text_encoder", "text_encoder_2", "text_encoder_3", "text_encoder_4")

_HUB_ID = re.compile(r"\w[\w.-]{0,95}/\w[\w.-]{0,95}")
_NOT_A_NETWORK = re.compile("Scheduler|Tokenizer|Processor|Extractor|SafetyChecker|Guidance")
_LARGEST_CONFIG_BYTES = 2**24
_TEXT_WIDTH_KEYS = (
    *("encoder_hid_dim", "caption_channels", "joint_attention_dim", "text_embed_dim"),
    *("cap_feat_dim", "text_dim", "cross_attention_dim"),
)
# These video models have an image model's VAE, which takes one frame at a time.
_FRAME_BY_FRAME = ("UNetSpatioTemporal", "UNetMotion", "UNet3D", "Latte")
# In frames and pixels, where the VAE's config does not say it in the usual way, or may be left out.
_COMPRESSIONS = {"LTX": (8, 32), "Mochi": (6, 8), "HunyuanVideo15": (4, 16), "HunyuanImage": (1, 32)}

Config = dict[str, Any]


@dataclass(frozen=True)
class Model:
    """A transformers model, or a diffusion pipeline whose denoiser `config` describes."""

    name: str
    config: Config
    vae: Config | None = None
    text_encoders: tuple[Config, ...] = ()
    sketched: bool = False
    """Parts of the shape were made up to fit a few hints."""
    uncounted: tuple[str, ...] = ()
    """Networks that a pipeline's index lists, and that are neither of the above or have no config."""

    @cached_property
    def as_text(self) -> str:
        """Equal for models with the same configs."""
        return json.dumps([self.config, self.vae, self.text_encoders])

    @property
    def is_diffusion(self) -> bool:
        return "_class_name" in self.config

    @property
    def is_video(self) -> bool:
        return self.architecture.endswith("3DModel") or self.architecture.startswith(_FRAME_BY_FRAME)

    @property
    def is_factory(self) -> bool:
        """A user's own code, named as FILE.py:FACTORY. It has no config."""
        return not self.config

    @property
    def architecture(self) -> str:
        return str(self.config.get("_class_name") or self.config.get("model_type", "custom"))

    @property
    def text_width(self) -> int:
        return next((self.config[key] for key in _TEXT_WIDTH_KEYS if isinstance(self.config.get(key), int)), 4096)

    @property
    def latent_channels(self) -> int:
        packing = 4 if self.architecture == "FluxTransformer2DModel" else 1
        return int(self.config.get("in_channels", 4 if "UNet" in self.architecture else 16 * packing)) // packing

    @property
    def compression(self) -> tuple[int, int]:
        """How many frames, and how many pixels along a side, the VAE turns into one latent."""
        vae, name = self.vae or {}, self.architecture
        if known := next((known for prefix, known in _COMPRESSIONS.items() if name.startswith(prefix)), None):
            return known
        levels = vae.get("block_out_channels") or vae.get("encoder_block_out_channels")
        usual = 2 ** (len(levels) - 1) if levels else 32 if name.startswith("SanaTransformer") else 8
        pixels = vae.get("scale_factor_spatial") or vae.get("spatial_compression_ratio") or usual
        frames = vae.get("temporal_compression_ratio") or vae.get("scale_factor_temporal") or 4
        return 1 if name.startswith(_FRAME_BY_FRAME) else int(frames), int(pixels)


def factory_model(reference: str) -> Model:
    """Only the command's --trace option gets here, so a name in a table or a profile can never run code."""
    file, _, name = reference.rpartition(":")
    if not file.endswith(".py") or not name.isidentifier():
        raise InputError("trace", reference, "names no function", "Write FILE.py:FACTORY, such as model.py:build.")
    if not Path(file).is_file():
        raise InputError("file", file, "does not exist", "Check the path.")
    return Model(f"{Path(file).absolute()}:{name}", {})


def load_model(workload: Workload) -> Model:
    if workload.config and workload.config.get("model_type") != sketch.MODEL_TYPE:
        return _from_configs(workload.model or "the given config", workload.config)
    if workload.config or (workload.parameters and not workload.model):
        return Model(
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
    if _HUB_ID.fullmatch(name) and not Path(name).parent.is_dir():
        return _from_hub(name)
    if "/" in name:
        raise InputError("model", name, "does not exist", "Check the path.")
    fix = f"{suggest(name, catalogue_names())} A hub id or a folder works too."
    raise InputError("model", name, "is not in the catalogue", fix)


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
    files = {role: download(name, f"{role}/config.json") for role in COMPONENT_FOLDERS if role in index}
    return _pipeline(name, {role: _read_config(file) for role, file in files.items() if file}, index)


def _from_configs(name: str, configs: Mapping[str, Any]) -> Model:
    if "model_type" in configs and "_class_name" not in configs:
        return Model(name, dict(configs))
    parts = {"denoiser": configs} if "_class_name" in configs else configs
    parts = {role: dict(config) for role, config in parts.items() if isinstance(config, Mapping)}
    denoiser = next((parts[role] for role in DENOISER_FOLDERS if "_class_name" in parts.get(role, ())), None)
    if denoiser is None:
        problem = "has neither a model_type nor a denoiser with a _class_name"
        raise InputError("model", name, problem, "Use a config that transformers or diffusers saved.")
    encoders = tuple(parts[role] for role in sorted(parts) if role.startswith("text_encoder"))
    return Model(name, denoiser, parts.get("vae"), encoders)
