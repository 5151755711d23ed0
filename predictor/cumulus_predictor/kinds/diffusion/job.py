"""Any pipeline of the diffusers library whose denoiser takes the usual arguments."""

import inspect
from dataclasses import replace
from typing import Any

import diffusers
import torch
import transformers

from cumulus.errors import InputError
from cumulus_predictor.jobs import adapters
from cumulus_predictor.jobs.loop import DTYPES, NO_CHECKPOINTING, ModelJob, autocast
from cumulus_predictor.kinds.diffusion import denoisers
from cumulus_predictor.kinds.diffusion.sizes import latent_size, pipeline_of, vae_itemsize
from cumulus_predictor.kinds.language.job import read_config
from cumulus_predictor.plan import Plan


def build(plan: Plan, device: str) -> ModelJob:
    """Call it with `device` as the default device."""
    workload, model = plan.workload, pipeline_of(plan)
    dtype, frozen_dtype = DTYPES[plan.weights_dtype], DTYPES[plan.compute_dtype]
    denoiser = _diffusers_model(model.config).to(dtype)
    model = replace(model, config={**denoiser.config, **model.config})  # With the library's defaults.
    notes = adapters.prepare(denoiser, plan)
    checkpointing = workload.gradient_checkpointing and plan.training
    if checkpointing and not denoiser._supports_gradient_checkpointing:
        notes.append(NO_CHECKPOINTING)
    elif checkpointing:
        denoiser.enable_gradient_checkpointing()

    vae = None
    if model.vae and workload.vae != "cached":
        trained = workload.vae == "trained" and plan.training
        vae = _diffusers_model(model.vae).requires_grad_(False)
        vae.to(dtype if trained else torch.float32 if vae_itemsize(plan) == 4 else frozen_dtype)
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
        latents = torch.randn(denoisers.latent_shape(plan, model), device=device, dtype=frozen_dtype)
        if vae is not None and plan.training:
            latents = latents + _run(vae, plan, device, _encode_images)
        noise = torch.randn_like(latents)
        noisy = latents + noise
        text = torch.randn(plan.batch_size, plan.sequence_length, model.text_width, device=device, dtype=frozen_dtype)
        for encoder in encoders:
            text = text + _run(encoder, plan, device, _encode_text)
        with autocast(plan, device):
            prediction = denoiser(**denoisers.arguments(denoiser, plan, noisy, text), return_dict=False)[0]
        if not plan.training:
            return (prediction if vae is None else _decode(vae, plan, device)), None
        prediction = torch.stack(prediction) if isinstance(prediction, list) else prediction
        return prediction.float().square().mean(), (prediction, noise, latents, text)

    return ModelJob(denoiser, forward, [*([vae] if vae is not None else []), *encoders], notes=notes)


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
    return any(isinstance(layer, torch.nn.Conv3d) for layer in vae.encoder.modules())


def _encode_images(vae: Any, plan: Plan, device: str) -> Any:
    batch, frames = plan.batch_size, plan.workload.frames or 1
    leading = (batch, 3, frames) if _is_video_vae(vae) else (batch * frames if pipeline_of(plan).is_video else batch, 3)
    pixels = torch.randn(*leading, *plan.image_shape, device=device, dtype=vae.dtype)
    encoded = vae.encode(pixels)[0]
    return encoded if isinstance(encoded, torch.Tensor) else encoded.mode()


def _decode(vae: Any, plan: Plan, device: str) -> Any:
    channels = vae.config.get("latent_channels") or vae.config.get("z_dim")
    frames, *size = latent_size(plan)
    leading = (plan.batch_size, channels, frames) if _is_video_vae(vae) else (plan.batch_size * frames, channels)
    options = {"num_frames": frames} if "num_frames" in inspect.signature(vae.decode).parameters else {}
    return vae.decode(torch.randn(*leading, *size, device=device, dtype=vae.dtype), **options)[0]


def _encode_text(encoder: Any, plan: Plan, device: str) -> Any:
    length = encoder.config.max_position_embeddings if _is_clip(encoder) else plan.sequence_length
    body = encoder if _is_clip(encoder) or "Encoder" in type(encoder).__name__ else encoder.base_model
    return body(input_ids=torch.full((plan.batch_size, length), 5, device=device))[0]
