"""Turns one GPU's timeline into one rank's, under DDP, FSDP or ZeRO, or in a server."""

from collections.abc import Callable

from cumulus.units import MIB
from cumulus_predictor.memory.fsdp import Fsdp, Fsdp2
from cumulus_predictor.memory.rank import Rank
from cumulus_predictor.memory.serving import serve
from cumulus_predictor.memory.timeline import COMMUNICATION, Timeline
from cumulus_predictor.memory.zero import Zero, Zero3
from cumulus_predictor.plan import Plan

_DDP_BUCKET = 25 * MIB


class _Ddp(Rank):
    """It starts with one bucket for all gradients, and splits that once it has seen their order."""

    def wrap(self) -> None:
        self._first_bucket = [self.out.allocate(self.source.trained_bytes, COMMUNICATION)]

    def end(self, phase: str) -> None:
        if phase == "optimizer" and self._first_bucket:
            self.out.free(self._first_bucket.pop())
            count = min(1000, 1 + self.source.trained_bytes // _DDP_BUCKET)
            for _ in range(count):
                self.out.allocate(self.source.trained_bytes // count, COMMUNICATION)


_RANKS: dict[str, Callable[[Timeline, Plan], Rank]] = {
    "ddp": _Ddp,
    "fsdp": Fsdp,
    "fsdp2": Fsdp2,
    "zero1": Zero,
    "zero2": Zero,
    "zero3": Zero3,
}


def distribute(timeline: Timeline, plan: Plan) -> Timeline:
    """`timeline` as it is on each of the plan's ranks."""
    if plan.server:
        return serve(timeline, plan.server, plan.workload.gpu_count)
    rank = _RANKS.get(plan.workload.sharding or "none")
    return rank(timeline, plan).rewrite() if rank else timeline
