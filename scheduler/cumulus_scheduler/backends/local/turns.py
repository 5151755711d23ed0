"""Sharing with other users' daemons: what their jobs hold, and whose turn it is.

A daemon whose job waits only for other users publishes a wish. Whoever has started a job more recently than that
daemon keeps room free for it, on whichever GPUs are nearest to having it.
"""

import os
import time
from collections.abc import Sequence
from dataclasses import replace

from cumulus_scheduler.backends.local.machine import GpuState, Machine, free_bytes
from cumulus_scheduler.backends.local.queue import Queue
from cumulus_scheduler.backends.local.reservations import Compute, Wish
from cumulus_scheduler.placement import Node, Running, Start, Waiting, schedule
from cumulus_scheduler.placement.records import DESKTOP_BYTES

NEXT_TURN = "Another user's job has the next turn."
_RENEWAL_SECONDS = 20
"""A wish that has missed two renewals is that of a daemon which is stuck."""
_GATHERING_SECONDS = 3600
"""For so long room is kept as it comes free, even if the rest never may. After that, only all of it at once."""


class Turns:
    def __init__(self, queue: Queue) -> None:
        self._queue = queue
        self._published: tuple[Wish, int] | None = None
        self.is_giving_way = False

    def node(self, machine: Machine, gpus: Sequence[GpuState], closed: Sequence[str], running: list[Running]) -> Node:
        """The machine less what other users hold, and less the room that is kept for them."""
        node, now = machine.node(gpus, closed, shared=True), time.time()
        wishes = [wish for wish in machine.reservations.wishes() if now - wish.renewed_at < 3 * _RENEWAL_SECONDS]
        last_start = self._queue.last_start() if wishes else 0
        ahead = sorted((wish for wish in wishes if wish.last_start < last_start), key=lambda wish: wish.last_start)
        self.is_giving_way = bool(ahead)
        for wish in ahead:
            node = _with_room_for(wish, node, running, in_part=now - wish.since < _GATHERING_SECONDS)
        return node

    def wish(self, machine: Machine, gpus: Sequence[GpuState], closed: Sequence[str], waiting: list[Waiting]) -> None:
        """After a pass, with the jobs that still wait."""
        wish = self._first_held_up(machine, gpus, closed, waiting) if waiting and machine.has_neighbours else None
        if wish != (self._published and self._published[0]):
            # The new one first, so that others never see none in between.
            published = (wish, machine.reservations.publish_wish(wish)) if wish else None
            self.withdraw()
            self._published = published

    def withdraw(self) -> None:
        if self._published:
            os.close(self._published[1])
        self._published = None

    def _first_held_up(
        self, machine: Machine, gpus: Sequence[GpuState], closed: Sequence[str], waiting: list[Waiting]
    ) -> Wish | None:
        alone = machine.node([replace(gpu, foreign_bytes=gpu.unreserved_bytes) for gpu in gpus], closed)
        decisions = schedule([alone], self._queue.running(), waiting, now=time.time(), past=[])
        if (start := next((item for item in decisions if isinstance(item, Start)), None)) is None:
            return None
        (share,), request = start.shares, next(job.request for job in waiting if job.job_id == start.job_id)
        one = replace(request, gpu_count=1)
        now, last_start, earlier = time.time(), self._queue.last_start(), self._published and self._published[0]
        return Wish(
            last_start=last_start,
            since=earlier.since if earlier and earlier.last_start == last_start else now,
            renewed_at=now - now % _RENEWAL_SECONDS,
            gpu_count=request.gpu_count,
            gpu_ids=[gpu.id for gpu in alone.gpus if gpu.available and replace(alone, gpus=(gpu,)).could_host(one)],
            gpu_bytes=request.vram_bytes and max(share.vram_bytes, default=0),
            compute=Compute.of(request),
        )


def _with_room_for(wish: Wish, node: Node, running: Sequence[Running], *, in_part: bool) -> Node:
    free = free_bytes(node, (job.shares[0] for job in running))
    # A GPU that this daemon does not offer may serve, but nothing here says that it is free.
    suitable = [gpu.id for gpu in node.gpus if gpu.id in wish.gpu_ids]
    chosen = sorted(suitable, key=lambda gpu_id: -free[gpu_id])[: wish.gpu_count]
    needs = {gpu.id: wish.gpu_bytes or gpu.memory_bytes - DESKTOP_BYTES for gpu in node.gpus}
    if not in_part and any(free[gpu_id] < needs[gpu_id] for gpu_id in chosen):
        return node
    gpus = [
        replace(
            gpu,
            foreign_bytes=gpu.foreign_bytes + max(0, min(free[gpu.id], wish.gpu_bytes or gpu.memory_bytes)),
            foreign_sm_percent=gpu.foreign_sm_percent + wish.compute.sm_percent,
        )
        if gpu.id in chosen
        else gpu
        for gpu in node.gpus
    ]
    return replace(
        node,
        gpus=tuple(gpus),
        foreign_cpu_milli=node.foreign_cpu_milli + wish.compute.cpu_milli,
        foreign_ram_bytes=node.foreign_ram_bytes + wish.compute.ram_bytes,
    )
