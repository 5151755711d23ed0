"""A diffusion step: encode the images and the prompts unless they are cached, denoise, and compare with the noise."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from cumulus_predictor.formula import layers, ops
from cumulus_predictor.formula.ops import FP32
from cumulus_predictor.formula.passes import Forward, SweepTraits
from cumulus_predictor.formula.tape import Component, Tape, Tensor
from cumulus_predictor.kinds.diffusion import dit, unet
from cumulus_predictor.kinds.diffusion.model import Pipeline
from cumulus_predictor.kinds.diffusion.sizes import frozen_itemsize, latent_size, pipeline_of, vae_itemsize
from cumulus_predictor.kinds.language.formula import encode
from cumulus_predictor.kinds.language.shapes import Shape, read_shape
from cumulus_predictor.plan import Plan

_DENOISERS: dict[str, Callable[[unet.Config, Tensor, Tensor], Tensor]] = {
    "UNet2DConditionModel": unet.unet,
    "SD3Transformer2DModel": dit.sd3,
    "FluxTransformer2DModel": dit.flux,
}


def forward_of(plan: Plan) -> Forward | None:
    """None unless the formula covers every part of this pipeline that is on the GPU."""
    model = pipeline_of(plan)
    is_known = (
        model.architecture in _DENOISERS
        and not plan.modules_to_save
        and (model.architecture != "UNet2DConditionModel" or unet.knows_unet(model.config))
        and (plan.workload.text_encoder == "cached" or all(map(read_shape, model.text_encoders)))
        and (plan.workload.vae == "cached" or not model.vae or model.vae.get("_class_name") == "AutoencoderKL")
    )
    return partial(_forward, model=model) if is_known else None


def sweep_traits(plan: Plan) -> SweepTraits:
    return SweepTraits(length_varies=False, branches=plan.batched)


def _forward(tape: Tape, model: Pipeline) -> tuple[Tensor, object]:
    plan = tape.plan
    _, height, width = latent_size(plan)
    latents = _latents(tape, model, plan.batch_size * height * width)
    noise, noisy = latents.like(), ops.scale(latents)
    text = _text(tape, model)
    prediction = _DENOISERS[model.architecture](model.config, noisy, text)
    if not plan.training:
        return _decode(tape, model, latents), None
    error = ops.saving_input(ops.cast(prediction, FP32))
    return ops.reduce(error, 1), (prediction, noise, latents, text)


def _companion(tape: Tape, role: str | None, itemsize: int) -> Component:
    """A trained text encoder or VAE is held like the denoiser. A frozen one is just weights."""
    if role == "trained" and tape.plan.training:
        return replace(tape.component, quantized=False)
    return Component(itemsize)


def _latents(tape: Tape, model: Pipeline, rows: int) -> Tensor:
    plan = tape.plan
    if plan.workload.vae == "cached" or not model.vae or not plan.training:
        return Tensor(tape, rows, model.latent_channels, frozen_itemsize(plan))
    component = _companion(tape, plan.workload.vae, vae_itemsize(plan))
    with tape.running(replace(component, adapted=False, trained=plan.workload.vae == "trained")):
        pixels = Tensor(tape, plan.batch_size * plan.image_shape[0] * plan.image_shape[1], 3, component.itemsize)
        latents = unet.encode_images(model.vae, pixels)
    with tape.running(Component(component.itemsize)):
        # Training never decodes, but the decoder's weights are on the GPU: run it on no pixels.
        unet.decode_latents(model.vae, Tensor(tape, 0, latents.width, latents.itemsize))
    return ops.cast(latents, frozen_itemsize(plan))


def _decode(tape: Tape, model: Pipeline, latents: Tensor) -> Tensor:
    if tape.plan.workload.vae == "cached" or not model.vae:
        return latents
    with tape.running(Component(vae_itemsize(tape.plan))):
        unet.encode_images(model.vae, Tensor(tape, 0, 3, vae_itemsize(tape.plan)))
        return unet.decode_latents(model.vae, ops.cast(latents, vae_itemsize(tape.plan)))


def _text(tape: Tape, model: Pipeline) -> Tensor:
    plan = tape.plan
    encoded = []
    if plan.workload.text_encoder != "cached":
        for config in model.text_encoders:
            if shape := read_shape(config):
                # Training scripts tune the CLIP encoders and leave T5 frozen.
                role = plan.workload.text_encoder if shape.learned_positions else "resident"
                with tape.running(_companion(tape, role, frozen_itemsize(plan))):
                    encoded.append(_encode_text(tape, shape, config))
    text = Tensor(tape, plan.batch_size * plan.sequence_length, model.text_width, frozen_itemsize(plan))
    return tape.record(text, encoded)


def _encode_text(tape: Tape, shape: Shape, config: unet.Config) -> Tensor:
    length = shape.learned_positions or tape.plan.sequence_length
    hidden = encode(shape, tape.parameter(shape.vocabulary, shape.hidden), length)
    if "CLIPTextModelWithProjection" in config.get("architectures", ()):
        pooled = ops.part(hidden, tape.plan.batch_size, hidden.width)
        return ops.add(hidden, layers.linear("text_projection", pooled, config.get("projection_dim", 512), head=True))
    return hidden
