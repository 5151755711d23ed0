"""Asking placement about a pool, where workers close, differ in what they can run, and serve several members."""

import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from cumulus_scheduler.backends.pool.head.machines import Workstation
from cumulus_scheduler.backends.pool.head.shares import share_out
from cumulus_scheduler.backends.pool.offer import as_node
from cumulus_scheduler.placement import Decision, Evict, Request, Running, Start, Wait, Waiting, schedule

_MOST_NAMED = 3


def decide(
    workers: Sequence[Workstation],
    running: Sequence[Running],
    waiting: Sequence[Waiting],
    *,
    owner: Callable[[str], str | None],
    barred: Callable[[str], frozenset[str]],
    last_start: Mapping[str | None, float],
    past: Sequence[Request],
) -> list[Decision]:
    open_workers = [worker for worker in workers if not worker.closed]
    nodes, now = {worker.name: as_node(worker.report()) for worker in open_workers}, time.time()
    running = [job for job in running if job.shares[0].node in nodes]
    tenants, queue = share_out(list(nodes.values()), running, waiting, owner, last_start)
    is_shared = len({owner(job.job_id) for job in running} | {owner(job.job_id) for job in waiting}) > 1
    # Placement takes any node to suit any job, so jobs that are barred from the same workers are placed together.
    groups: dict[frozenset[str], list[Waiting]] = defaultdict(list)
    for job in sorted(queue, key=lambda job: (-job.priority, job.submitted_at)):
        groups[barred(job.job_id)].append(job)

    decisions: list[Decision] = []
    for names, jobs in groups.items():
        able = [worker for worker in workers if worker.name not in names]
        usable = {worker.name: nodes[worker.name] for worker in able if worker.name in nodes}
        here = [job for job in tenants if job.shares[0].node in usable]
        by_id, absent = {job.job_id: job for job in jobs}, _Absent(able, list(usable))
        made: Sequence[Decision] = [Wait(job.job_id, "") for job in jobs]
        if usable:
            made = schedule(list(usable.values()), here, jobs, now=now, past=past)
        for decision in made:
            if isinstance(decision, Start):
                job = by_id[decision.job_id]
                tenants.append(Running(job.job_id, job.request, job.priority, decision.shares, now, preemptible=False))
            elif isinstance(decision, Evict):
                tenants = [replace(job, stopping=True) if job.job_id == decision.job_id else job for job in tenants]
                if is_shared:
                    decision = replace(decision, reason=_for_fair_share(decision, owner))
            else:
                decision.reason = absent.explain(by_id[decision.job_id].request, decision.reason)
            decisions.append(decision)
    return decisions


def _for_fair_share(eviction: Evict, owner: Callable[[str], str | None]) -> str:
    if (member := owner(eviction.for_job_id)) == owner(eviction.job_id):
        return f"Evicted for job {eviction.for_job_id}, which has a higher priority."
    return f"Evicted for a job of {member}, who had less than a fair share of the pool."


class _Absent:
    """Placement knows only of the open workers, and would say that a job can never run."""

    def __init__(self, workers: Sequence[Workstation], open_names: Sequence[str]) -> None:
        self._workers, self._open = workers, set(open_names)
        self._reasons: dict[Request, str | None] = {}

    def explain(self, request: Request, reason: str) -> str:
        if request not in self._reasons:
            self._reasons[request] = self._reason(request)
        return self._reasons[request] or reason

    def _reason(self, request: Request) -> str | None:
        closed = []
        for worker in self._workers:
            if as_node(worker.report()).could_host(request):
                if worker.name in self._open:
                    return None
                closed.append(f"{worker.name} {worker.closed}")
        if not closed:
            return "No worker that could run it has joined the pool."
        more = f"; and {len(closed) - _MOST_NAMED} more" if len(closed) > _MOST_NAMED else ""
        return f"Waits for a worker: {'; '.join(closed[:_MOST_NAMED])}{more}."
