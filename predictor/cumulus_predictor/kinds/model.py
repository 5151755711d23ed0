"""What the predictor asks of a model. A kind answers by deriving from this, in a folder of its own."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from importlib import import_module
from typing import Any, ClassVar

Config = dict[str, Any]
ODD_CONFIG_ERRORS = (ArithmeticError, AttributeError, LookupError, OSError, TypeError, ValueError)
"""A config can hold anything, so code that reads one may raise any of these."""


@dataclass(frozen=True)
class Model:
    """Beside its class, a kind has two modules that are loaded only when they are needed.

    `formula` has `forward_of(plan)` and `sweep_traits(plan)`, and `job` has `build(plan, device)`.
    """

    name: str
    config: Config
    sketched: bool = False
    """Parts of the shape were made up to fit a few hints."""
    uncounted: tuple[str, ...] = ()
    """Networks that a pipeline's index lists, and that are not known or have no config."""

    kind: ClassVar[str]
    """The name of its folder."""
    architecture_type: ClassVar[str | None] = None
    """What a job's hints call it."""
    size_hints: ClassVar[Mapping[str, int]] = {}
    """The counts in `model_architecture` that `hinted` reads, each with its limit."""
    usual_lora_targets: ClassVar[tuple[str, ...]] = ("q_proj", "v_proj")
    settled: ClassVar[tuple[str, ...]] = ()
    """Settings that the model itself decides, so that leaving them open need not widen the bound."""
    follows_transformers: ClassVar[bool] = True
    """Whether checkpointing and PEFT's k-bit preparation go as they do in that library."""
    often_has_trainer: ClassVar[bool] = False

    @classmethod
    def from_configs(cls, name: str, configs: Mapping[str, Any]) -> "Model | None":
        """None if they are not of this kind."""
        return None

    @classmethod
    def hinted(cls, hints: Mapping[str, Any], parameters: int, catalogued: Mapping[str, int]) -> dict[str, Any]:
        """The settings that stand for a model without a name. `catalogued` has the parameters of those with one."""
        return {}

    @property
    def configs(self) -> tuple[Config, ...]:
        return (self.config,)

    @cached_property
    def as_text(self) -> str:
        """Equal for models with the same configs."""
        return json.dumps(self.configs)

    def config_value(self, *keys: str) -> Any:
        """The first of `keys` that is set. A model with several towers may set it only for its text."""
        configs = self.config, self.config.get("text_config") or {}
        return next((config[key] for config in configs for key in keys if config.get(key)), None)

    @property
    def is_factory(self) -> bool:
        return not self.config

    @property
    def architecture(self) -> str:
        return str(self.config.get("_class_name") or self.config.get("model_type", "custom"))

    @property
    def smallest_image(self) -> object:
        return self.config.get("patch_size")

    def usual_values(self) -> dict[str, Any]:
        """For the settings that matter to this kind, where a workload leaves them open."""
        return {}

    def notes(self, settings: Any) -> list[str]:
        return []

    def module(self, name: str) -> Any:
        return import_module(f"{__package__}.{self.kind}.{name}")
