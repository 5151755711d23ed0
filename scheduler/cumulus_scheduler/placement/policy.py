"""Of the places where a job fits, the one to use."""

from collections.abc import Sequence

import numpy as np

from cumulus_scheduler.placement.cluster import Cluster, Spot
from cumulus_scheduler.placement.records import Request


class Policy:
    def __init__(self, past: Sequence[Request] = ()) -> None:
        self._past = past

    def place(self, cluster: Cluster, request: Request) -> list[Spot] | None:
        """A spot on each of the request's nodes, or None if it does not fit."""
        usable = cluster.usable(request)
        hosts = np.flatnonzero(cluster.hosts(request, usable))[: request.num_nodes]
        if len(hosts) < request.num_nodes:
            return None
        tight = cluster.offered < (request.vram_bytes or 0)
        order = np.lexsort((cluster.vram, tight, ~usable))
        return [Spot(node, tuple(sorted(order[node, : request.gpu_count].tolist()))) for node in hosts.tolist()]
