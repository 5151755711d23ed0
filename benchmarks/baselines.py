"""The policies that Cumulus's placement is compared with, as the trace's own simulator defines them.

They share the product's test of what fits. Scores are whole numbers, and ties go to the first node.
"""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from benchmarks.cluster_trace import MILLI_BYTES
from cumulus_scheduler.placement import Request
from cumulus_scheduler.placement.cluster import Amounts, Cluster, Floats, Mask, Spot, per_node

_LARGEST_NODE_CPU_MILLI = 128_000
_LARGEST_NODE_GPU_MILLI = 8_000
_TYPICAL_SHARE = 0.95


def first_fit(cluster: Cluster, request: Request) -> list[Spot] | None:
    usable = cluster.usable(request)
    hosts = cluster.hosts(request, usable)
    return _tightest(cluster, request, usable, int(hosts.argmax())) if hosts.any() else None


def best_fit(cluster: Cluster, request: Request) -> list[Spot] | None:
    usable = cluster.usable(request)
    hosts = cluster.hosts(request, usable)
    if not hosts.any():
        return None
    cpu_left = (cluster.cpu - request.cpu_milli) / _LARGEST_NODE_CPU_MILLI
    gpu_left = (per_node(cluster.vram) / MILLI_BYTES - request.gpu_count * _milli(request)) / _LARGEST_NODE_GPU_MILLI
    scores = np.floor(100 * (1 - (cpu_left + gpu_left) / 2))
    return _tightest(cluster, request, usable, int(np.where(hosts, scores, -np.inf).argmax()))


class FragmentationGradientDescent:
    """FGD (Weng et al., 2023). Unlike the other policies, it is told the whole task list in advance."""

    def __init__(self, cluster: Cluster, requests: Sequence[Request]) -> None:
        shapes = Counter((each.cpu_milli, each.gpu_count, _milli(each), each.gpu_models) for each in requests)
        typical, covered = [], 0
        for shape, count in shapes.most_common():
            if covered >= _TYPICAL_SHARE * len(requests):
                break
            typical.append(shape)
            covered += count
        self._weights = np.array([shapes[shape] / covered for shape in typical])
        self._cpu, self._count, self._milli = np.array([shape[:3] for shape in typical]).T
        self._accepts = np.array([cluster.of_model(shape[3]).any(axis=1) for shape in typical]).T & (self._count > 0)
        # A node's score changes only with the node, so each request keeps its scores and the state they were for.
        self._scored: dict[tuple[int, int, int], tuple[Floats, Amounts, Amounts]] = {}
        self._changes = np.zeros(len(cluster.nodes), np.int64)

    def place(self, cluster: Cluster, request: Request) -> list[Spot] | None:
        """The caller must book the answer, and change the cluster in no other way."""
        usable = cluster.usable(request)
        hosts = cluster.hosts(request, usable)
        if not hosts.any():
            return None
        size = len(hosts)
        scores, gpus, scored_at = self._scored.setdefault(
            (request.cpu_milli, request.gpu_count, _milli(request)),
            (np.zeros(size), np.zeros(size, np.int64), np.full(size, -1)),
        )
        stale = np.flatnonzero(hosts & (scored_at != self._changes))
        scores[stale], gpus[stale] = self._score(cluster, request, stale, usable[stale])
        scored_at[stale] = self._changes[stale]
        node = int(np.where(hosts, scores, -1).argmax())
        self._changes[node] += 1
        if request.gpu_count == 1:
            return [Spot(node, (int(gpus[node]),))]
        return _tightest(cluster, request, usable, node)

    def _score(self, cluster: Cluster, request: Request, nodes: Amounts, usable: Mask) -> tuple[Floats, Amounts]:
        free, cpu = cluster.vram[nodes] // MILLI_BYTES, cluster.cpu[nodes]
        if request.gpu_count == 1:
            options, allowed = np.eye(cluster.width, dtype=bool)[None], usable
        else:
            options = (usable & (usable.cumsum(axis=1) <= request.gpu_count))[:, None]
            allowed = np.ones((len(nodes), 1), bool)
        before = self._waste(nodes, free[:, None], cpu)
        after = self._waste(nodes, free[:, None] - options * _milli(request), cpu - request.cpu_milli)
        scores = np.where(allowed, np.floor(100 / (1 + np.exp((after - before) / 1000))), -1)
        return scores.max(axis=1), scores.argmax(axis=1)

    def _waste(self, nodes: Amounts, free: Amounts, cpu: Amounts) -> Floats:
        """The GPU thousandths that a typical task cannot use. `free` is [node, option, GPU]."""
        enough = free[..., None] >= self._milli
        fits = (enough.sum(axis=2) >= self._count) & (self._accepts[nodes] & (cpu[:, None] >= self._cpu))[:, None]
        useful = (free[..., None] * enough).sum(axis=2) * fits
        waste: Floats = (free.sum(axis=2)[..., None] - useful) @ self._weights
        return waste


def _milli(request: Request) -> int:
    return request.vram_bytes // MILLI_BYTES if request.vram_bytes else 1000


def _tightest(cluster: Cluster, request: Request, usable: Mask, node: int) -> list[Spot]:
    order = np.lexsort((cluster.vram[node], ~usable[node]))
    return [Spot(node, tuple(sorted(order[: request.gpu_count].tolist())))]
