"""What past submissions say about the jobs to come, in the terms of one cluster."""

from collections import Counter
from collections.abc import Sequence
from operator import attrgetter

import numpy as np

from cumulus_scheduler.placement.cluster import Amounts, Cluster, Floats
from cumulus_scheduler.placement.prices import STEPS, gap_values
from cumulus_scheduler.placement.records import REMEMBERED, Request

# The mix of sizes drifts, so a gap keeps a little of its plain size as worth even if nothing seen so far fits it.
_PLAIN_SHARE = 0.1
# Jobs without a GPU go where CPU and RAM are spare, so only some of what they need competes with GPU jobs.
_COMPETING_SHARE = 0.5
_MOST_GANGS = 16

_COLUMNS = attrgetter("gpu_count", "num_nodes", "cpu_milli", "ram_bytes", "sm_percent", "smallest_card_bytes")


class HostNeed:
    """How much of one host resource, CPU or RAM, it takes to keep GPUs busy."""

    def __init__(self, amounts: Floats, cards: Floats, gpu_counts: Amounts, weights: Floats, others: float) -> None:
        """For each kind of GPU job: what it asks, its worth in cards, its GPUs, and its share of all GPU demand."""
        per_card = amounts / cards
        mean = float(weights @ per_card)
        self._per_card = mean * (1 + _COMPETING_SHARE * others)
        self._spread = np.sqrt(weights @ ((per_card - mean) ** 2 * np.minimum(cards, 1))) / self._per_card
        order = np.argsort(amounts / gpu_counts)
        self._steps = (amounts / gpu_counts)[order]
        self._shut_out = 1 - np.concatenate([[0], np.cumsum(weights[order])])

    def stranded(self, cards: Floats, free: Amounts) -> Floats:
        """How many of a node's free cards are expected to be left when the resource runs out."""
        lacking = cards - free / self._per_card
        # The needs of several jobs add up to roughly a normal variable, whose mean excess is close to this softplus.
        width = self._spread * np.sqrt(cards) / 1.7 + 1e-9
        stranded: Floats = np.maximum(lacking, 0) + width * np.log1p(np.exp(-np.minimum(np.abs(lacking) / width, 30)))
        return stranded

    def shut_out(self, free: Amounts) -> Floats:
        """The share of GPU demand that needs more than this for even one GPU."""
        shares: Floats = self._shut_out[np.searchsorted(self._steps, free, side="right")]
        return shares


class Demand:
    """Worth is counted in cards, and a card by its memory over the cluster's mean."""

    def __init__(self, cluster: Cluster, past: Sequence[Request]) -> None:
        kinds = Counter(past[-REMEMBERED:])
        requests = list(kinds)
        gpus, nodes, cpu, ram, sm, smallest = np.array(list(map(_COLUMNS, requests)), np.int64).reshape(-1, 6).T
        vram = np.array([request.vram_bytes or 0 for request in requests], np.int64)
        counts = np.array(list(kinds.values()), np.int64) * nodes

        cards, card_at = np.unique(np.maximum(cluster.memory, 1), return_inverse=True)
        self._card_bytes = np.maximum(cluster.memory, 1.0)
        self._table_start = card_at.reshape(cluster.memory.shape) * (STEPS + 1)
        self.mean_card_bytes = mean_card = float(cluster.memory.sum() / max((cluster.memory > 0).sum(), 1)) or 1.0
        self.scale: Floats = cluster.memory / mean_card

        tables = []
        for card in cards.tolist():
            sharing = (gpus > 0) & (vram > 0) & (vram <= card)
            priced = gap_values(vram[sharing] * STEPS // card, (counts * gpus)[sharing])
            tables.append(
                ((1 - _PLAIN_SHARE) * priced + _PLAIN_SHARE * np.linspace(0, 1, STEPS + 1)) * card / mean_card
            )
        self._tables: Floats = np.concatenate(tables)
        shared = counts * gpus * (vram > 0)
        self._compute_share = float(shared[sm > 0].sum() / max(shared.sum(), 1))

        # Each kind of job is sized on the smallest card that holds it, and weighs as much as the GPU that it takes.
        home = np.minimum(np.searchsorted(cards, vram), len(cards) - 1)
        steps = np.minimum(vram * STEPS // cards[home], STEPS)
        worth: Floats = np.where(vram > 0, np.maximum(self._tables[home * (STEPS + 1) + steps], 1e-3), 1.0) * gpus
        weights = counts * np.maximum(worth, gpus * vram / mean_card)
        weights /= weights.sum() or 1
        on_gpu = gpus > 0

        def need(amounts: Amounts) -> HostNeed | None:
            totals = amounts * counts.astype(float)
            if not totals[on_gpu].any():
                return None
            others = totals[~on_gpu].sum() / totals[on_gpu].sum()
            return HostNeed(amounts[on_gpu].astype(float), worth[on_gpu], gpus[on_gpu], weights[on_gpu], others)

        self.cpu, self.ram = need(cpu), need(ram)

        # One job as wide as the widest node is assumed, or a new cluster would break that node up before any came.
        assumed = cluster.width / (cluster.width + float(counts @ gpus))
        gangs = {(cluster.width, 0, 0): assumed} if cluster.width > 1 else {}
        for kind in np.flatnonzero(gpus > 1).tolist():
            shape = int(gpus[kind]), int(cpu[kind]), int(ram[kind])
            gangs[shape] = gangs.get(shape, 0) + (1 - assumed) * weights[kind]
        commonest = sorted(gangs, key=gangs.__getitem__, reverse=True)[:_MOST_GANGS]
        self._gang_shapes = np.maximum(np.array(commonest, float).reshape(-1, 3).T[..., None], 1e-9)
        self._gang_weights = np.array([gangs[shape] for shape in commonest])

        self._learn_limits(cluster, requests, np.searchsorted(cards, smallest), cards, weights)

    def _learn_limits(
        self, cluster: Cluster, requests: list[Request], smallest: Amounts, cards: Amounts, weights: Floats
    ) -> None:
        """Group the demand by the types of GPU, a model in a size, that it can use."""
        _, example, type_at = np.unique(
            cluster.model * len(self._tables) + self._table_start, return_index=True, return_inverse=True
        )
        self._type_at = type_at.reshape(cluster.memory.shape)
        limits: dict[tuple[tuple[str, ...], int], float] = {}
        for request, card, weight in zip(requests, smallest.tolist(), weights.tolist(), strict=True):
            if weight and card < len(cards):
                limits[request.gpu_models, card] = limits.get((request.gpu_models, card), 0) + weight
        self._accepts = np.array(
            [(cluster.of_model(models) & (cluster.memory >= cards[card])).ravel()[example] for models, card in limits],
            float,
        ).reshape(len(limits), len(example))
        self._limit_weights = np.array(list(limits.values()))

    def worth(self, nodes: Amounts, vram: Amounts, sm: Amounts) -> Floats:
        """What gaps with this much memory and compute are worth on each GPU of these nodes."""
        start = self._table_start.take(nodes, 0)
        steps = np.minimum(np.maximum(vram, 0) * float(STEPS) / self._card_bytes.take(nodes, 0), STEPS).astype(np.int64)
        worth: Floats = self._tables.take(start + steps)
        if self._compute_share:
            usable = np.clip(sm * (STEPS // 100), 0, steps)
            worth += self._compute_share * (self._tables[start + usable] - worth)
        return worth

    def scattered(self, cards: Floats, idle: Floats, cpu: Amounts, ram: Amounts) -> Floats:
        """How many of each node's free cards the jobs that need several GPUs cannot use, weighed by their demand."""
        scattered: Floats = cards * float(self._gang_weights.sum())
        if len(self._gang_weights):
            several = np.flatnonzero(idle > 1)
            gpus, each_cpu, each_ram = self._gang_shapes
            by_host = np.minimum(np.maximum(cpu[several], 1) / each_cpu, np.maximum(ram[several], 1) / each_ram)
            jobs = np.floor(np.minimum(idle[several] / gpus, by_host))
            scattered[several] -= self._gang_weights @ (jobs * gpus)
        return scattered

    def pressure(self, cluster: Cluster, nodes: Amounts) -> Floats | float:
        """For each GPU of these nodes, the demand for its type over what is free of it. The cluster's mean is 1."""
        if len(self._limit_weights) < 2:
            return 1.0
        free = np.bincount(self._type_at.ravel(), np.maximum(cluster.vram, 0).ravel()) + 1
        by_type: Floats = (self._limit_weights / np.maximum(self._accepts @ free, 1)) @ self._accepts * free.sum()
        return by_type.take(self._type_at.take(nodes, 0))
