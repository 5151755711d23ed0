"""Backfill without knowing how long jobs run.

While jobs that came before it keep a waiting job out, holding room for it would only leave GPUs idle, so later jobs
may overtake it. Once nothing but overtakers is in its way, its place is held until they end. Backfill therefore
costs it at most the run of the longest overtaker, however many small jobs arrive.
"""

import numpy as np

from cumulus_scheduler.placement.cluster import Cluster, Mask, Spot, Tenants
from cumulus_scheduler.placement.records import Waiting

# An overtaker this old may be a service that never ends, so the job behind it gets one more place to wait at.
LONG_RUN_SECONDS = 6 * 3600
_MOST_PLACES = 8


def places_to_hold(cluster: Cluster, tenants: Tenants, evictable: Mask, job: Waiting, now: float) -> list[list[Spot]]:
    """The places to keep later jobs out of, each enough for the whole job."""
    arrived = np.where(tenants.priority < job.priority, tenants.started_at, tenants.submitted_at)
    overtakers = tenants.staying & ~evictable & (tenants.priority <= job.priority) & (arrived > job.submitted_at)
    if not overtakers.any():
        return []
    # Evictable jobs count as gone, or the held place would move whenever a later job evicted one of them.
    present = cluster.with_free(cluster.free + tenants.held_by(evictable))
    future = cluster.with_free(present.free + tenants.held_by(overtakers))
    long_running = overtakers & (now - tenants.started_at > LONG_RUN_SECONDS)

    request = job.request
    usable = future.usable(request)
    untried = np.ones(len(cluster.nodes), bool)
    places: list[list[Spot]] = []
    while len(places) < _MOST_PLACES:
        hosts = np.flatnonzero(future.hosts(request, usable) & untried)
        if len(hosts) < request.num_nodes:
            break
        # A held place only gets nearer, and is given up only for a nearer one: the wait comes to an end.
        distance, order = present.distances(request, usable)
        nearest = hosts[np.argsort(distance[hosts], kind="stable")[: request.num_nodes]].tolist()
        spots = [Spot(node, tuple(sorted(order[node, : request.gpu_count].tolist()))) for node in nearest]
        places.append(spots)
        if not any(tenants.holding(present.shortfall(request, spot), long_running) for spot in spots):
            break
        for node, gpus in spots:
            usable[node, list(gpus)] = False
            untried[node] = bool(gpus)
    return places
