"""A transformers config, and what follows from it."""

from collections.abc import Mapping
from typing import Any

from cumulus_predictor.kinds.language import sketch
from cumulus_predictor.kinds.model import Model

_USUAL_LENGTH = 2048
_HINTED_SIZES = {
    "num_layers": ("num_hidden_layers", 1024),
    "hidden_dim": ("hidden_size", 2**20),
    "num_heads": ("num_attention_heads", 2**16),
    "vocab_size": ("vocab_size", 2**24),
}
_LIMITS = {hint: largest for hint, (_, largest) in _HINTED_SIZES.items()}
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


class Transformer(Model):
    kind, architecture_type = "language", "transformer"
    size_hints = _LIMITS
    often_has_trainer = True

    @classmethod
    def from_configs(cls, name: str, configs: Mapping[str, Any]) -> "Transformer | None":
        return cls(name, dict(configs)) if "model_type" in configs and "_class_name" not in configs else None

    @classmethod
    def hinted(cls, hints: Mapping[str, Any], parameters: int, catalogued: Mapping[str, int]) -> dict[str, Any]:
        sizes = {key: hints[hint] for hint, (key, _) in _HINTED_SIZES.items() if hint in hints}
        return {"config": {"model_type": sketch.MODEL_TYPE, **sizes}, "parameters": parameters or None}

    def usual_values(self) -> dict[str, Any]:
        config, family = self.config, str(self.config["model_type"])
        classes = config.get("architectures")
        class_name = str(classes[0]) if isinstance(classes, list) and classes else ""
        head = next((head for suffix, head in _HEAD_SUFFIXES.items() if class_name.endswith(suffix)), None)
        vision = config.get("vision_config") or {}
        if family in _TWO_TOWERS or (head == "none" and vision):
            text_length = config.get("text_config", {}).get("max_position_embeddings", 77)
            return {
                "head": "none",
                "image_size": vision.get("image_size", 224),
                "sequence_length": min(text_length, 77),
            }
        if "vocab_size" not in config and ("image_size" in config or "num_channels" in config or family == "vit"):
            return {"head": head or "classification", "image_size": config.get("image_size") or 224}
        if config.get("is_encoder_decoder") or family in ("t5", "mt5", "bart", "whisper"):
            head = head or "seq2seq"
        longest = self.config_value("max_position_embeddings", "n_positions")
        length = min(longest if isinstance(longest, int) else _USUAL_LENGTH, _USUAL_LENGTH)
        if family in (*_ENCODERS, "t5"):
            length = min(length, 512)
        return {"head": head or ("masked-lm" if family in _ENCODERS else "causal-lm"), "sequence_length": length}
