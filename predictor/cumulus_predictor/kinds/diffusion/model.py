"""A pipeline's configs, and what follows from them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from cumulus.errors import InputError
from cumulus_predictor.kinds.diffusion.settings import DiffusionSettings
from cumulus_predictor.kinds.model import Config, Model

DENOISER_FOLDERS = ("unet", "transformer", "denoiser")
_USUAL_PIPELINES = ("sd15", "sdxl", "sd3.5-large", "flux-dev")
# Side in pixels and text tokens, as in each model's own training script.
_DIFFUSION_DEFAULTS = {"SD3Transformer2DModel": (1024, 154), "CogVideoXTransformer3DModel": ("480x720", 226)}
_TEXT_WIDTH_KEYS = (
    *("encoder_hid_dim", "caption_channels", "joint_attention_dim", "text_embed_dim"),
    *("cap_feat_dim", "text_dim", "cross_attention_dim"),
)
# These video models have an image model's VAE, which takes one frame at a time.
_FRAME_BY_FRAME = ("UNetSpatioTemporal", "UNetMotion", "UNet3D", "Latte")
# In frames and pixels, where the VAE's config does not say it in the usual way, or may be left out.
_COMPRESSIONS = {"LTX": (8, 32), "Mochi": (6, 8), "HunyuanVideo15": (4, 16), "HunyuanImage": (1, 32)}


@dataclass(frozen=True)
class Pipeline(Model):
    """`config` is the denoiser's."""

    vae: Config | None = None
    text_encoders: tuple[Config, ...] = ()

    kind = architecture_type = "diffusion"
    usual_lora_targets = ("to_k", "to_out.0", "to_q", "to_v")
    settled = ("sequence_length",)  # By its text encoders.
    follows_transformers = False

    @classmethod
    def from_configs(cls, name: str, configs: Mapping[str, Any]) -> "Pipeline | None":
        parts = {"denoiser": configs} if "_class_name" in configs else configs
        parts = {role: dict(config) for role, config in parts.items() if isinstance(config, Mapping)}
        denoiser = next((parts[role] for role in DENOISER_FOLDERS if "_class_name" in parts.get(role, ())), None)
        encoders = tuple(parts[role] for role in sorted(parts) if role.startswith("text_encoder"))
        return None if denoiser is None else cls(name, denoiser, vae=parts.get("vae"), text_encoders=encoders)

    @classmethod
    def hinted(cls, hints: Mapping[str, Any], parameters: int, catalogued: Mapping[str, int]) -> dict[str, Any]:
        if not parameters:
            problem = "does not say which diffusion model"
            raise InputError("model_architecture", hints, problem, "Add base_model or total_params.")
        nearest = min(
            _USUAL_PIPELINES, key=lambda name: max(catalogued[name] / parameters, parameters / catalogued[name])
        )
        return {"model": nearest, "parameters": parameters}

    @property
    def configs(self) -> tuple[Config, ...]:
        return self.config, self.vae or {}, *self.text_encoders

    @property
    def smallest_image(self) -> int:
        return 2 * self.compression[1]

    @property
    def is_video(self) -> bool:
        return self.architecture.endswith("3DModel") or self.architecture.startswith(_FRAME_BY_FRAME)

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

    def usual_values(self) -> dict[str, Any]:
        image_size, text_tokens = _DIFFUSION_DEFAULTS.get(self.architecture, (1024, 512))
        if "UNet" in self.architecture:
            side = self.config.get("sample_size")
            image_size, text_tokens = (side if isinstance(side, int) else 64) * self.compression[1], 77
        usual = {
            "image_size": image_size,
            "sequence_length": text_tokens,
            "text_encoder": "resident" if self.text_encoders else "cached",
            "vae": "resident" if self.vae else "cached",
        }
        if not self.is_video:
            return usual
        frames = self.config.get("num_frames") or self.config.get("video_length")
        return {**usual, "frames": frames or (16 if self.compression[0] == 1 else 49)}

    def notes(self, settings: DiffusionSettings) -> list[str]:
        return [
            f"The model has no config for its {role}, so that is not counted."
            for role, present in (("text_encoder", self.text_encoders), ("vae", self.vae))
            if getattr(settings, role) != "cached" and not present
        ]
