"""The layers that models are built from, each as its library computes it."""

from cumulus_predictor.formula import ops
from cumulus_predictor.formula.ops import FP32
from cumulus_predictor.formula.tape import PASS, Tape, Tensor
from cumulus_predictor.kinds.packing import Packing

FUSED_ACTIVATIONS = ("silu", "swish", "gelu", "gelu_pytorch_tanh", "mish")
ACTIVATIONS = (*FUSED_ACTIVATIONS, "relu", "gelu_new", "gelu_fast", "quick_gelu")


def linear(
    name: str, x: Tensor, features: int, *, bias: bool = False, weight: Tensor | None = None, head: bool = False
) -> Tensor:
    """A linear layer, quantised and adapted if the job says so. A `head` or given `weight` stays whole."""
    tape = x.tape
    packing = tape.plan.packing if tape.component.quantized and not (head or weight) else None
    quantized = packing and packing.packs_linear_layers
    if packing and quantized:
        result = _quantized_linear(x, features, bias, packing)
    else:
        weight = weight or tape.parameter(features, x.width)
        offset = tape.parameter(1, features) if bias else None
        result = ops.matmul(x, weight, x.rows, features, offset)
    if not tape.component.adapted:
        return result
    tape.linear_layers.add(name)
    if not tape.plan.targets.adapts(name, head):
        return result
    tape.adapted_layers.add(name)
    if quantized:
        result = ops.copy(result)
        if tape.autocast:
            return ops.add(result, _adapter(x, features))
        x = ops.cast(x, tape.plan.adapter_size)
        return ops.add(result, ops.cast(_adapter(x, features), result.itemsize))
    itemsize = result.itemsize
    x = ops.cast(x, tape.plan.adapter_size)
    result = ops.add(result, _adapter(x, features))
    return ops.cast(result, itemsize)


def _adapter(x: Tensor, features: int) -> Tensor:
    """PEFT's `lora_B(lora_A(dropout(x))) * scaling`. Each adapter saves its own copy of `x` if it had to cast it."""
    tape, plan = x.tape, x.tape.plan
    down = tape.parameter(plan.lora_rank, x.width, itemsize=plan.adapter_size, trained=plan.training)
    up = tape.parameter(features, plan.lora_rank, itemsize=plan.adapter_size, trained=plan.training)
    narrow = ops.matmul(ops.dropout(x, plan.lora_dropout), down, x.rows, plan.lora_rank)
    return ops.scale(ops.matmul(narrow, up, x.rows, features))


def packed_weight(tape: Tape, rows: int, columns: int, packing: Packing) -> None:
    values, scales = packing.sizes(rows, columns)
    staging = 0 if packing.is_stored else rows * columns * tape.component.itemsize
    tape.parameter(values, 1, itemsize=1, trained=False, staging=staging)
    tape.parameter(scales, 1, itemsize=1, trained=False)


def _quantized_linear(x: Tensor, features: int, bias: bool, packing: Packing) -> Tensor:
    """bitsandbytes unpacks the weight for each use, forward and backward. Its int8 layer saves the input.

    The other methods are taken to unpack too, though some of their kernels need not.
    """
    tape = x.tape
    compute = tape.component.itemsize
    elements = features * x.width
    unpacked = elements * compute
    int8 = tape.plan.quantization == "int8"
    packed_weight(tape, features, x.width, packing)
    forward_scratch = x.rows * (x.width + FP32 * features) if int8 else unpacked  # The int8 input and int32 product.
    if bias:
        tape.parameter(1, features)
    narrowed = x if int8 else ops.cast(x, compute)
    scratch = tape.timeline.allocate(forward_scratch, tape.kind)
    saved = narrowed if int8 or tape.plan.quantized_saves_input else None
    result = tape.record(narrowed.like(features), (narrowed,), saved, scratch=(elements * narrowed.itemsize,))
    tape.timeline.free(scratch)
    return ops.cast(result, x.itemsize)


def convolution(x: Tensor, channels: int, kernel: int, rows: int | None = None) -> Tensor:
    """Over pixels as rows and channels as width."""
    weight, bias = x.tape.parameter(channels, x.width * kernel * kernel), x.tape.parameter(1, channels)
    return ops.convolve(x, weight, bias, x.rows if rows is None else rows)


def layer_norm(x: Tensor, *, affine: bool = True) -> Tensor:
    weights = [x.tape.parameter(1, x.width) for _ in range(2 if affine else 0)]
    return ops.normalize(x, *weights, statistics=2 * x.rows)


def group_norm(x: Tensor) -> Tensor:
    return ops.normalize(x, x.tape.parameter(1, x.width), x.tape.parameter(1, x.width), statistics=0)


def rms_norm(x: Tensor, style: str = "rms", heads: int = 1) -> Tensor:
    """RMS norm written in Python. It saves its input in fp32, and the normalised values too if it is trained.

    The styles differ in where they cast: `rms` is Llama's, and `gemma` and `t5` those models' own.
    """
    weight = x.tape.parameter(1, x.width // heads)
    if x.tape.plan.workload.liger:  # Its kernel saves only the input, and writes that one's gradient over the output's.
        return x.tape.record(x.like(), (x, weight), (x, Tensor(x.tape, x.rows * heads, 1, FP32)), rule=PASS)
    itemsize, wide = x.itemsize, max(FP32, x.itemsize)
    if style == "t5":
        root = ops.reduce(ops.power(ops.cast(x, wide)), x.rows * heads)
    else:
        x = ops.cast(x, wide)
        root = ops.reduce(ops.power(x), x.rows * heads)
    x = ops.multiply(x, root)
    if style == "gemma":
        x = ops.multiply(x, ops.cast(weight, wide))
        return ops.cast(x, itemsize)
    return ops.multiply(ops.cast(x, weight.itemsize if style == "t5" else itemsize), weight)


def activation(name: str, x: Tensor) -> Tensor:
    if name in FUSED_ACTIVATIONS:
        return ops.saving_input(x)
    if name == "relu":
        return ops.saving_output(x)
    if name == "quick_gelu":
        return ops.multiply(x, ops.saving_output(ops.scale(x)))
    # GELU's tanh approximation, written in Python: every intermediate is a tensor, and four of them are saved.
    half = ops.scale(x)
    if name == "gelu_new":
        inner = ops.scale(ops.add(x, ops.scale(ops.power(x))))
    else:
        inner = ops.multiply(ops.scale(x), ops.copy(ops.multiply(ops.scale(x), x)))
    inner = ops.saving_output(inner)
    inner = ops.copy(inner)
    return ops.multiply(half, inner)


def rotate(x: Tensor, table: Tensor, fraction: float = 1.0) -> Tensor:
    """Rotary positions, `x * cos + rotate_half(x) * sin`. The result takes the wider of the two types."""
    if fraction < 1:
        turned = int(x.width * fraction)
        return ops.concatenate(rotate(ops.part(x, x.rows, turned), table), ops.part(x, x.rows, x.width - turned))
    if x.tape.plan.workload.liger and x.itemsize >= table.itemsize:  # Its kernel works in place.
        return x
    straight = ops.multiply(x, table)
    first, second = ops.part(x, x.rows, x.width // 2), ops.part(x, x.rows, x.width // 2)
    return ops.add(straight, ops.multiply(ops.concatenate(ops.scale(second), first), table))
