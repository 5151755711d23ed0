"""The diffusion transformers of Stable Diffusion 3 and FLUX.1, in which image and text tokens attend together."""

from dataclasses import dataclass
from functools import partial
from itertools import groupby

from cumulus_predictor.formula import layers, ops
from cumulus_predictor.formula.ops import FP32
from cumulus_predictor.formula.tape import Tensor
from cumulus_predictor.kinds.diffusion.unet import Config, attend, embed_condition

_TIMESTEP_FEATURES = 256
_IMAGE_PROJECTIONS = ("to_q", "to_k", "to_v")
_TEXT_PROJECTIONS = ("add_q_proj", "add_k_proj", "add_v_proj")


@dataclass(frozen=True)
class _Context:
    heads: int
    time: Tensor
    qk_norm: bool
    rotary_table: Tensor | None = None
    """FLUX has one, and also uses PyTorch's fused RMS norm where SD 3 has diffusers' own."""


def sd3(config: Config, latents: Tensor, text: Tensor) -> Tensor:
    tape = latents.tape
    heads, depth = config.get("num_attention_heads", 18), config.get("num_layers", 18)
    width, patch = heads * config.get("attention_head_dim", 64), config.get("patch_size", 2)
    tape.parameter(config.get("pos_embed_max_size", 96) ** 2, width, trained=False)
    x = ops.scale(layers.convolution(latents, width, patch, latents.rows // patch**2))
    time = ops.add(
        embed_condition(latents, _TIMESTEP_FEATURES, width),
        embed_condition(latents, config.get("pooled_projection_dim", 2048), width),
    )
    text = layers.linear("context_embedder", text, width, bias=True)
    context = _Context(heads, time, bool(config.get("qk_norm")))
    blocks = [(index in config.get("dual_attention_layers", ()), index == depth - 1) for index in range(depth)]
    for (dual, last), alike in groupby(blocks):
        for _ in tape.stack(len(list(alike))):
            x, text = tape.block(partial(_double_block, context, dual=dual, last=last), x, text)
    return _project_out(x, time, patch**2 * (config.get("out_channels") or latents.width))


def flux(config: Config, latents: Tensor, text: Tensor) -> Tensor:
    tape = latents.tape
    heads, head_size = config.get("num_attention_heads", 24), config.get("attention_head_dim", 128)
    width = heads * head_size
    packed = ops.reshape(latents, latents.rows // 4, 4 * latents.width)
    x = layers.linear("x_embedder", packed, width, bias=True)
    time = embed_condition(latents, _TIMESTEP_FEATURES, width)
    if config.get("guidance_embeds"):
        time = ops.add(time, embed_condition(latents, _TIMESTEP_FEATURES, width))
    time = ops.add(time, embed_condition(latents, config.get("pooled_projection_dim", 768), width))
    text = layers.linear("context_embedder", text, width, bias=True)
    table = Tensor(tape, 2 * (x.rows + text.rows) // tape.plan.batch_size, head_size, FP32)
    context = _Context(heads, time, True, table)
    for _ in tape.stack(config.get("num_layers", 19)):
        x, text = tape.block(partial(_double_block, context), x, text)
    for _ in tape.stack(config.get("num_single_layers", 38)):
        x, text = tape.block(partial(_single_block, context), x, text)
    return _project_out(x, time, config.get("out_channels") or packed.width)


def _project_out(x: Tensor, time: Tensor, features: int) -> Tensor:
    return layers.linear("proj_out", _modulate(x, _modulation(time, 2)), features, bias=True, head=True)


def _modulation(time: Tensor, vectors: int) -> Tensor:
    """One sample's shifts, scales and gates. They are small, so a single view stands for them all."""
    projected = layers.linear("linear", ops.saving_input(time), vectors * time.width, bias=True)
    return ops.part(projected, time.rows, time.width)


def _modulate(x: Tensor, modulation: Tensor) -> Tensor:
    return _scale_and_shift(layers.layer_norm(x, affine=False), modulation)


def _scale_and_shift(normed: Tensor, modulation: Tensor) -> Tensor:
    return ops.add(ops.multiply(normed, modulation), modulation)


def _double_block(
    context: _Context, x: Tensor, text: Tensor, dual: bool = False, last: bool = False
) -> tuple[Tensor, Tensor]:
    """Image and text have their own weights. In SD 3's last block, the text only serves as keys and values."""
    modulation = _modulation(context.time, 9 if dual else 6)
    plain = layers.layer_norm(x, affine=False)
    normed = _scale_and_shift(plain, modulation)
    normed_again = _scale_and_shift(plain, modulation) if dual else None
    del plain
    text_modulation = _modulation(context.time, 2 if last else 6)
    normed_text = _modulate(text, text_modulation)
    attended, attended_text = _joint_attention(context, normed, normed_text, last)
    attended = ops.multiply(attended, modulation)
    x = ops.add(x, attended)
    if normed_again:
        query, key, value = _project(context, normed_again, _IMAGE_PROJECTIONS)
        again = layers.linear("to_out.0", attend(query, key, value, context.heads), x.width, bias=True)
        del query, key, value
        again = ops.multiply(again, modulation)
        x = ops.add(x, again)
    del normed
    normed = _modulate(x, modulation)
    mixed = ops.multiply(_feed_forward(normed), modulation)
    x = ops.add(x, mixed)
    if attended_text:
        attended_text = ops.multiply(attended_text, text_modulation)
        text = ops.add(text, attended_text)
        normed_text = _modulate(text, text_modulation)
        text = ops.add(text, ops.multiply(_feed_forward(normed_text), text_modulation))
    return x, text


def _joint_attention(context: _Context, x: Tensor, text: Tensor, last: bool) -> tuple[Tensor, Tensor | None]:
    parts = _project(context, x, _IMAGE_PROJECTIONS)
    text_parts = _project(context, text, _TEXT_PROJECTIONS)
    for index in range(3):
        parts[index] = ops.concatenate(text_parts[index], parts[index], rows=True)
    attended = _rotate_and_attend(context, parts)
    if not context.rotary_table:  # SD 3 joins the two head by head.
        attended = ops.regrouped(attended)
    image_rows, text_rows = ops.part(attended, x.rows, x.width), ops.part(attended, text.rows, x.width)
    if x.tape.plan.batched:  # Only one sample's slice is contiguous.
        image_rows, text_rows = ops.copy(image_rows), ops.copy(text_rows)
    image_result = layers.linear("to_out.0", image_rows, x.width, bias=True)
    return image_result, None if last else layers.linear("to_add_out", text_rows, x.width, bias=True)


def _single_block(context: _Context, x: Tensor, text: Tensor) -> tuple[Tensor, Tensor]:
    """One set of weights for both, with attention and MLP side by side."""
    joined = ops.concatenate(text, x, rows=True)
    modulation = _modulation(context.time, 3)
    normed = _modulate(joined, modulation)
    inner = ops.saving_input(layers.linear("proj_mlp", normed, 4 * x.width, bias=True))
    attended = _rotate_and_attend(context, _project(context, normed, _IMAGE_PROJECTIONS))
    both = ops.concatenate(attended, inner)
    both = ops.multiply(layers.linear("proj_out", both, x.width, bias=True), modulation)
    both = ops.add(joined, both)
    if x.tape.plan.computes_in_fp16 and both.itemsize == 2:
        both = ops.saving_input(both)  # Clamped to fp16's range.
    return ops.part(both, x.rows, x.width), ops.part(both, text.rows, x.width)


def _project(context: _Context, x: Tensor, names: tuple[str, ...]) -> list[Tensor]:
    parts = [layers.linear(name, x, x.width, bias=True) for name in names]
    for index in range(2 if context.qk_norm else 0):
        if context.rotary_table:
            weight = x.tape.parameter(1, x.width // context.heads)
            parts[index] = ops.normalize(parts[index], weight, statistics=x.rows * context.heads)
        else:
            parts[index] = layers.rms_norm(parts[index], "t5", context.heads)
    return parts


def _rotate_and_attend(context: _Context, parts: list[Tensor]) -> Tensor:
    if table := context.rotary_table:
        for index in range(2):
            parts[index] = _rotate(parts[index], table)
    return ops.cast(attend(parts[0], parts[1], parts[2], context.heads), parts[0].itemsize)


def _rotate(x: Tensor, table: Tensor) -> Tensor:
    """Rotary positions, computed in fp32."""
    turned = ops.scale(x)
    wide = ops.add(ops.multiply(ops.cast(x, FP32), table), ops.multiply(ops.cast(turned, FP32), table))
    return ops.cast(wide, x.itemsize)


def _feed_forward(x: Tensor) -> Tensor:
    inner = ops.saving_input(layers.linear("net.0.proj", x, 4 * x.width, bias=True))
    return layers.linear("net.2", inner, x.width, bias=True)
