"""Who may be evicted, and the cheapest victims that make room."""

from functools import partial
from itertools import combinations, islice

import numpy as np

from cumulus_scheduler.placement.cluster import Cluster, Footprint, Mask, Spot, Tenants
from cumulus_scheduler.placement.records import Request, Running

_RARELY_EVICTED_FROM = 7
_TOP_PRIORITY = 10
# The search starts with the places that lack least. On one node of eight GPUs it tries every set of them.
_NODES_TRIED = 16
_GPU_SETS_TRIED = 70


def may_evict(priority: int, victim: Running, now: float) -> bool:
    if not victim.preemptible or now < victim.protected_until or victim.priority >= priority:
        return False
    return victim.priority < _RARELY_EVICTED_FROM or priority >= _TOP_PRIORITY


def make_room(
    cluster: Cluster, tenants: Tenants, evictable: Mask, request: Request
) -> tuple[list[Spot], list[int]] | None:
    """Where the request fits after evictions, and the victims. None if no evictions would do.

    The highest priority among the victims is as low as it can be. Within that, fewer victims are better, then lower
    priorities, then jobs that started later. Every victim is needed.
    """
    for ceiling in sorted(set(tenants.priority[evictable].tolist())):
        allowed = evictable & (tenants.priority <= ceiling)
        cleared = cluster.with_free(cluster.free + tenants.held_by(allowed))
        if cleared.fits(request):
            return _clear_nodes(cluster.with_free(cluster.free.copy()), cleared, tenants, allowed, request)
    return None


def _clear_nodes(
    trial: Cluster, cleared: Cluster, tenants: Tenants, allowed: Mask, request: Request
) -> tuple[list[Spot], list[int]]:
    usable = cleared.usable(request)
    hosts = cleared.hosts(request, usable)
    spots: list[Spot] = []
    victims: list[int] = []
    for _ in range(request.num_nodes):
        distance, order = trial.distances(request, usable)
        nearest = sorted(np.flatnonzero(hosts).tolist(), key=distance.__getitem__)[:_NODES_TRIED]
        options = []
        for node in nearest:
            gpus = order[node, : usable[node].sum()].tolist()
            for chosen in islice(combinations(gpus, request.gpu_count), _GPU_SETS_TRIED // len(nearest)):
                spot = Spot(node, tuple(sorted(chosen)))
                options.append((spot, _cover(trial.shortfall(request, spot), tenants, allowed)))
        spot, cover = min(options, key=lambda option: _harm(tenants, option[1]))
        spots.append(spot)
        hosts[spot.node] = False
        allowed[cover] = False
        victims += cover
        for victim in cover:
            trial.release(tenants.footprints[victim])

    # A victim chosen late may have made an earlier one unnecessary.
    for victim in sorted(victims, key=partial(_harm_of_one, tenants), reverse=True):
        trial.book(tenants.footprints[victim])
        if trial.fits_at(request, spots):
            victims.remove(victim)
        else:
            trial.release(tenants.footprints[victim])
    return spots, sorted(victims, key=partial(_harm_of_one, tenants))


def _harm(tenants: Tenants, victims: list[int]) -> tuple[int, int, float]:
    jobs = [tenants.jobs[victim] for victim in victims]
    return len(jobs), sum(job.priority for job in jobs), -sum(job.started_at for job in jobs)


def _harm_of_one(tenants: Tenants, victim: int) -> tuple[int, float]:
    return tenants.jobs[victim].priority, -tenants.jobs[victim].started_at


def _cover(shortfall: Footprint, tenants: Tenants, allowed: Mask) -> list[int]:
    """Victims that free the shortfall, taking each time the one that frees most of what is left."""
    candidates = sorted(tenants.holding(shortfall, allowed), key=partial(_harm_of_one, tenants))
    left = dict(shortfall)

    def relief(candidate: int) -> float:
        return sum(
            min(amount, left[at]) / shortfall[at] for at, amount in tenants.footprints[candidate].items() if at in left
        )

    victims = []
    while left:
        victim = max(candidates, key=relief)
        candidates.remove(victim)
        victims.append(victim)
        freed = tenants.footprints[victim]
        left = {at: amount - freed.get(at, 0) for at, amount in left.items() if amount > freed.get(at, 0)}
    return victims
