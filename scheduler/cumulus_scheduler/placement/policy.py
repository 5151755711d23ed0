"""Of the places where a job fits, the one that takes least from the jobs to come.

Every cost is in cards: GPU that later jobs are expected to lose. The weights rank the causes, surest first.
"""

from collections.abc import Sequence

import numpy as np

from cumulus_scheduler.placement.cluster import Amounts, Cluster, Floats, Mask, Spot, per_node
from cumulus_scheduler.placement.demand import Demand
from cumulus_scheduler.placement.records import Request

_SPOILED_GAP = 2.0
"""The gap that the job leaves is worth less than the gap that it found, by more than the job's own price."""
_UNWANTED = 1.0
"""A gain: the job takes a type of GPU that so few others accept that some of it would stay idle."""
_STRANDED = 0.5
"""The node is left with too little CPU or RAM for its free GPUs."""
_SCATTERED = 0.25
"""What is free is left in groups too small for the jobs that need several GPUs."""
_SCARCE = 0.1
"""The job takes a type of GPU that others depend on."""
_OPENED = 0.1
"""The job breaks into an idle GPU, which could have taken any job."""
_LAST_IDLE = 4.0
"""Added to that, divided by the idle GPUs: prices hold in the long run, and with few GPUs left there is none."""
_LOOSE = 0.01
"""Between places that are otherwise equal, the smaller gap wins."""
_RISKY = 1000.0
"""A card on which the job may run out of memory is the last resort."""


class Policy:
    """Places jobs on one set of hardware. A choice depends only on `past`, the request and what is free."""

    def __init__(self, past: Sequence[Request] = ()) -> None:
        self._past = past
        self._demand: Demand | None = None

    def place(self, cluster: Cluster, request: Request) -> list[Spot] | None:
        """A spot on each of the request's nodes. None only if it does not fit."""
        usable = cluster.usable(request)
        nodes = np.flatnonzero(cluster.hosts(request, usable))
        if len(nodes) < request.num_nodes:
            return None
        usable = usable[nodes]
        if len(nodes) == request.num_nodes and request.gpu_count * len(nodes) in (0, usable.sum()):
            costs, gpus = np.zeros(len(nodes)), np.argsort(~usable, axis=1, kind="stable")[:, : request.gpu_count]
        else:
            self._demand = self._demand or Demand(cluster, self._past)
            costs, gpus = _costs(self._demand, cluster, request, nodes, usable)
        best = [costs.argmin()] if request.num_nodes == 1 else np.argsort(costs, kind="stable")[: request.num_nodes]
        return [Spot(int(nodes[row]), tuple(sorted(gpus[row].tolist()))) for row in sorted(best)]


def _costs(demand: Demand, cluster: Cluster, request: Request, nodes: Amounts, usable: Mask) -> tuple[Floats, Amounts]:
    """For each of these nodes, the cost of placing the request there, and the GPUs to use."""
    vram, sm, scale = cluster.vram.take(nodes, 0), cluster.sm.take(nodes, 0), demand.scale.take(nodes, 0)
    all_idle = cluster.idle()
    idle = all_idle[nodes]
    worth = demand.worth(nodes, vram, sm)

    if request.vram_bytes:
        left = (vram - request.vram_bytes) * ~cluster.exclusive.take(nodes, 0)
        taken = worth - demand.worth(nodes, left, sm - request.sm_percent)
        price = demand.worth(nodes, np.array(request.vram_bytes), np.array(request.sm_percent or 100))
        opening = _OPENED + _LAST_IDLE / max(int(np.count_nonzero(all_idle)), 1)
        costs = _SPOILED_GAP * (taken - price) + opening * scale * idle
        costs += _LOOSE / demand.mean_card_bytes * vram + _RISKY * (vram < request.vram_bytes)
    else:
        taken = worth
        # Without a minimum nothing is known of the job's size, and the largest card is the likeliest to hold it.
        costs = scale if request.minimum_vram_bytes else -_RISKY * scale
    pressure = demand.pressure(cluster, nodes)
    type_cost = _SCARCE * pressure / (1 + pressure) - _UNWANTED * np.maximum(1 - pressure, 0) ** 2
    costs = np.where(usable, costs + type_cost * taken, np.inf)

    if request.gpu_count == 1:
        gpus = costs.argmin(axis=1)[:, None]
    else:
        gpus = np.argsort(costs, axis=1, kind="stable")[:, : request.gpu_count]
    chosen = np.arange(len(nodes))[:, None], gpus
    cards, idle_count, cpu, ram = per_node(worth), per_node(idle), cluster.cpu[nodes], cluster.ram[nodes]
    before = _waste(demand, cards, idle_count, cpu, ram)
    after = _waste(
        demand,
        np.maximum(cards - per_node(taken[chosen]), 0),
        idle_count - per_node(idle[chosen]),
        cpu - request.cpu_milli,
        ram - request.ram_bytes,
    )
    return per_node(costs[chosen]) + after - before, gpus


def _waste(demand: Demand, cards: Floats, idle: Floats, cpu: Amounts, ram: Amounts) -> Floats:
    """How much of each node's free GPU the state of the node as a whole puts at risk."""
    stranded = shut_out = np.zeros(len(cards))
    for need, free in ((demand.cpu, cpu), (demand.ram, ram)):
        if need:
            stranded = np.maximum(stranded, need.stranded(cards, free))
            shut_out = np.maximum(shut_out, need.shut_out(free))
    return _STRANDED * (stranded + cards * shut_out) + _SCATTERED * demand.scattered(cards, idle, cpu, ram)
