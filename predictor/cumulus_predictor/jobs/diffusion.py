"""Any pipeline of the diffusers library whose denoiser takes the usual arguments."""

import inspect
from typing import Any

import diffusers
import torch
import transformers

from cumulus.errors import InputError
from cumulus_predictor.jobs import adapters
from cumulus_predictor.jobs.language import read_config
from cumulus_predictor.jobs.loop import DTYPES, Job, autocast
from cumulus_predictor.plan import Plan

_PACKED = ("Flux", "Chroma", "QwenImage")
"""These take 2 x 2 latent pixels as one token."""
_SDXL_TIME_IDS = 6


def build(plan: Plan, device: str) -> Job:
    """Call it with `device` as the default device."""
    workload, model = plan.workload, plan.model
    dtype, frozen_dtype = DTYPES[plan.weights_dtype], DTYPES[plan.compute_dtype]
    denoiser = _diffusers_model(model.config).to(dtype)
    notes = adapters.prepare(denoiser, plan)
    checkpointing = workload.gradient_checkpointing and plan.training
    if checkpointing:
        denoiser.enable_gradient_checkpointing()

    vae = None
    if model.vae and workload.vae != "cached":
        trained = workload.vae == "trained" and plan.training
        vae = _diffusers_model(model.vae).requires_grad_(False)
        vae.to(dtype if trained else torch.float32 if plan.vae_size == 4 else frozen_dtype)
        vae.encoder.requires_grad_(trained)
    encoders = [] if workload.text_encoder == "cached" else [_text_encoder(config) for config in model.text_encoders]
    for encoder in encoders:
        if workload.text_encoder == "trained" and plan.training and _is_clip(encoder):
            adapters.prepare(encoder.to(dtype), plan, quantize=False)
            if checkpointing:
                encoder.gradient_checkpointing_enable({"use_reentrant": False})
        else:
            encoder.to(frozen_dtype).eval().requires_grad_(False)

    def forward() -> tuple[torch.Tensor, object]:
        latents = torch.randn(_latent_shape(plan), device=device, dtype=frozen_dtype)
        if vae is not None and plan.training:
            latents = latents + _run(vae, plan, device, _encode_images)
        noise = torch.randn_like(latents)
        noisy = latents + noise
        text = torch.randn(plan.batch_size, plan.sequence_length, model.text_width, device=device, dtype=frozen_dtype)
        for encoder in encoders:
            text = text + _run(encoder, plan, device, _encode_text)
        with autocast(plan, device):
            prediction = denoiser(**_arguments(denoiser, plan, noisy, text), return_dict=False)[0]
        if not plan.training:
            return (prediction if vae is None else _decode(vae, plan, device)), None
        prediction = torch.stack(prediction) if isinstance(prediction, list) else prediction
        return prediction.float().square().mean(), (prediction, noise, latents, text)

    return Job(denoiser, forward, [*([vae] if vae is not None else []), *encoders], notes=notes)


def _diffusers_model(config: dict[str, Any]) -> Any:
    name = str(config.get("_class_name"))
    model_class = getattr(diffusers, name, None)
    if not (isinstance(model_class, type) and issubclass(model_class, diffusers.ModelMixin)):
        problem = f"is not a model of diffusers {diffusers.__version__}"
        raise InputError("_class_name", name, problem, "Upgrade diffusers, or trace your own code with --trace.")
    accepted = inspect.signature(model_class.__init__).parameters
    return model_class.from_config({key: value for key, value in config.items() if key in accepted})


def _text_encoder(values: dict[str, Any]) -> Any:
    config = read_config(values)
    model_class = getattr(transformers, str((values.get("architectures") or [""])[0]), None)
    known = isinstance(model_class, type) and issubclass(model_class, transformers.PreTrainedModel)
    return model_class(config) if known else transformers.AutoModel.from_config(config)  # type: ignore[misc]


def _is_clip(encoder: Any) -> bool:
    return bool(encoder.config.model_type == "clip_text_model")


def _run(network: Any, plan: Plan, device: str, encode: Any) -> torch.Tensor:
    """One number that depends on the network's output, so that gradients reach it if it is trained."""
    if any(parameter.requires_grad for parameter in network.parameters()):
        with autocast(plan, device):
            return torch.mean(encode(network, plan, device)).to(DTYPES[plan.compute_dtype])
    with torch.no_grad():
        return torch.mean(encode(network, plan, device)).to(DTYPES[plan.compute_dtype])


def _is_video_vae(vae: Any) -> bool:
    return any(isinstance(layer, torch.nn.Conv3d) for layer in vae.modules())


def _encode_images(vae: Any, plan: Plan, device: str) -> Any:
    frames = [plan.workload.frames or 1] if _is_video_vae(vae) else []
    pixels = torch.randn(plan.batch_size, 3, *frames, *plan.image_shape, device=device, dtype=vae.dtype)
    encoded = vae.encode(pixels)[0]
    return encoded if isinstance(encoded, torch.Tensor) else encoded.mode()


def _decode(vae: Any, plan: Plan, device: str) -> Any:
    channels = vae.config.get("latent_channels") or vae.config.get("z_dim")
    shape = plan.latent_shape if _is_video_vae(vae) else plan.latent_shape[1:]
    return vae.decode(torch.randn(plan.batch_size, channels, *shape, device=device, dtype=vae.dtype))[0]


def _encode_text(encoder: Any, plan: Plan, device: str) -> Any:
    length = encoder.config.max_position_embeddings if _is_clip(encoder) else plan.sequence_length
    body = encoder if _is_clip(encoder) or "Encoder" in type(encoder).__name__ else encoder.base_model
    return body(input_ids=torch.full((plan.batch_size, length), 5, device=device))[0]


def _latent_shape(plan: Plan) -> tuple[int, ...]:
    name, batch, (frames, height, width) = plan.model.architecture, plan.batch_size, plan.latent_shape
    config = plan.model.config
    if name.startswith(_PACKED):
        return batch, (height // 2) * (width // 2), config.get("in_channels", 128 if "Flux2" in name else 64)
    if name.startswith("LTX"):
        return batch, frames * height * width, config.get("in_channels", 128)
    if name.startswith("CogVideoX"):
        frames += -frames % (config.get("patch_size_t") or 1)
        return batch, frames, plan.model.latent_channels, height, width
    if name.endswith("3DModel") or name.startswith("ZImage"):
        return batch, plan.model.latent_channels, frames, height, width
    return batch, plan.model.latent_channels, height, width


def _arguments(denoiser: Any, plan: Plan, latents: torch.Tensor, text: torch.Tensor) -> dict[str, Any]:
    """A value for each argument that the denoiser is known to need, by its name."""
    config, name, batch, device = denoiser.config, plan.model.architecture, plan.batch_size, latents.device
    frames, height, width = plan.latent_shape
    per_sample = torch.ones(batch, device=device, dtype=latents.dtype)
    mask = torch.ones(batch, plan.sequence_length, device=device, dtype=torch.bool)
    axes = len(config.get("axes_dims_rope") or range(3))
    ids = (batch,) if name.startswith("Flux2") else ()
    offered: dict[str, Any] = {
        **dict.fromkeys(("sample", "hidden_states"), latents),
        **dict.fromkeys(("timestep", "t"), per_sample),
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
    if "UNet" not in name:
        offered["encoder_attention_mask"] = mask
    if name.startswith("DiT"):
        offered["class_labels"] = torch.zeros(batch, dtype=torch.long, device=device)
    if config.get("addition_embed_type") == "text_time":
        pooled = config.projection_class_embeddings_input_dim - _SDXL_TIME_IDS * config.addition_time_embed_dim
        conditions = {"text_embeds": text.new_zeros(batch, pooled), "time_ids": text.new_zeros(batch, _SDXL_TIME_IDS)}
        offered["added_cond_kwargs"] = conditions
    elif name.startswith("PixArt"):
        offered["added_cond_kwargs"] = {"resolution": text.new_ones(batch, 2), "aspect_ratio": text.new_ones(batch, 1)}
    if config.get("use_rotary_positional_embeddings"):
        tokens = latents.shape[1] // (config.get("patch_size_t") or 1) * (height // 2) * (width // 2)
        offered["image_rotary_emb"] = tuple(torch.zeros(2, tokens, config.attention_head_dim, device=device))
    return {key: offered[key] for key in inspect.signature(denoiser.forward).parameters if key in offered}
