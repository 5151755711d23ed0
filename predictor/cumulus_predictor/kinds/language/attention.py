"""An attention layer of the transformers library: projections, positions, the cache and one of three kernels."""

from dataclasses import dataclass

from cumulus_predictor.formula import layers, ops
from cumulus_predictor.formula.tape import Tensor
from cumulus_predictor.kinds.language.shapes import Shape
from cumulus_predictor.memory.timeline import KV_CACHE

_QUERY_IS_A_VIEW_FROM = {"opt": (4, 49), "biogpt": (4, 52)}


@dataclass(frozen=True)
class Context:
    """What the layers of one stack share during a forward pass."""

    shape: Shape
    keys: int
    """How many tokens each query sees."""
    mask: Tensor | None = None
    rotary_table: Tensor | None = None
    position_bias: Tensor | None = None
    cache: list[Tensor] | None = None


def attention(context: Context, x: Tensor, memory: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
    """The layer's output, and the attention weights, which an eager layer returns too and so keeps alive."""
    shape, plan = context.shape, x.tape.plan
    query_width, key_width = shape.heads * shape.head_size, shape.kv_heads * shape.head_size
    *projections, output_name = shape.attention_names
    if len(projections) == 1:
        together = layers.linear(projections[0], x, query_width + 2 * key_width, bias=shape.qkv_bias)
        query, key, value = ops.split(together, query_width, key_width, key_width)
        del together
    else:
        query = layers.linear(projections[0], x, query_width, bias=shape.qkv_bias)
        if shape.qk_norm:
            query = layers.rms_norm(query, shape.norm, shape.heads)
        key = layers.linear(projections[1], memory or x, key_width, bias=shape.qkv_bias)
        if shape.qk_norm:
            key = layers.rms_norm(key, shape.norm, shape.kv_heads)
        value = layers.linear(projections[2], memory or x, key_width, bias=shape.qkv_bias)
    if table := context.rotary_table:
        query, key = layers.rotate(query, table, shape.rotary), layers.rotate(key, table, shape.rotary)
    if context.cache is not None:
        key, value = _cached(context.cache, key, value)
    if key.itemsize > value.itemsize and not x.tape.autocast:  # Rotated by a wider table.
        query, key = ops.cast(query, value.itemsize), ops.cast(key, value.itemsize)
    weights = None
    if plan.attention == "eager":
        result, weights = _eager(context, query, key, value)
    else:
        result = _fused(context, query, key, value)
    return layers.linear(output_name, result, shape.hidden, bias=shape.output_bias), weights


def _cached(cache: list[Tensor], key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    """A model fills its KV cache in training too, unless checkpointing has turned that off."""
    tape = key.tape
    if tape.plan.cache_copies:
        key, value = ops.copy(key), ops.copy(value)
    if not tape.plan.training:
        tape.timeline.kinds[key.number] = tape.timeline.kinds[value.number] = KV_CACHE
    if not tape.is_going_back:
        cache += [key, value]
    return key, value


def _repeated(x: Tensor, width: int, shape: Shape) -> Tensor:
    """Grouped keys or values, once for each query head. A single head is expanded without a copy."""
    if x.width == width:
        return x
    if shape.kv_heads == 1:
        return x.tape.record(Tensor(x.tape, x.rows, width, x.itemsize, base=x), (x,))
    return x.tape.record(x.like(width), (x,))


def _fused(context: Context, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    shape, tape, plan = context.shape, query.tape, query.tape.plan
    mask = None
    if plan.attention == "flash":
        narrow = min(query.itemsize, tape.autocast or tape.component.itemsize)
        query, key, value = ops.cast(query, narrow), ops.cast(key, narrow), ops.cast(value, narrow)
    else:
        mask = context.position_bias or context.mask
        grouped = plan.groups_keys and not mask and key.width != query.width
        if grouped and (tape.autocast or query.itemsize) > 2:
            return _unfused(context, query, key, value)
        if not grouped:
            key, value = _repeated(key, query.width, shape), _repeated(value, query.width, shape)
        query, key, value = ops.lowered(query), ops.lowered(key), ops.lowered(value)
        if context.position_bias and context.position_bias.base:  # The kernel cannot read a permuted view.
            mask = ops.copy(context.position_bias)
        if mask:  # The kernel takes an additive mask in the query's type, so a boolean one is converted in each layer.
            mask = ops.cast(mask, query.itemsize)
    attended = ops.fused_attention(query, key, value, shape.heads, mask)
    # Joining a partly rotated query puts it in the order of its heads, and so did two older models' `contiguous`.
    is_by_head = 0 < shape.rotary < 1 or plan.transformers < _QUERY_IS_A_VIEW_FROM.get(shape.family, (0, 0))
    return ops.regrouped(attended) if is_by_head and not mask else attended


def _unfused(context: Context, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Only the flash kernel takes grouped keys, and it takes only 16 bits. In fp32, SDPA writes the scores out."""
    key, value = (x.tape.record(x.like(query.width), (x,)) for x in (key, value))
    scores = ops.matmul(ops.scale(query), ops.scale(key), query.rows * context.shape.heads, context.keys)
    return ops.copy(ops.matmul(ops.softmax(scores), value, query.rows, query.width))


def _eager(context: Context, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    """Every step makes a tensor of heads x tokens x tokens."""
    shape, plan = context.shape, query.tape.plan
    key, value = _repeated(key, query.width, shape), _repeated(value, query.width, shape)
    scores = ops.matmul(_batched(query), _batched(key), query.rows * shape.heads, context.keys)
    scores = ops.scale(scores)
    if shape.caps_scores:
        scores = ops.scale(scores)
        scores = ops.saving_output(scores)
        scores = ops.scale(scores)
    if context.position_bias:
        scores = ops.add(scores, context.position_bias)
    if context.mask:
        scores = ops.add(scores, context.mask)
    if shape.family == "opt" and plan.transformers < (4, 50):
        scores = ops.saving_input(scores)  # It clamped the masked scores.
    if shape.relative_positions and plan.transformers < (5, 0):
        scores = ops.cast(ops.softmax(ops.cast(scores, ops.FP32)), query.itemsize)
    elif shape.fp32_softmax:
        scores = ops.cast(ops.softmax(scores, in_fp32=True), query.itemsize)
    else:
        scores = ops.softmax(scores)
        if shape.family == "gpt2":
            scores = ops.cast(scores, value.itemsize)
    scores = ops.dropout(scores, shape.attention_dropout)
    return ops.copy(ops.matmul(scores, _batched(value), query.rows, query.width)), scores


def _batched(x: Tensor) -> Tensor:
    """A batched product needs each head's rows side by side, so it copies a slice of a wider tensor."""
    return ops.copy(x) if x.base and x.tape.plan.batched else x
