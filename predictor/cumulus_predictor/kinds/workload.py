"""Everything about a job that decides how much GPU memory it needs, and the kinds of model that there are."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from cumulus_predictor.kinds.declaration import Setting
from cumulus_predictor.kinds.diffusion.model import Pipeline
from cumulus_predictor.kinds.diffusion.settings import DiffusionSettings
from cumulus_predictor.kinds.factory.model import Factory
from cumulus_predictor.kinds.language.model import Transformer
from cumulus_predictor.kinds.language.settings import LanguageSettings
from cumulus_predictor.kinds.model import Model
from cumulus_predictor.kinds.readers import precision_dtypes
from cumulus_predictor.kinds.settings import CommonSettings

KINDS: dict[str, type[Model]] = {model.kind: model for model in (Transformer, Pipeline, Factory)}
"""Each is asked in turn whether a config is one of its own."""


@dataclass(frozen=True, kw_only=True)
class Workload(DiffusionSettings, LanguageSettings, CommonSettings):
    """One GPU's share of a job. None means "not known": the predictor assumes a value and says so.

    Values may be given as people type them (`"1,024"`, `"TRUE"`, `torch.bfloat16`), and are stored in one spelling.

    >>> Workload(model="gpt2", sequence_length="1,024", weights_dtype="bfloat16").to_dict()
    {'model': 'gpt2', 'sequence_length': 1024, 'weights_dtype': 'bf16'}
    """

    def __post_init__(self) -> None:
        for name, default in _DEFAULTS.items():
            value = getattr(self, name)
            if value is not default:
                blank = value is None or (isinstance(value, str) and not value.strip())
                object.__setattr__(self, name, default if blank else SETTINGS[name].read(name, value))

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
        return {name: list(value) if isinstance(value, tuple) else value for name, value in values.items()}

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> "Workload":
        """The inverse of `to_dict`. Keys that are not fields are skipped, except `precision`.

        That takes one of Lightning's names, and fills whichever of the two dtypes is not given.
        """
        known = {name: value for name, value in values.items() if name in _DEFAULTS and value != ""}
        if values.get("precision") not in (None, ""):
            job = cls(**{name: known[name] for name in ("mode", "lora_rank") if name in known})
            frozen = job.mode != "training" or bool(job.lora_rank)
            weights, autocast = precision_dtypes(values["precision"], frozen=frozen)
            known["weights_dtype"] = known.get("weights_dtype") or weights
            known["autocast_dtype"] = known.get("autocast_dtype") or autocast
        return cls(**known)


SETTINGS: dict[str, Setting] = {item.name: item.metadata["setting"] for item in fields(Workload)}
_DEFAULTS = {item.name: item.default for item in fields(Workload)}
