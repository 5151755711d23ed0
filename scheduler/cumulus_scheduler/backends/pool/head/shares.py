"""Fair shares: a pure function from members' own priorities to those that placement is given."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from cumulus_scheduler.placement.records import Node, Request, Running, Waiting

_WITHIN, _BEYOND = 2, 1


def share_out(
    nodes: Sequence[Node],
    running: Sequence[Running],
    waiting: Sequence[Waiting],
    owner: Callable[[str], str | None],
    last_start: Mapping[str | None, float],
) -> tuple[list[Running], list[Waiting]]:
    """Each member who has jobs is due an equal part of the open GPUs' memory, and fills it in their own order.

    A job within that part may evict one that is beyond its owner's. Whoever holds least goes first, and of those,
    whoever has gone longest without a start. A member who has the pool alone keeps their priorities as they are.
    """
    by_member: dict[str | None, list[Running | Waiting]] = defaultdict(list)
    everyone: list[Running | Waiting] = [*running, *waiting]
    for job in everyone:
        by_member[owner(job.job_id)].append(job)
    if len(by_member) < 2:
        return list(running), list(waiting)
    sizes = [gpu.memory_bytes for node in nodes for gpu in node.gpus if gpu.available]
    due, card = sum(sizes) / len(by_member), max(sizes, default=0)
    priorities, places = {}, {}
    for member, jobs in by_member.items():
        held = 0
        for count, job in enumerate(sorted(jobs, key=_own_order)):
            priorities[job.job_id] = _WITHIN if held < due else _BEYOND
            places[job.job_id] = (held, count, last_start.get(member, 0.0))
            held += _weight(job.request, card)
    # Placement goes by the time of submission, so the jobs trade theirs.
    in_turn = zip(
        sorted(waiting, key=lambda job: places[job.job_id]), sorted(job.submitted_at for job in waiting), strict=True
    )
    return (
        [replace(job, priority=priorities[job.job_id]) for job in running],
        [Waiting(job.job_id, job.request, priorities[job.job_id], since, 0, job.claim) for job, since in in_turn],
    )


def _own_order(job: Running | Waiting) -> tuple[float, ...]:
    if isinstance(job, Running):
        return -job.priority, 0, job.started_at
    return -job.priority, 1, -job.evictions, job.submitted_at


def _weight(request: Request, card_bytes: int) -> int:
    return request.gpu_count * (request.vram_bytes or card_bytes)
