"""One rank under DeepSpeed's ZeRO, with its default settings other than the bucket's size and offloading."""

from cumulus_predictor.memory.rank import Rank
from cumulus_predictor.memory.timeline import (
    COMMUNICATION,
    GRADIENTS,
    OPTIMIZER_SCRATCH,
    OPTIMIZER_STATE,
    ROOT_UNIT,
    WEIGHTS,
    Timeline,
)
from cumulus_predictor.plan import Plan

# In elements: reduce_bucket_size, sub_group_size, stage3_prefetch_bucket_size and stage3_max_reuse_distance.
_BUCKET, _SUB_GROUP, _PREFETCHED, _REUSE_DISTANCE = 500_000_000, 1_000_000_000, 50_000_000, 1_000_000_000


class _Zero(Rank):
    def __init__(self, source: Timeline, plan: Plan, *, splits_root: bool = False) -> None:
        super().__init__(source, plan, splits_root=splits_root)
        self.shard_optimizer(in_fp32=True)
        self.updates_here = plan.workload.offload == "none"
        self.share = source.trained_elements // self.ranks
        self.itemsize = round(source.trained_bytes / max(1, source.trained_elements))
        self.bucket_bytes = (plan.workload.zero_bucket_size or _BUCKET) * self.itemsize
        """All of it is allocated, however small the model."""

    def wrap(self) -> None:
        if self.updates_here and self.share and self.itemsize < 4:
            self.out.allocate(4 * self.share, OPTIMIZER_STATE)  # The fp32 master weights.

    def pulse_update(self, elements: int) -> None:
        """The gradients' norm is taken in fp64. The fp32 copy for the update comes after that, and is smaller."""
        if self.updates_here:
            self.out.pulse(OPTIMIZER_SCRATCH, 8 * elements)


class Zero(_Zero):
    """Stages 1 and 2. The first keeps whole gradients until a step's last backward pass is over."""

    def __init__(self, source: Timeline, plan: Plan) -> None:
        super().__init__(source, plan)
        self._keeps_whole = plan.workload.sharding == "zero1" and self.updates_here
        self._largest_gradient_bytes = min(self.largest_weight_bytes, source.trained_bytes)
        self._whole: list[int] = []
        self._bucket: list[int] = []
        self._partition: list[int] = []

    def wrap(self) -> None:
        super().wrap()
        if not self.updates_here:  # Gradients leave through a buffer that holds the largest of them.
            self.out.allocate(self._largest_gradient_bytes, COMMUNICATION)

    def keeps_gradient(self) -> bool:
        return self._keeps_whole and self.is_first_batch

    def begin(self, phase: str) -> None:
        if phase == "backward" and not self._keeps_whole:
            self._bucket.append(self.out.allocate(self.bucket_bytes, COMMUNICATION))
        elif phase == "optimizer":
            self.pulse_update(self.share)

    def move(self, left: int, following: int | None) -> None:
        if self._bucket and self.unit != ROOT_UNIT and self.source.trained_bytes > self.bucket_bytes:
            self._keep_partition()

    def end(self, phase: str) -> None:
        for unit in list(self.unreduced) if phase == "backward" else ():
            self._whole += self.take_gradients(unit)
        if phase == "backward" and self._whole and self.is_last_batch:
            self._bucket.append(self.out.allocate(self.bucket_bytes, COMMUNICATION))
            if self.source.trained_bytes > self.bucket_bytes:
                self._keep_partition()
            self.out.free(*self._whole)
            self._whole.clear()
        if phase == "backward" and not self.updates_here:  # Each gradient's norm is taken in fp64 before it leaves.
            largest = self._largest_gradient_bytes
            self.out.pulse(COMMUNICATION, largest, 2 * self.fp32_bytes(largest))
        if phase == "backward" and self._bucket:
            self.out.pulse(COMMUNICATION, min(self.bucket_bytes, self.source.trained_bytes))  # Flattened, to be sent.
            self._keep_partition()
            self.out.free(self._bucket.pop())
        elif phase == "optimizer" and self._partition:
            self.out.free(self._partition.pop())

    def _keep_partition(self) -> None:
        """This rank's share of the gradients appears once a first bucket has been reduced."""
        if self.updates_here and not self._partition:
            self._partition.append(self.out.allocate(self.share * self.itemsize, GRADIENTS))


class Zero3(_Zero):
    """It gathers a layer at a time, and keeps those that the backward pass will soon need again."""

    def __init__(self, source: Timeline, plan: Plan) -> None:
        super().__init__(source, plan, splits_root=True)
        self._gathered: dict[int, int] = {}

    def wrap(self) -> None:
        super().wrap()
        if self.plan.workload.offload != "parameters":
            self.out.allocate(sum(self.unit_bytes.values()) // self.ranks, WEIGHTS)
        if self.share:
            self.out.allocate(self.bucket_bytes, COMMUNICATION)
        if self.share and self.updates_here:
            self.out.allocate(self.share * self.itemsize, GRADIENTS)

    def keeps_gradient(self) -> bool:
        return False

    def begin(self, phase: str) -> None:
        if phase == "forward":
            self._gather(ROOT_UNIT)
        elif phase == "optimizer":
            self.pulse_update(min(self.share, _SUB_GROUP))

    def end(self, phase: str) -> None:
        if phase == "backward":
            self.out.free(*self._gathered.values())
            self._gathered.clear()

    def move(self, left: int, following: int | None) -> None:
        if self.phase == "backward" and left != ROOT_UNIT:
            self.out.free(self._gathered.pop(left))
        self._gather(self.unit)
        if self.phase == "forward":  # The way to a layer's next use leads over the later ones and back.
            reach = _REUSE_DISTANCE // 2 * self.plan.weight_size if self.plan.training else 0
            older = [unit for unit in self._gathered if unit not in (ROOT_UNIT, self.unit)]
            while older and sum(self.unit_bytes[unit] for unit in {*older[1:], self.unit}) >= reach:
                self.out.free(self._gathered.pop(older.pop(0)))

    def _gather(self, unit: int) -> None:
        if unit not in self._gathered:
            self._gathered[unit] = self.out.allocate(self.unit_bytes[unit], COMMUNICATION)
            self.out.pulse(COMMUNICATION, _PREFETCHED * self.plan.weight_size, self.largest_weight_bytes)
