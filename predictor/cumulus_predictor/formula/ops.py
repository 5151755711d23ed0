"""PyTorch's operations on CUDA: what each one makes, saves for the backward pass, and needs during it."""

from cumulus_predictor.formula.tape import OVERWRITE, PASS, PRODUCT, SLICE, Tensor

FP32 = 4
INDEX = 8


def cast(x: Tensor, itemsize: int) -> Tensor:
    return x if x.itemsize == itemsize else x.tape.record(x.like(itemsize=itemsize), (x,))


def lowered(x: Tensor) -> Tensor:
    """An argument of an operation that autocast runs in 16 bits. It keeps its copies of trained weights."""
    tape = x.tape
    if not tape.autocast or x.itemsize != FP32:
        return x
    if x.node and x.node.unit is not None and tape.plan.caches_casts:
        if x not in tape.cast_weights:
            tape.cast_weights[x] = cast(x, tape.autocast)
        return tape.cast_weights[x]
    return cast(x, tape.autocast)


def raised(x: Tensor) -> Tensor:
    """An argument of an operation that autocast runs in fp32."""
    return cast(x, FP32) if x.tape.autocast and x.itemsize < FP32 else x


def shared(weight: Tensor) -> Tensor:
    """A weight that is used twice. Its two gradients are summed before the parameter gets them."""
    return weight.tape.record(_view(weight, weight.rows, weight.width), (weight,), rule=PASS)


def _view(x: Tensor, rows: int, width: int) -> Tensor:
    return Tensor(x.tape, rows, width, x.itemsize, base=x)


def reshape(x: Tensor, rows: int, width: int) -> Tensor:
    return x.tape.record(_view(x, rows, width), (x,), rule=SLICE)


def copy(x: Tensor) -> Tensor:
    """`clone`, or `contiguous` after a transpose."""
    return x.tape.record(x.like(), (x,), rule=PASS)


def part(x: Tensor, rows: int, width: int) -> Tensor:
    """A slice. Its backward step fills a tensor as large as the whole with zeros."""
    return x.tape.record(_view(x, rows, width), (x,))


def split(x: Tensor, *widths: int) -> list[Tensor]:
    """Views that keep all of `x` alive. Their gradients are joined once, when all have arrived."""
    pieces = [_view(x, x.rows, width) for width in widths]
    x.tape.record_split(x, pieces)
    return pieces


def concatenate(a: Tensor, b: Tensor, *, rows: bool = False) -> Tensor:
    shape = (a.rows + b.rows, a.width) if rows else (a.rows, a.width + b.width)
    return a.tape.record(Tensor(a.tape, *shape, max(a.itemsize, b.itemsize)), (a, b), rule=SLICE)


def add(x: Tensor, other: Tensor) -> Tensor:
    """`other` may be broadcast."""
    return x.tape.record(x.like(itemsize=max(x.itemsize, other.itemsize)), (x, other), rule=PASS)


def multiply(x: Tensor, other: Tensor) -> Tensor:
    """Each factor is saved for the gradient of the other, which may be broadcast."""
    saved = (x if other.node else None, other if x.node else None)
    return x.tape.record(x.like(itemsize=max(x.itemsize, other.itemsize)), (x, other), saved, rule=PRODUCT)


def scale(x: Tensor) -> Tensor:
    """Multiplied or divided by a number, negated or masked: a new tensor, and nothing saved."""
    return x.tape.record(x.like(), (x,))


def saving_input(x: Tensor) -> Tensor:
    """GELU, SiLU and clamp."""
    return x.tape.record(x.like(), (x,), x)


def saving_output(x: Tensor) -> Tensor:
    """ReLU, tanh and sigmoid."""
    output = x.like()
    return x.tape.record(output, (x,), output)


def power(x: Tensor) -> Tensor:
    """The gradient is `grad * (n * x ** (n - 1))`, with two temporaries."""
    x = raised(x)
    return x.tape.record(x.like(), (x,), x, scratch=(x.size, x.size))


def reduce(x: Tensor, rows: int, width: int = 1) -> Tensor:
    """A mean."""
    return x.tape.record(Tensor(x.tape, rows, width, x.itemsize), (x,))


def total(x: Tensor) -> Tensor:
    """A sum of everything. Its gradient is one number, expanded, which the next kernel has to write out in full."""
    return reduce(x, 1)


def dropout(x: Tensor, active: bool = True) -> Tensor:
    """CUDA's fused kernel saves a mask of one byte per element."""
    if not (active and x.tape.component.dropout):
        return x
    output = x.like()
    return x.tape.record(output, (x,), x.like(itemsize=1))


def softmax(x: Tensor, *, in_fp32: bool = False) -> Tensor:
    """It saves its output, and its backward kernel first forms `grad * output`.

    Only fp16 has a kernel that widens as it goes; bf16 is copied to fp32 first.
    """
    itemsize = max(FP32, x.itemsize) if in_fp32 or x.tape.autocast else x.itemsize
    if not x.tape.plan.computes_in_fp16:
        x = cast(x, itemsize)
    output = x.like(itemsize=itemsize)
    return x.tape.record(output, (x,), output, scratch=(output.size,))


def cross_entropy(logits: Tensor) -> Tensor:
    """The log-probabilities are saved. Backward, they meet their own gradient and that of the logits."""
    log_probabilities = raised(saving_output(logits))
    return logits.tape.record(Tensor(logits.tape, 1, 1, FP32), (log_probabilities,), log_probabilities)


def matmul(a: Tensor, b: Tensor, rows: int, width: int, bias: Tensor | None = None) -> Tensor:
    """Each side is saved only if the other needs a gradient, so a frozen layer saves no input."""
    if a.tape.autocast:
        bias = bias and lowered(bias)
        b, a = lowered(b), lowered(a)
    saved = (a if b.node else None, b if a.node else None)
    return a.tape.record(Tensor(a.tape, rows, width, a.itemsize), (a, b, bias) if bias else (a, b), saved)


def embedding(table: Tensor, rows: int) -> Tensor:
    """The gradient is dense: as large as the table."""
    return table.tape.record(Tensor(table.tape, rows, table.width, table.itemsize), (table,))


def normalize(x: Tensor, *weights: Tensor, statistics: int) -> Tensor:
    """The fused layer, group and RMS norms save their input and `statistics` fp32 numbers."""
    x = raised(x)
    output = x.like()
    return x.tape.record(output, (x, *weights), (x, Tensor(x.tape, statistics, 1, FP32)))


def fused_gate(gate: Tensor, up: Tensor) -> Tensor:
    """Liger's `activation(gate) * up`."""
    return gate.tape.record(gate.like(), (gate, up), (gate, up), rule=OVERWRITE)


def convolve(x: Tensor, weight: Tensor, bias: Tensor, rows: int) -> Tensor:
    """It saves its input even when frozen. cuDNN's workspace holds channels-last copies of all three tensors."""
    bias, weight, x = lowered(bias), lowered(weight), lowered(x)
    output = Tensor(x.tape, rows, weight.rows, weight.itemsize)
    workspace = x.size + weight.size + output.size
    if rows:
        x.tape.timeline.pulse(x.tape.kind, workspace)
    return x.tape.record(output, (x, weight, bias), (x, weight), scratch=(workspace,))


def regrouped(attended: Tensor) -> Tensor:
    """Of an unmasked query that lies head by head. The flash kernel answers in that order, so its output is copied."""
    return copy(attended) if attended.tape.plan.may_use_flash and attended.itemsize == 2 else attended


def fused_attention(query: Tensor, key: Tensor, value: Tensor, heads: int, mask: Tensor | None = None) -> Tensor:
    """Flash and memory-efficient attention save their inputs, their output and one fp32 number per head and token.

    Backward, they sum the query's gradient in fp32. With grouped keys, they first give each query head its own
    key and value gradients.
    """
    output = query.like()
    log_sum_exp = query.like(heads, FP32)
    scratch = [log_sum_exp.size, query.rows * query.width * FP32]
    if key.width != query.width:
        scratch += [key.rows * query.width * key.itemsize] * 2
    inputs = (query, key, value, mask) if mask else (query, key, value)
    return query.tape.record(output, inputs, (inputs, output, log_sum_exp), scratch)
