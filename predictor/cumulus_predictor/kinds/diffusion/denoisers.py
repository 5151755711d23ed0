"""Made-up inputs for the denoisers of the diffusers library, which differ in their layouts and their arguments."""

import inspect
from collections.abc import Callable
from typing import Any

import torch

from cumulus.errors import InputError
from cumulus_predictor.kinds.diffusion.model import Pipeline
from cumulus_predictor.kinds.diffusion.sizes import latent_size
from cumulus_predictor.plan import Plan

Arguments = dict[str, Any]

_PACKED = ("Flux", "Chroma", "QwenImage", "Bria", "LongCatImage", "OvisImage")
"""These take 2 x 2 latent pixels as one token."""
_FRAMES_FIRST = ("CogVideoX", "UNetSpatioTemporal")
_SDXL_TIME_IDS = 6
_SIGLIP_TOKENS = 729
_BYT5_TOKENS = 256


def latent_shape(plan: Plan, model: Pipeline) -> tuple[int, ...]:
    batch, (frames, height, width) = plan.batch_size, latent_size(plan)
    name, config = model.architecture, model.config
    if name.startswith(_PACKED):
        return batch, (height // 2) * (width // 2), config["in_channels"]
    if name.startswith("LTX"):
        return batch, frames * height * width, config["in_channels"]
    if name.startswith(_FRAMES_FIRST):
        frames += -frames % (config.get("patch_size_t") or 1)
        return batch, frames, model.latent_channels, height, width
    if model.is_video or name.startswith("ZImage"):
        return batch, model.latent_channels, frames, height, width
    return batch, model.latent_channels, height, width


def arguments(denoiser: Any, plan: Plan, latents: torch.Tensor, text: torch.Tensor) -> Arguments:
    """A value for each argument that the denoiser is known to need, by its name."""
    name = plan.model.architecture
    offered = _usual(denoiser.config, plan, latents, text)
    for prefix, own in _OWN.items():
        if name.startswith(prefix):
            offered |= own(denoiser.config, latents, text)
    taken = inspect.signature(denoiser.forward).parameters
    needed = (key for key, it in taken.items() if it.default is it.empty and it.kind is it.POSITIONAL_OR_KEYWORD)
    if unknown := [key for key in needed if key not in offered]:
        problem = f"needs inputs that its config does not describe ({', '.join(unknown)})"
        raise InputError("model class", name, problem, f"Size your script with {plan.rehearsal_command}.")
    return {key: offered[key] for key in taken if key in offered}


def _usual(config: Any, plan: Plan, latents: torch.Tensor, text: torch.Tensor) -> Arguments:
    name, batch, device = plan.model.architecture, plan.batch_size, latents.device
    frames, height, width = latent_size(plan)
    per_sample = latents.new_ones(batch)
    axes = len(config.get("axes_dims_rope") or range(3))
    ids = (batch,) if name.startswith("Flux2") else ()
    offered: Arguments = {
        **dict.fromkeys(("sample", "hidden_states"), latents),
        **dict.fromkeys(("timestep", "timesteps", "t"), per_sample),
        **dict.fromkeys(("original_size", "target_size", "crop_coords"), latents.new_ones(batch, 2)),
        "x": list(latents),
        "cap_feats": list(text),
        "encoder_hidden_states": text,
        "guidance": per_sample if config.get("guidance_embeds") else None,
        "pooled_projections": text.new_zeros(batch, config.get("pooled_projection_dim") or 1),
        "img_ids": torch.zeros(*ids, latents.shape[1], axes, device=device),
        "txt_ids": torch.zeros(*ids, plan.sequence_length, axes, device=device),
        "img_shapes": [(1, height // 2, width // 2)] * batch,
        "num_frames": frames,
        "height": height,
        "width": width,
    }
    if "UNet" not in name and not name.startswith("Latte"):
        offered["encoder_attention_mask"] = _mask(text)
    if config.get("addition_embed_type") == "text_time":
        pooled = config.projection_class_embeddings_input_dim - _SDXL_TIME_IDS * config.addition_time_embed_dim
        conditions = {"text_embeds": text.new_zeros(batch, pooled), "time_ids": text.new_zeros(batch, _SDXL_TIME_IDS)}
        offered["added_cond_kwargs"] = conditions
    if config.get("use_rotary_positional_embeddings"):
        tokens = latents.shape[1] // (config.get("patch_size_t") or 1) * (height // 2) * (width // 2)
        offered["image_rotary_emb"] = _rotary_tables(config, tokens, device)
    return offered


def _mask(text: torch.Tensor) -> torch.Tensor:
    return torch.ones(text.shape[:2], device=text.device, dtype=torch.bool)


def _rotary_tables(config: Any, tokens: int, device: torch.device) -> tuple[torch.Tensor, ...]:
    return tuple(torch.zeros(2, tokens, config.attention_head_dim, device=device))


def _dit(_config: Any, latents: torch.Tensor, _text: torch.Tensor) -> Arguments:
    return {"class_labels": torch.zeros(len(latents), dtype=torch.long, device=latents.device)}


def _pixart(_config: Any, _latents: torch.Tensor, text: torch.Tensor) -> Arguments:
    sizes = {"resolution": text.new_ones(len(text), 2), "aspect_ratio": text.new_ones(len(text), 1)}
    return {"added_cond_kwargs": sizes}


def _stable_video(config: Any, _latents: torch.Tensor, text: torch.Tensor) -> Arguments:
    """It is conditioned on one embedding of an image."""
    count = config.projection_class_embeddings_input_dim // config.addition_time_embed_dim
    return {"encoder_hidden_states": text[:, :1], "added_time_ids": text.new_zeros(len(text), count)}


def _animate_diff(_config: Any, latents: torch.Tensor, text: torch.Tensor) -> Arguments:
    return {"encoder_hidden_states": text.repeat_interleave(latents.shape[2], dim=0)}


def _hidream(config: Any, _latents: torch.Tensor, text: torch.Tensor) -> Arguments:
    """Each block reads another layer of a Llama."""
    t5_width, llama_width = config.caption_channels
    return {
        "encoder_hidden_states_t5": text.new_zeros(*text.shape[:2], t5_width),
        "encoder_hidden_states_llama3": text.new_zeros(max(config.llama_layers) + 1, *text.shape[:2], llama_width),
        "pooled_embeds": text.new_zeros(len(text), config.text_emb_dim),
        "img_ids": None,
    }


def _hunyuan_dit(config: Any, latents: torch.Tensor, text: torch.Tensor) -> Arguments:
    """Its config fixes the lengths of both prompts."""
    batch, tokens = len(text), latents[0, 0].numel() // config.patch_size**2
    clip = text.new_zeros(batch, config.text_len, config.cross_attention_dim)
    t5 = text.new_zeros(batch, config.text_len_t5, config.cross_attention_dim_t5)
    return {
        "encoder_hidden_states": clip,
        "text_embedding_mask": _mask(clip),
        "encoder_hidden_states_t5": t5,
        "text_embedding_mask_t5": _mask(t5),
        "image_meta_size": text.new_zeros(batch, _SDXL_TIME_IDS),
        "style": torch.zeros(batch, dtype=torch.long, device=text.device),
        "image_rotary_emb": _rotary_tables(config, tokens, text.device),
    }


def _hunyuan_glyphs(config: Any, _latents: torch.Tensor, text: torch.Tensor) -> Arguments:
    """HunyuanImage and HunyuanVideo 1.5 also take the prompt's letters from ByT5, and the latter an image."""
    if not config.text_embed_2_dim:
        return {}
    glyphs = text.new_zeros(len(text), _BYT5_TOKENS, config.text_embed_2_dim)
    image = text.new_zeros(len(text), _SIGLIP_TOKENS, config.get("image_embed_dim") or 0)
    return {"encoder_hidden_states_2": glyphs, "encoder_attention_mask_2": _mask(glyphs), "image_embeds": image}


_OWN: dict[str, Callable[[Any, torch.Tensor, torch.Tensor], Arguments]] = {
    "DiT": _dit,
    "PixArt": _pixart,
    "UNetSpatioTemporal": _stable_video,
    "UNetMotion": _animate_diff,
    "HiDream": _hidream,
    "HunyuanDiT": _hunyuan_dit,
    "HunyuanImage": _hunyuan_glyphs,
    "HunyuanVideo15": _hunyuan_glyphs,
}
