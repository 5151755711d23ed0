"""The convolutional networks of Stable Diffusion: the UNet and the VAE. A pixel is a row, a channel a column."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from cumulus_predictor.formula import layers, ops
from cumulus_predictor.formula.tape import Tensor

Config = Mapping[str, Any]

_DEFAULT_CHANNELS = (320, 640, 1280, 1280)
_DEFAULT_DOWN = ("CrossAttnDownBlock2D",) * 3 + ("DownBlock2D",)
_DEFAULT_UP = ("UpBlock2D",) + ("CrossAttnUpBlock2D",) * 3
_VARIANTS = ("class_embed_type", "dual_cross_attention", "only_cross_attention", "time_cond_proj_dim")


def knows_unet(config: Config) -> bool:
    blocks = {*config.get("down_block_types", ()), *config.get("up_block_types", ())}
    return (
        blocks <= {*_DEFAULT_DOWN, *_DEFAULT_UP}
        and not any(config.get(key) for key in _VARIANTS)
        and config.get("addition_embed_type") in (None, "text_time")
        and config.get("mid_block_type", "UNetMidBlock2DCrossAttn") == "UNetMidBlock2DCrossAttn"
        and isinstance(config.get("layers_per_block", 2), int)
    )


def unet(config: Config, latents: Tensor, text: Tensor) -> Tensor:
    tape = latents.tape
    channels = config.get("block_out_channels", _DEFAULT_CHANNELS)
    resnets = config.get("layers_per_block", 2)
    levels = list(
        zip(
            channels,
            _per_level(config.get("attention_head_dim", 8), len(channels)),  # It holds the number of heads.
            _per_level(config.get("transformer_layers_per_block", 1), len(channels)),
            strict=True,
        )
    )
    time = embed_condition(latents, channels[0], 4 * channels[0])
    if config.get("addition_embed_type"):
        time = ops.add(time, embed_condition(latents, config["projection_class_embeddings_input_dim"], time.width))
    if config.get("encoder_hid_dim"):
        text = layers.linear("encoder_hid_proj", text, config["cross_attention_dim"], bias=True)
    attend = partial(_spatial_transformer, text=text, linear=config.get("use_linear_projection", False))

    x = layers.convolution(latents, channels[0], 3)
    skips = [x]
    for index, kind in enumerate(config.get("down_block_types", _DEFAULT_DOWN)):
        width, heads, depth = levels[index]
        for _ in range(resnets):
            (x,) = tape.block(partial(_resnet, width, time), x)
            if kind.startswith("CrossAttn"):
                x = attend(x, heads, depth)
            skips.append(x)
        if index < len(levels) - 1:
            x = layers.convolution(x, width, 3, x.rows // 4)
            skips.append(x)
    width, heads, depth = levels[-1]
    (x,) = _resnet(width, time, x)
    (x,) = tape.block(partial(_resnet, width, time), attend(x, heads, depth))
    for kind in config.get("up_block_types", _DEFAULT_UP):
        width, heads, depth = levels.pop()
        mine, skips = skips[-resnets - 1 :], skips[: -resnets - 1]
        for skip in reversed(mine):
            x = ops.concatenate(x, skip)
            (x,) = tape.block(partial(_resnet, width, time), x)
            if kind.startswith("CrossAttn"):
                x = attend(x, heads, depth)
        if levels:
            x = _upsample(x, skips[-1].rows)
    return layers.convolution(ops.saving_input(layers.group_norm(x)), config.get("out_channels", 4), 3)


def _per_level(value: int | list[int], count: int) -> list[int]:
    return [value] * count if isinstance(value, int) else value


def embed_condition(like: Tensor, features: int, width: int) -> Tensor:
    """The small MLP that turns a timestep or a pooled prompt into one vector for each sample."""
    x = Tensor(like.tape, like.tape.plan.batch_size, features, like.itemsize)
    x = ops.saving_input(layers.linear("linear_1", x, width, bias=True, head=True))
    return layers.linear("linear_2", x, width, bias=True, head=True)


def _resnet(width: int, time: Tensor | None, x: Tensor) -> tuple[Tensor]:
    branch = ops.saving_input(layers.group_norm(x))
    branch = layers.convolution(branch, width, 3)
    if time:
        branch = ops.add(branch, layers.linear("time_emb_proj", ops.saving_input(time), width, bias=True))
    branch = layers.group_norm(branch)
    branch = ops.saving_input(branch)
    branch = layers.convolution(branch, width, 3)
    if x.width != width:
        x = layers.convolution(x, width, 1)
    return (ops.scale(ops.add(x, branch)),)


def _upsample(x: Tensor, rows: int) -> Tensor:
    x = ops.raised(x)
    return layers.convolution(x.tape.record(Tensor(x.tape, rows, x.width, x.itemsize), (x,)), x.width, 3)


def _spatial_transformer(residual: Tensor, heads: int, depth: int, text: Tensor, linear: bool) -> Tensor:
    x = layers.group_norm(residual)
    x = layers.linear("proj_in", x, x.width, bias=True) if linear else layers.convolution(x, x.width, 1)
    for _ in x.tape.stack(depth):
        (x,) = x.tape.block(partial(_transformer_block, heads, text), x)
    if linear:
        x = ops.copy(layers.linear("proj_out", x, x.width, bias=True))
    else:
        x = layers.convolution(ops.copy(x), x.width, 1)
    return ops.add(x, residual)


def _transformer_block(heads: int, text: Tensor, x: Tensor) -> tuple[Tensor]:
    normed = layers.layer_norm(x)
    attended = _attention(normed, normed, heads)
    x = ops.add(attended, x)
    normed = layers.layer_norm(x)
    attended = _attention(normed, text, heads)
    x = ops.add(attended, x)
    normed = layers.layer_norm(x)
    return (ops.add(layers.linear("net.2", _geglu(normed), x.width, bias=True), x),)


def _geglu(x: Tensor) -> Tensor:
    value, gate = ops.split(layers.linear("net.0.proj", x, 8 * x.width, bias=True), 4 * x.width, 4 * x.width)
    return ops.multiply(value, ops.saving_input(gate))


def _attention(x: Tensor, source: Tensor, heads: int, bias: bool = False) -> Tensor:
    query = layers.linear("to_q", x, x.width, bias=bias)
    key, value = layers.linear("to_k", source, x.width, bias=bias), layers.linear("to_v", source, x.width, bias=bias)
    attended = attend(query, key, value, heads)
    return ops.scale(layers.linear("to_out.0", attended, x.width, bias=True))


def attend(query: Tensor, key: Tensor, value: Tensor, heads: int) -> Tensor:
    """Attention as diffusers calls it: no mask, no dropout."""
    plan = query.tape.plan
    query, key, value = ops.lowered(query), ops.lowered(key), ops.lowered(value)
    if plan.attention != "eager":
        return ops.fused_attention(query, key, value, heads)
    scores = ops.matmul(query, key, query.rows * heads, key.rows // plan.batch_size)
    scores = ops.cast(ops.softmax(scores), query.itemsize)
    return ops.copy(ops.matmul(scores, value, query.rows, query.width))


def encode_images(config: Config, pixels: Tensor) -> Tensor:
    """The VAE's encoder."""
    channels = config.get("block_out_channels", (64,))
    x = layers.convolution(pixels, channels[0], 3)
    for index, width in enumerate(channels):
        _level_input = x  # The encoder's own variable holds it until the level is done.
        for _ in range(config.get("layers_per_block", 1)):
            (x,) = _resnet(width, None, x)
        if index < len(channels) - 1:
            x = layers.convolution(ops.scale(x), width, 3, x.rows // 4)  # Padded first.
    x = layers.convolution(ops.saving_input(layers.group_norm(_middle(x))), 2 * config.get("latent_channels", 4), 3)
    if config.get("use_quant_conv", True):
        x = layers.convolution(x, x.width, 1)
    return ops.reduce(x, x.rows, x.width // 2)


def decode_latents(config: Config, latents: Tensor) -> Tensor:
    """The VAE's decoder."""
    channels = config.get("block_out_channels", (64,))
    if config.get("use_post_quant_conv", True):
        latents = layers.convolution(latents, latents.width, 1)
    x = _middle(layers.convolution(latents, channels[-1], 3))
    for index, width in enumerate(reversed(channels)):
        _level_input = x
        for _ in range(config.get("layers_per_block", 1) + 1):
            (x,) = _resnet(width, None, x)
        if index < len(channels) - 1:
            x = _upsample(x, 4 * x.rows)
    return layers.convolution(ops.saving_input(layers.group_norm(x)), 3, 3)


def _middle(x: Tensor) -> Tensor:
    (x,) = _resnet(x.width, None, x)
    normed = layers.group_norm(x)
    x = ops.add(_attention(normed, normed, 1, bias=True), x)
    return _resnet(x.width, None, x)[0]
