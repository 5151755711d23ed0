"""The settings that only pipelines have."""

from dataclasses import dataclass

from cumulus_predictor.kinds.declaration import choice, count


@dataclass(frozen=True, kw_only=True)
class DiffusionSettings:
    frames: int | None = count("Video frames.", 2**16)
    text_encoder: str | None = choice("resident cached trained")
    vae: str | None = choice("resident cached trained")
