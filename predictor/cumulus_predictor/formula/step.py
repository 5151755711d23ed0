"""The training loop around a model's pass."""

from collections.abc import Collection, Iterable
from itertools import filterfalse
from operator import neg

from cumulus_predictor.formula.passes import RecordedPass
from cumulus_predictor.memory import optimizers
from cumulus_predictor.memory.timeline import BACKWARD_SCRATCH, EMA, GRADIENTS, WORKSPACE, Timeline
from cumulus_predictor.plan import Plan


def run_steps(plan: Plan, recorded: RecordedPass, *, abridged: bool = False) -> Timeline:
    """Two steps, because only the second starts with the optimizer's state and the first one's leftovers.

    If `abridged`, the micro-batches before the last make only what outlives them. That is enough to find the peak.
    """
    return _Loop(plan, recorded).run(abridged)


class _Loop:
    """Each micro-batch is a copy of the pass, whose tensors' numbers are moved on by `_shift`."""

    def __init__(self, plan: Plan, recorded: RecordedPass) -> None:
        self._plan, self._pass, source = plan, recorded, recorded.timeline
        trained_sizes = [rows * width * itemsize for rows, width, itemsize, _ in recorded.matrices]
        self._out = Timeline(
            events=recorded.loading.copy(),
            sizes=source.sizes.copy(),
            kinds=source.kinds.copy(),
            units={tensor: unit for tensor, unit in source.units.items() if source.kinds[tensor] != GRADIENTS},
            trained_elements=sum(matrix.rows * matrix.columns for matrix in recorded.matrices),
            trained_bytes=sum(trained_sizes),
            notes=recorded.notes,
        )
        for size in trained_sizes if plan.workload.ema else ():
            self._out.allocate(size, EMA)
        self._made = {tensor: unit for tensor, unit in source.units.items() if tensor not in self._out.units}
        """The pass's gradients, each with its unit."""
        self._release = source.events[recorded.backward_end :]
        self._lasting = {*self._made, *map(neg, self._made), *map(neg, self._release)}
        self._shift = 0
        self._is_whole = True
        self._gradients: list[int] = []
        self._outputs: list[int] = []
        """The events that will free what the last micro-batch returned."""

    def run(self, abridged: bool) -> Timeline:
        plan, out = self._plan, self._out
        for step, micro_batches in enumerate(plan.micro_batches):
            for number in range(micro_batches):
                is_last = step + 1 == len(plan.micro_batches) and number + 1 == micro_batches
                self._is_whole = is_last or not abridged
                self._micro_batch(is_first_ever=step == number == 0, frees=None if number else plan.frees_gradients)
            if plan.training:
                out.begin("optimizer")
                if step == 0:
                    optimizers.create_state(out, plan, self._pass.matrices)
                optimizers.update(out, plan.workload, self._pass.matrices)
        out.events += self._outputs
        return out

    def _micro_batch(self, *, is_first_ever: bool, frees: str | None) -> None:
        plan, out, recorded = self._plan, self._out, self._pass
        if not is_first_ever:
            self._shift = len(out.sizes) - 1
            out.sizes += recorded.timeline.sizes[1:]
            out.kinds += recorded.timeline.kinds[1:]
        out.interior += [range(it.start + self._shift, it.stop + self._shift) for it in recorded.timeline.interior]
        if frees == "forward":
            self._free_gradients()
        out.begin("forward")
        if plan.sharded:  # The rank's own timeline decides what becomes of each micro-batch's gradients.
            self._free_gradients()
        if is_first_ever:
            out.allocate(plan.workspace_bytes, WORKSPACE)
        self._copy(0, recorded.forward_end)
        out.events += self._outputs
        if plan.training:
            if frees == "backward":
                self._free_gradients()
            out.begin("backward")
            if is_first_ever:  # The backward pass runs on another thread, which gets a cuBLAS handle of its own.
                out.allocate(plan.workspace_bytes, WORKSPACE)
        self._copy(recorded.forward_end, recorded.backward_end, self._keep_gradients())
        self._outputs = [event - self._shift for event in self._release]
        if not plan.keeps_outputs:
            out.events += self._outputs
            self._outputs = []

    def _free_gradients(self) -> None:
        self._out.free(*self._gradients)
        self._gradients = []

    def _keep_gradients(self) -> set[int]:
        """The pass's events that do not happen, because its gradients stay. None do if there are earlier ones."""
        if self._gradients:
            for tensor in self._made:
                self._out.kinds[tensor + self._shift] = BACKWARD_SCRATCH
            return set()
        self._gradients = [tensor + self._shift for tensor in self._made]
        self._out.units.update(zip(self._gradients, self._made.values(), strict=True))
        return {-tensor for tensor in self._made}

    def _copy(self, start: int, end: int, left_out: Collection[int] = frozenset()) -> None:
        source, out, shift = self._pass.timeline, self._out, self._shift
        for position, unit in [*(visit for visit in source.visits if start <= visit[0] < end), (end, None)]:
            events: Iterable[int] = source.events[start:position]
            events = events if self._is_whole else filter(self._lasting.__contains__, events)
            events = filterfalse(left_out.__contains__, events) if left_out else events
            out.events += [event + shift if event > 0 else event - shift for event in events]
            if unit is not None:
                out.visit(unit)
            start = position
