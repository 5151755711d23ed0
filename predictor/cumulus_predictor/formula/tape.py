"""Tensors without data, and the part of autograd that decides how long they live."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from cumulus_predictor.formula.stacks import BLOCKS_RUN, MIDDLE, Crossing, Mark
from cumulus_predictor.memory.optimizers import Matrix
from cumulus_predictor.memory.timeline import (
    ACTIVATIONS,
    BACKWARD_SCRATCH,
    GRADIENTS,
    ROOT_UNIT,
    WEIGHTS,
    Timeline,
)
from cumulus_predictor.plan import Plan

# How an operation turns the gradient of its output into those of its inputs.
FRESH = 0
"""Each input gets a new tensor of its own size."""
PASS = 1
"""As in a sum: an input of the output's size and type gets the same tensor."""
PRODUCT = 2
"""As in a product: each is computed at the output's size and type, and then reduced or cast to fit."""
SLICE = 3
"""As in a concatenation: each gets a view."""
OVERWRITE = 4
"""As in Liger's kernels: the gradients take the place of what was saved."""


class Tensor:
    """`rows` x `width` elements. It is a view, and owns no memory, if it has no `number` on the timeline."""

    __slots__ = ("base", "itemsize", "node", "number", "rows", "tape", "width")

    def __init__(self, tape: "Tape", rows: int, width: int, itemsize: int, base: object = None) -> None:
        self.tape, self.rows, self.width, self.itemsize, self.base = tape, rows, width, itemsize, base
        self.node: Operation | None = None
        self.number = 0 if base else tape.timeline.allocate(rows * width * itemsize, tape.kind)

    def __del__(self) -> None:
        if self.number:
            self.tape.timeline.events.append(-self.number)

    @property
    def size(self) -> int:
        return self.rows * self.width * self.itemsize

    def like(self, width: int | None = None, itemsize: int | None = None) -> "Tensor":
        """A new tensor with as many rows."""
        return Tensor(self.tape, self.rows, width or self.width, itemsize or self.itemsize)


class Operation:
    """The backward step of one operation, and the place where the gradient of its output collects."""

    __slots__ = ("gradient", "inputs", "kind", "rule", "saved", "scratch", "shape", "unit")

    def __init__(self, output: Tensor, unit: int | None = None) -> None:
        self.shape = output.rows, output.width, output.itemsize
        self.gradient: Tensor | None = None
        self.inputs: Sequence[Operation] = ()
        self.saved: object = None
        self.scratch: Sequence[int] = ()
        self.rule = FRESH
        self.kind = BACKWARD_SCRATCH
        self.unit = unit
        """Set only for a trained parameter, whose gradient stays."""


@dataclass
class Unit:
    """A block of the model. Its parameters and inner blocks are known by the order in which it asks for them."""

    number: int
    parameters: list[Tensor] = field(default_factory=list)
    children: list["Unit"] = field(default_factory=list)
    next_parameter: int = 0
    next_child: int = 0


@dataclass(frozen=True)
class Component:
    """How one network of the job is held: the model itself, or a text encoder or VAE beside it."""

    itemsize: int
    trained: bool = False
    adapted: bool = False
    quantized: bool = False
    checkpointed: bool = False
    sharded: bool = False
    dropout: bool = False


class Tape:
    """Records operations, and plays them backwards."""

    def __init__(self, plan: Plan, component: Component) -> None:
        self.plan, self.component = plan, component
        self.timeline = Timeline()
        self.loading: list[int] = []
        """Events that belong before all others, though parameters are met only as the model runs."""
        self.upcasting: list[int] = []
        self.kind = ACTIVATIONS
        self.autocast = plan.autocast_size
        self.cast_weights: dict[Tensor, Tensor] = {}
        self.tracking = plan.training
        self.is_going_back = False
        self.matrices: list[Matrix] = []
        """The shapes of the trained parameters, those of skipped blocks too."""
        self.crossings: list[Crossing] = []
        self.adapted_layers: set[str] = set()
        self.linear_layers: set[str] = set()
        self._saving = True
        self._entries: list[Operation | Callable[[], object]] = []
        self._unit = self._root = Unit(ROOT_UNIT)
        self._unit_count = 1

    def restart(self) -> None:
        """Begin another forward pass over the same parameters."""
        self._root.next_parameter = self._root.next_child = 0

    def parameter(
        self,
        rows: int,
        width: int,
        *,
        itemsize: int | None = None,
        trained: bool | None = None,
        staging: int = 0,
        embeds_tokens: bool = False,
    ) -> Tensor:
        """The current block's next parameter. `staging` bytes are live beside it while it loads."""
        unit = self._unit
        unit.next_parameter += 1
        if unit.next_parameter <= len(unit.parameters):
            return unit.parameters[unit.next_parameter - 1]
        component, timeline = self.component, self.timeline
        upcast = itemsize is None and component.quantized and self.plan.upcasts
        weight = Tensor(self, rows, width, itemsize or (4 if upcast else component.itemsize), base=unit)
        number = timeline.number(weight.size, WEIGHTS)
        if upcast:
            original = timeline.number(rows * width * component.itemsize, BACKWARD_SCRATCH)
            self.loading.append(original)
            self.upcasting += [number, -original]
        elif staging:
            original = timeline.number(staging, BACKWARD_SCRATCH)
            self.loading += [original, number, -original]
        else:
            self.loading.append(number)
        if component.sharded:
            timeline.units[number] = unit.number
        if component.trained if trained is None else trained:
            weight.node = Operation(weight, unit.number)
            self.matrices.append(Matrix(rows, width, weight.itemsize, embeds_tokens))
        unit.parameters.append(weight)
        return weight

    def record(
        self,
        output: Tensor,
        inputs: Sequence[Tensor],
        saved: object = None,
        scratch: Sequence[int] = (),
        rule: int = FRESH,
    ) -> Tensor:
        """Note that `output` came from `inputs`. `saved` lives until its backward step, and `scratch` during it."""
        if self.tracking and (sources := [tensor.node for tensor in inputs if tensor.node]):
            output.node = node = Operation(output)
            if self._saving:
                node.inputs, node.saved, node.scratch, node.rule = sources, saved, scratch, rule
                if self.kind != ACTIVATIONS:
                    node.kind = self.kind
                self._entries.append(node)
        return output

    def record_split(self, whole: Tensor, pieces: Sequence[Tensor]) -> None:
        """Like `record`, for one operation with several outputs."""
        source = whole.node
        if not (self.tracking and source):
            return
        nodes = [Operation(piece) for piece in pieces]
        for piece, node in zip(pieces, nodes, strict=True):
            piece.node = node

        def join() -> None:
            joined = Tensor(self, *source.shape)
            for node in nodes:
                node.gradient = None
            self._accumulate(source, joined)

        if self._saving:
            self._entries.append(join)

    def keep_until_backward_ends(self, *tensors: Tensor) -> None:
        if self.tracking:
            self._entries.insert(0, [*tensors].clear)

    @contextmanager
    def running(self, component: Component) -> Iterator[None]:
        """Run another network. Unless it is trained, it runs without gradients and outside autocast."""
        outer = self.component, self.tracking, self.autocast
        self.component = component
        if not (component.trained or component.adapted):
            self.tracking, self.autocast = False, 0
        yield
        self.component, self.tracking, self.autocast = outer

    def stack(self, depth: int) -> Iterator[None]:
        """Like `range`, for a loop over blocks that are all alike. It skips most of them: see `stacks`."""
        if depth <= BLOCKS_RUN:
            yield from [None] * depth
            return
        skipped = depth - BLOCKS_RUN
        forward, backward = Crossing(skipped), Crossing(skipped, backward=True)
        self.crossings += [forward, backward] if self.tracking else [forward]
        for index in range(BLOCKS_RUN):
            if index:
                forward.marks.append(Mark.of(self.timeline))
            if index and self.tracking:
                self._entries.append(lambda: backward.marks.append(Mark.of(self.timeline)))
            matrices, units = len(self.matrices), self._unit_count
            yield
            if index == MIDDLE:
                self.matrices += self.matrices[matrices:] * skipped
                self._unit_count += (self._unit_count - units) * skipped

    def block(self, forward: Callable[..., tuple[Tensor, ...]], *inputs: Tensor) -> tuple[Tensor, ...]:
        """Run one of the model's repeated blocks: the unit of both checkpointing and sharding."""
        parent = self._unit
        if parent.next_child == len(parent.children):
            parent.children.append(Unit(self._unit_count))
            self._unit_count += 1
        unit = parent.children[parent.next_child]
        parent.next_child += 1
        self.timeline.visit(unit.number)
        if not self.tracking:
            outputs = self._run(unit, forward, inputs)
        else:
            self._entries.append(lambda: self.timeline.visit(ROOT_UNIT))
            run = self._checkpoint if self.component.checkpointed else self._run
            outputs = run(unit, forward, inputs)
            self._entries.append(lambda: self.timeline.visit(unit.number))
        self.timeline.visit(ROOT_UNIT)
        return outputs

    def _run(
        self, unit: Unit, forward: Callable[..., tuple[Tensor, ...]], inputs: Sequence[Tensor]
    ) -> tuple[Tensor, ...]:
        parent, self._unit = self._unit, unit
        unit.next_parameter = unit.next_child = 0
        outputs = forward(*inputs)
        self._unit = parent
        return outputs

    def _checkpoint(
        self, unit: Unit, forward: Callable[..., tuple[Tensor, ...]], inputs: Sequence[Tensor]
    ) -> tuple[Tensor, ...]:
        """Save nothing but the inputs, and run the block again when the backward pass reaches it."""
        self._saving = False
        outputs = self._run(unit, forward, inputs)
        self._saving = True
        waiting = [output.node for output in outputs]
        component, autocast = self.component, self.autocast

        def recompute() -> None:
            held: list[object] = [inputs, forward]
            self._entries.append(held.clear)
            self.component, self.autocast, self.kind = component, autocast, ACTIVATIONS
            if self.plan.pins_block_inputs:
                self.keep_until_backward_ends(*inputs, *(tensor.like() for tensor in inputs))
            again = self._run(unit, forward, inputs)
            self.cast_weights.clear()
            for old, new in zip(waiting, again, strict=True):
                if old and new.node and old is not new.node:
                    new.node.gradient, old.gradient = old.gradient, None
                    if self.plan.reentrant:  # That form is a nested backward call, whose arguments outlive it.
                        held += [new, new.node.gradient]

        if any(waiting):
            self._entries.append(recompute)
        return outputs

    def backward(self, loss: Tensor) -> None:
        """Visit the operations newest first, as the autograd engine does."""
        if loss.node:
            loss.node.gradient = loss.like()
        entries, self.is_going_back = self._entries, True
        while entries:
            entry = entries.pop()
            if isinstance(entry, Operation):
                self._differentiate(entry)
            else:
                entry()
        self.kind = ACTIVATIONS

    def _differentiate(self, node: Operation) -> None:
        incoming, node.gradient = node.gradient, None
        if incoming is None:
            node.saved = None
            return
        self.kind = node.kind
        if node.rule == OVERWRITE:
            node.saved = None
        results = [self._gradient(node, source, incoming) for source in node.inputs]
        if node.scratch:
            self.timeline.pulse(node.kind, *node.scratch)
        incoming = None
        if node.rule == PRODUCT:
            for index, source in enumerate(node.inputs):
                if source.shape != node.shape:
                    results[index] = Tensor(self, *source.shape)
        node.saved = None
        for source in node.inputs:
            self._accumulate(source, results.pop(0))

    def _gradient(self, node: Operation, source: Operation, incoming: Tensor) -> Tensor:
        if node.rule == PRODUCT:
            return Tensor(self, *node.shape)
        if node.rule == PASS and source.shape == node.shape:
            return incoming
        if node.rule == SLICE and source.shape[2] == node.shape[2]:
            return Tensor(self, *source.shape, base=incoming)
        return Tensor(self, *source.shape)

    def _accumulate(self, node: Operation, gradient: Tensor) -> None:
        node.gradient = gradient if node.gradient is None else Tensor(self, *node.shape)
        if node.unit is not None:
            self._deliver(node)

    def _deliver(self, node: Operation) -> None:
        """A parameter's gradient is complete. The loop decides whether it becomes `.grad`, or is added to that."""
        gradient, node.gradient = node.gradient, None
        if node.saved is None and gradient is not None:
            node.saved, gradient = True, gradient if gradient.number else gradient.like()
            self.timeline.kinds[gradient.number] = GRADIENTS
            self.timeline.units[gradient.number] = node.unit or ROOT_UNIT
