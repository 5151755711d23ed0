"""Decoders, encoders, encoder-decoders and vision transformers, from the embeddings to the loss."""

from dataclasses import replace
from functools import partial

from cumulus_predictor.formula import layers, ops
from cumulus_predictor.formula.ops import FP32, INDEX
from cumulus_predictor.formula.passes import Forward, SweepTraits
from cumulus_predictor.formula.tape import OVERWRITE, Component, Operation, Tape, Tensor
from cumulus_predictor.kinds.language.attention import Context, attention
from cumulus_predictor.kinds.language.losses import head_loss
from cumulus_predictor.kinds.language.shapes import Shape, read_shape
from cumulus_predictor.memory.timeline import ACTIVATIONS, LOGITS
from cumulus_predictor.plan import Plan

_CHUNK_TOKENS = 128
_MOST_CHUNKS = 64
_CLASSES = 2
_ENDS = {"embed_tokens", "lm_head"}
"""The modules to save that the formula knows, as Llama and its kin name them."""


def forward_of(plan: Plan) -> Forward | None:
    shape = read_shape(plan.model.config)
    if not shape or (
        plan.modules_to_save and not (shape.norm in ("rms", "gemma") and {*plan.modules_to_save} <= _ENDS)
    ):
        return None
    return partial(_against_reference if plan.runs_reference else _forward, shape=shape)


def sweep_traits(plan: Plan) -> SweepTraits:
    length_varies = plan.loss != "chunked"
    shape = read_shape(plan.model.config) if plan.attention == "sdpa" and length_varies else None
    masks_window = bool(shape and shape.window and plan.sequence_length >= shape.window)
    copies_slices = plan.batched and plan.attention == "eager"
    return SweepTraits(length_varies, branches=(plan.padded, copies_slices, masks_window))


def _against_reference(tape: Tape, shape: Shape) -> tuple[Tensor, object]:
    """DPO scores the same answers once more, without gradients, while the model's own activations wait."""
    result = _forward(tape, shape)
    if tape.plan.has_reference_model:
        component = Component(tape.component.itemsize, sharded=True)
    else:
        component = tape.component
        tape.restart()
    outer = tape.component, tape.tracking
    tape.component, tape.tracking = component, False
    _forward(tape, shape)
    tape.component, tape.tracking = outer
    return result


def _forward(tape: Tape, shape: Shape) -> tuple[Tensor, object]:
    """The loss, and the other outputs that the model returns with it."""
    plan = tape.plan
    always_caches = shape.family == "gpt_bigcode" and plan.transformers < (4, 54)
    is_uncached = (
        plan.server
        or plan.compares_pairs
        or plan.loss == "tiled"
        or (tape.component.checkpointed and not always_caches)
    )
    cache: list[Tensor] | None = None if is_uncached else []
    tokens = Tensor(tape, plan.batch_size * plan.sequence_length, 1, INDEX)
    if shape.patch:
        table, length = None, (plan.image_shape[0] // shape.patch) * (plan.image_shape[1] // shape.patch) + 1
        hidden = _stack(shape, _embed_patches(tape, shape, length), length, shape.layers, None)
    else:
        table = ops.shared(tape.parameter(shape.vocabulary, shape.embedding_width or shape.hidden, embeds_tokens=True))
        hidden = encode(shape, _saved("embed_tokens", table), plan.sequence_length, cache if shape.causal else None)
    memory = None
    if table and shape.decoder_layers:
        decoder, memory = replace(shape, causal=True), hidden
        embedded = _embed(decoder, table, plan.decoder_length)
        hidden = _stack(decoder, embedded, plan.decoder_length, shape.decoder_layers, cache, memory)
        del embedded
    tape.kind = LOGITS
    loss, logits = _head(shape, hidden, table)
    tape.kind = ACTIVATIONS
    cached = [*(cache or ())]
    if cache:  # Checkpointed blocks hold on to the list, but only the outputs hold its tensors.
        cache.clear()
    return loss, (logits, cached, memory, tokens)


def _saved(name: str, weight: Tensor) -> Tensor:
    """PEFT trains a copy of a module to save, and keeps the frozen original beside it."""
    tape = weight.tape
    if name not in tape.plan.modules_to_save:
        return weight
    return tape.parameter(weight.rows, weight.width, trained=tape.plan.training, embeds_tokens=name == "embed_tokens")


def encode(shape: Shape, table: Tensor, length: int, cache: list[Tensor] | None = None) -> Tensor:
    """From token ids to the last hidden state."""
    return _stack(shape, _embed(shape, table, length), length, shape.layers, cache)


def _embed(shape: Shape, table: Tensor, length: int) -> Tensor:
    tape = table.tape
    x = ops.embedding(table, tape.plan.batch_size * length)
    if tape.component.checkpointed and tape.tracking and not x.node:
        # Checkpointing makes frozen embeddings ask for a gradient, which then stays as long as they do.
        x.node = Operation(x)
        tape.keep_until_backward_ends(x)
    if shape.embedding_width:
        x = layers.linear("project_in", x, shape.hidden)
    if shape.token_types:
        x = ops.add(x, ops.embedding(tape.parameter(shape.token_types, shape.hidden), x.rows))
    if shape.learned_positions:
        x = ops.add(x, ops.embedding(tape.parameter(shape.learned_positions, shape.hidden), length))
    if shape.embedding_norm:
        x = layers.layer_norm(x)
    return ops.dropout(x, shape.embedding_dropout)


def _embed_patches(tape: Tape, shape: Shape, length: int) -> Tensor:
    batch, (height, width) = tape.plan.batch_size, tape.plan.image_shape
    pixels = Tensor(tape, batch * height * width, 3, tape.component.itemsize)
    tape.keep_until_backward_ends(pixels)
    patches = layers.convolution(pixels, shape.hidden, shape.patch, rows=batch * (length - 1))
    x = ops.concatenate(patches, ops.embedding(tape.parameter(1, shape.hidden), batch), rows=True)
    return ops.dropout(ops.add(x, tape.parameter(length, shape.hidden)), shape.embedding_dropout)


def _stack(
    shape: Shape, embedded: Tensor, length: int, depth: int, cache: list[Tensor] | None, memory: Tensor | None = None
) -> Tensor:
    tape, plan = embedded.tape, embedded.tape.plan
    own = _context(shape, embedded, length, cache)
    windowed = own
    if (
        shape.window
        and (plan.workload.sequence_length or 0) >= shape.window
        and plan.attention == "sdpa"
        and not own.mask
    ):
        windowed = replace(own, mask=Tensor(tape, embedded.rows, length, plan.mask_size(embedded.itemsize)))
    cross = None
    if memory:
        cross = Context(shape, plan.sequence_length, cache=cache)
        if shape.relative_positions:  # T5 adds a bias of zeros where it has none.
            bias = Tensor(tape, shape.heads * length, plan.sequence_length, tape.autocast or embedded.itemsize)
            cross = replace(cross, position_bias=_with_mask(bias))
    x = embedded
    alike = windowed is own or shape.windowed_share == 1
    for index, _ in enumerate(tape.stack(depth) if alike else range(depth)):
        # Windowed layers are spread evenly among the others.
        slides = int((index + 1) * shape.windowed_share) > int(index * shape.windowed_share)
        (x,) = tape.block(partial(_block, windowed if slides else own, cross, memory), x)
    if shape.layout != "post":
        x = _norm(shape, x)
    if shape.embedding_width:
        x = layers.linear("project_out", x, shape.embedding_width)
    return ops.dropout(x, shape.activation_dropout)


def _context(shape: Shape, x: Tensor, length: int, cache: list[Tensor] | None) -> Context:
    tape, plan = x.tape, x.tape.plan
    mask = bias = None
    if plan.attention == "eager" and shape.causal:
        mask = Tensor(tape, x.rows, length, x.itemsize)
    elif plan.attention == "sdpa" and (plan.padded or shape.family == "falcon"):
        mask = Tensor(tape, x.rows, length, plan.mask_size(x.itemsize))
    if shape.relative_positions:
        buckets, values = Tensor(tape, length, length, INDEX), tape.parameter(32, shape.heads)
        bias = tape.record(Tensor(tape, length * length, shape.heads, values.itemsize), (values,), buckets)
        bias = _with_mask(ops.reshape(bias, shape.heads * length, length))
    table_size = FP32 if shape.family == "gpt_neox" and plan.transformers < (4, 45) else x.itemsize
    table = Tensor(tape, 2 * length, shape.head_size, table_size) if shape.rotary else None
    return Context(shape, length, mask, table, bias, cache)


def _with_mask(bias: Tensor) -> Tensor:
    """Older releases add the attention mask to T5's position bias once, which repeats it for each sample."""
    plan = bias.tape.plan
    if plan.transformers >= (5, 0):
        return bias
    return bias.tape.record(Tensor(bias.tape, plan.batch_size * bias.rows, bias.width, plan.weight_size), (bias,))


def _norm(shape: Shape, x: Tensor) -> Tensor:
    return layers.layer_norm(x) if shape.norm == "layer" else layers.rms_norm(x, shape.norm)


def _block(own: Context, cross: Context | None, memory: Tensor | None, x: Tensor) -> tuple[Tensor]:
    shape = own.shape
    _old_buffers(x.tape, shape)
    if shape.layout.startswith("parallel"):
        normed = _norm(shape, x)
        attended, _weights = attention(own, normed)
        attended = ops.dropout(attended, shape.residual_dropout)
        if shape.layout == "parallel-split":
            normed = _norm(shape, x)
        mixed = ops.dropout(_feed_forward(shape, normed), shape.residual_dropout)
        return (ops.add(ops.add(mixed, attended), x),)
    branch = _enter(shape, x)
    branch, _weights = attention(own, branch)
    x = _join(shape, x, branch, dropout=shape.family != "distilbert")
    if cross:
        branch = _enter(shape, x)
        branch, _cross_weights = attention(cross, branch, memory)
        x = _join(shape, x, branch)
    del branch
    branch = _enter(shape, x)
    branch = _feed_forward(shape, branch)
    return (_join(shape, x, branch),)


def _old_buffers(tape: Tape, shape: Shape) -> None:
    """Older releases gave each layer its own causal mask and rotary tables, for the longest possible sequence."""
    release = tape.plan.transformers
    if (shape.family == "gpt2" and release < (5, 0)) or (shape.family == "gpt_neox" and release < (4, 48)):
        tape.parameter(shape.longest, shape.longest, itemsize=1, trained=False)
    if shape.rotary and release < ((4, 41) if shape.family == "llama" else (4, 42)):
        tape.parameter(2 * shape.longest, int(shape.rotary * shape.head_size), trained=False)


def _enter(shape: Shape, x: Tensor) -> Tensor:
    return x if shape.layout == "post" else _norm(shape, x)


def _join(shape: Shape, residual: Tensor, branch: Tensor, dropout: bool = True) -> Tensor:
    if shape.layout == "sandwich":
        branch = _norm(shape, branch)
    if shape.scales_branches:
        branch = ops.scale(branch)
    x = ops.add(residual, ops.dropout(branch, dropout and shape.residual_dropout))
    if shape.family == "t5" and x.itemsize == 2 and x.tape.plan.computes_in_fp16:
        x = ops.saving_input(x)  # Clamped to fp16's range.
    return _norm(shape, x) if shape.layout == "post" else x


def _feed_forward(shape: Shape, x: Tensor) -> Tensor:
    if not shape.experts:
        return _mlp(shape, x)
    plan = x.tape.plan
    routing = ops.softmax(layers.linear("gate", x, shape.experts, head=True), in_fp32=True)
    if plan.transformers >= (5, 0) or plan.quantization == "mxfp4":
        return _grouped_experts(shape, x, routing)
    # One module for each expert. Routing is taken to be even.
    result = x.like()
    rows = x.rows * shape.experts_per_token // shape.experts
    for _ in range(shape.experts):
        chosen = x.tape.record(Tensor(x.tape, rows, x.width, x.itemsize), (x,), scratch=(x.size,))
        weighted = ops.multiply(_mlp(shape, chosen), ops.cast(ops.reduce(routing, rows), x.itemsize))
        result = x.tape.record(Tensor(x.tape, x.rows, x.width, x.itemsize, base=result), (result, weighted), weighted)
    return result


def _grouped_experts(shape: Shape, x: Tensor, routing: Tensor) -> Tensor:
    """All experts in two stacked weights, applied to the tokens sorted by expert.

    Autocast leaves these alone, and bitsandbytes does not quantise them.
    """
    tape = x.tape
    rows = x.rows * shape.experts_per_token
    autocast, tape.autocast = tape.autocast, 0
    chosen = tape.record(Tensor(tape, rows, x.width, x.itemsize), (x,))
    inner = _by_experts(shape, chosen, 2 * shape.inner)
    gate, up = ops.split(inner, shape.inner, shape.inner)
    inner = ops.multiply(layers.activation(shape.activation, gate), up)
    del gate, up
    inner = _by_experts(shape, inner, x.width)
    inner = ops.saving_input(inner)  # Back in the tokens' order.
    tape.autocast = autocast
    return ops.cast(ops.reduce(ops.multiply(inner, ops.reduce(routing, rows)), x.rows, x.width), x.itemsize)


def _by_experts(shape: Shape, x: Tensor, features: int) -> Tensor:
    tape, plan = x.tape, x.tape.plan
    if not (plan.packing and plan.packs_experts and tape.component.quantized):
        return ops.matmul(x, tape.parameter(shape.experts * features, x.width), x.rows, features)
    layers.packed_weight(tape, shape.experts * features, x.width, plan.packing)
    return tape.record(x.like(features), (x,))


def _mlp(shape: Shape, x: Tensor) -> Tensor:
    *entries, exit_name = shape.mlp_names
    project = partial(layers.linear, x=x, bias=shape.mlp_bias)
    if len(entries) == 2 and x.tape.plan.workload.liger:
        inner = ops.fused_gate(project(entries[0], features=shape.inner), project(entries[1], features=shape.inner))
    elif len(entries) == 2:
        inner = layers.activation(shape.activation, project(entries[0], features=shape.inner))
        inner = ops.multiply(inner, project(entries[1], features=shape.inner))
    elif shape.gated:
        gate, up = ops.split(project(entries[0], features=2 * shape.inner), shape.inner, shape.inner)
        inner = ops.multiply(up, layers.activation(shape.activation, gate))
    else:
        inner = layers.activation(shape.activation, project(entries[0], features=shape.inner))
    inner = ops.dropout(inner, shape.activation_dropout)
    weight = None
    if x.tape.plan.model.architecture == "t5":  # This layer overflows, so it never loads packed or in fp16.
        weight = x.tape.parameter(shape.hidden, inner.width, itemsize=FP32 if x.tape.plan.loads_in_fp16 else None)
        inner = ops.cast(inner, weight.itemsize)
    return layers.linear(exit_name, inner, shape.hidden, bias=shape.mlp_bias, weight=weight)


def _head(shape: Shape, hidden: Tensor, table: Tensor | None) -> tuple[Tensor, object]:
    tape, plan = hidden.tape, hidden.tape.plan
    if plan.head == "none":
        return ops.total(hidden), hidden
    if plan.head == "classification" or table is None:
        if shape.layout == "post":
            pooled = layers.linear("dense", ops.part(hidden, plan.batch_size, hidden.width), hidden.width, bias=True)
        else:
            pooled = ops.part(hidden, plan.batch_size, hidden.width)
        logits = layers.linear("classifier", pooled, _CLASSES, bias=True, head=True)
        return ops.cross_entropy(logits), logits
    if plan.head == "masked-lm" and not shape.causal:
        hidden = layers.linear("transform", hidden, shape.hidden, bias=True, head=True)
        hidden = layers.layer_norm(layers.activation(shape.activation, hidden))
    weight = table if shape.tied else ops.shared(tape.parameter(shape.vocabulary, hidden.width))
    weight = _saved("lm_head", weight)
    if not plan.training:
        last = ops.part(hidden, plan.batch_size, hidden.width) if shape.causal or shape.decoder_layers else hidden
        logits = _logits(shape, last, weight)
        return logits, logits
    if plan.loss == "chunked":
        return _chunked_loss(shape, hidden, weight)
    if plan.loss in ("fused", "tiled"):
        return _head_loss(hidden, weight), None
    logits = _logits(shape, hidden, weight)
    if plan.loss == "sum":
        return ops.total(logits), logits
    if plan.head != "causal-lm" and not shape.causal:
        return ops.cross_entropy(logits), logits
    # The spike: fp32 copies of batch x tokens x vocabulary. Older releases made one more, shifted by a token.
    if plan.transformers < (4, 46) and shape.norm != "layer":
        logits = ops.cast(logits, max(FP32, logits.itemsize))
    wide = logits
    if plan.transformers >= (4, 49) or shape.norm != "layer":
        wide = ops.cast(logits, max(FP32, logits.itemsize))
    if plan.transformers >= (4, 49):
        return ops.cross_entropy(wide), logits
    return ops.cross_entropy(ops.copy(ops.part(wide, wide.rows, wide.width))), logits


def _logits(shape: Shape, hidden: Tensor, weight: Tensor) -> Tensor:
    logits = layers.linear("lm_head", hidden, shape.vocabulary, bias=shape.head_bias, weight=weight, head=True)
    if shape.scales_branches:
        logits = ops.scale(logits)
    if shape.caps_logits:
        logits = ops.scale(logits)
        logits = ops.saving_output(logits)
        logits = ops.scale(logits)
    return logits


def _head_loss(hidden: Tensor, weight: Tensor) -> Tensor:
    tape = hidden.tape
    loss = head_loss(
        tape.plan, hidden.rows, hidden.width, weight.rows, weight_size=weight.itemsize, trained=bool(weight.node)
    )
    saved = [
        hidden.like(),
        *([weight.like()] if loss.is_differentiated_early and weight.node and tape.tracking else []),
    ]
    tape.timeline.pulse(LOGITS, *loss.forward_scratch)
    output = Tensor(tape, 1, 1, FP32)
    if loss.is_differentiated_early:
        return tape.record(output, (hidden, weight), saved, rule=OVERWRITE)
    return tape.record(output, (hidden, weight), saved, loss.backward_scratch)


def chunk_count(length: int) -> int:
    return min(_MOST_CHUNKS, -(-length // _CHUNK_TOKENS))


def _chunked_loss(shape: Shape, hidden: Tensor, weight: Tensor) -> tuple[Tensor, object]:
    """The head and the loss, a few tokens at a time and without the fp32 copy: only one chunk's gradients are live."""
    tape, plan = hidden.tape, hidden.tape.plan
    count = chunk_count(plan.sequence_length)
    weight = ops.lowered(weight)
    chunks = [
        ops.matmul(ops.part(hidden, hidden.rows // count, hidden.width), weight, hidden.rows // count, shape.vocabulary)
        for _ in range(count)
    ]
    losses = [ops.cross_entropy(chunk) for chunk in chunks]
    return tape.record(Tensor(tape, 1, 1, FP32), losses), chunks
