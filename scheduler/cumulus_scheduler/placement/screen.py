"""A microsecond's test that rules out most of a long queue."""

from bisect import bisect_left

import numpy as np

from cumulus_scheduler.placement.cluster import Cluster
from cumulus_scheduler.placement.records import Request


class Screen:
    """Passes every request that fits the cluster, and few that do not. It stays sound while the cluster only fills."""

    def __init__(self, cluster: Cluster) -> None:
        self.cluster = cluster
        self._compute_levels = sorted(set(cluster.sm.ravel().tolist()))
        self._best_nodes: dict[tuple[int, int, int, tuple[str, ...]], list[list[int]]] = {}

    def passes(self, request: Request) -> bool:
        compute = request.sm_percent and 1 + bisect_left(self._compute_levels, request.sm_percent)
        kind = request.gpu_count, request.num_nodes, compute, request.gpu_models
        best_nodes = self._best_nodes.get(kind)
        if best_nodes is None:
            best_nodes = self._best_nodes[kind] = self._summarise(request)
        least = request.vram_bytes if request.gpu_count else None
        if least and (minimum := request.minimum_vram_bytes) and minimum < least:
            least = minimum
        for shared, whole, largest_idle, cpu, ram in best_nodes:
            if least and shared < least:
                return False  # The rows after this one offer less still.
            if request.cpu_milli > cpu or request.ram_bytes > ram:
                continue
            if not request.gpu_count:
                return True
            if not request.vram_bytes:
                if whole >= (request.minimum_vram_bytes or 1):
                    return True
            elif shared >= request.vram_bytes or 0 < (request.minimum_vram_bytes or 0) <= min(shared, largest_idle):
                return True
        return False

    def _summarise(self, request: Request) -> list[list[int]]:
        """What the nodes offer to requests of this kind, without the nodes that another one outdoes in everything."""
        cluster = self.cluster
        if request.gpu_count > cluster.width or request.num_nodes > len(cluster.nodes):
            return []
        matching = cluster.of_model(request.gpu_models)
        rank = -max(request.gpu_count, 1)
        shared = np.sort(cluster.vram * (matching & (np.maximum(cluster.sm, 0) >= request.sm_percent)))
        whole = np.sort(cluster.vram * (matching & cluster.idle()))
        rows = np.maximum(
            np.stack([shared[:, rank], whole[:, rank], whole[:, -1], cluster.cpu, cluster.ram], axis=1), 0
        )
        if request.gpu_count:
            rows = rows[rows[:, 0] > 0]
        if len(rows) < request.num_nodes:
            return []
        # Of several nodes, the worst must do. Being idle is asked of one only, as the others may have a larger card.
        limits = np.sort(rows, axis=0)[-request.num_nodes]
        limits[2] = rows[:, 2].max()
        rows = np.minimum(rows, limits)
        if request.num_nodes > 1:
            rows[:, 2] = limits[2]
        rows = rows[np.lexsort(rows.T[::-1])[::-1]]
        best = []
        while len(rows):
            best.append(rows[0].tolist())
            rows = rows[(rows > rows[0]).any(axis=1)]
        return best
