"""The model that a recipe names, and its adapters."""

import re
from typing import Any

from cumulus.errors import InputError
from cumulus_predictor.catalogue.models import HUB_ID, catalogued, find_model
from cumulus_predictor.recipes.draft import RecipeDraft
from cumulus_predictor.recipes.gaps import ADDS_MUCH, SAVES_STATE
from cumulus_predictor.recipes.keys import KeyEntry

_LAYER_NAME = re.compile(r"[\w.-]+")


def read_model(draft: RecipeDraft, entry: KeyEntry) -> str:
    """Returns the type that its weights are stored in."""
    if not entry:
        raise InputError(entry.name, None, "is missing", "Name the model there.")
    draft.copy("model", entry)
    name = draft.values["model"]
    if (folder := draft.find(name)) and (folder / "config.json").is_file():
        draft.values["model"] = name = str(folder)
    try:
        model = find_model(name)
    except UnicodeError:
        raise InputError(entry.label, name, "is no path in this locale", "Use a UTF-8 locale.") from None
    except InputError:
        # Recipes often name a mirror of a gated model.
        if folder or not HUB_ID.fullmatch(name) or not (alike := catalogued(name.partition("/")[2])):
            raise
        draft.notes.append(f"{name} could not be read, so the catalogue's {alike.name} stands for it.")
        draft.values["model"], model = alike.name, alike
    if model.config.get("vision_config") or model.config.get("audio_config"):
        draft.leave_out("the images or sounds in the data", ADDS_MUCH)
    if not model.config.get("is_encoder_decoder"):
        draft.values["head"] = "causal-lm"  # The tools load it so, whatever it was saved as.
    draft.config = model.config.get("text_config") or model.config
    return str(model.config_value("dtype", "torch_dtype") or "fp32")


def read_targets(draft: RecipeDraft, entry: KeyEntry, default: str | None = None) -> None:
    """PEFT takes a regular expression too, which counts as every layer."""
    names: Any = entry.value.replace(",", " ").split() if isinstance(entry.value, str) else entry.value
    if isinstance(names, list) and not all(_LAYER_NAME.fullmatch(str(name)) for name in names):
        draft.set("lora_targets", "all-linear", entry)
        draft.leave_out(entry, SAVES_STATE)
    elif names or default:
        draft.set("lora_targets", names or default, entry)
