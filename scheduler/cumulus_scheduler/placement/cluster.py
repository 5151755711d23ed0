"""The cluster as arrays, and what fits on it now."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cumulus_scheduler.placement.records import Node, Request, Running, Share, is_wanted

Mask = NDArray[np.bool_]
Amounts = NDArray[np.int64]
Floats = NDArray[np.float64]
Footprint = dict[int, int]
"""Amounts by position in `Cluster.free`."""


class Spot(NamedTuple):
    """A node and some of its GPUs, by position."""

    node: int
    gpus: tuple[int, ...]


def per_node(by_gpu: Mask | Amounts | Floats) -> Floats:
    """Sums over each node's GPUs. On rows this short, `sum(axis=1)` is several times slower."""
    sums: Floats = np.einsum("ij->i", by_gpu.astype(float, copy=False))
    return sums


class Cluster:
    """What is free on each node and GPU. Arrays by GPU are [node, GPU], padded with GPUs that offer nothing.

    All four resources lie in the one vector `free`, so that another view of the same hardware (after evictions,
    say) is just another vector. An amount below zero means that a waiting job has been promised more than is free.
    """

    def __init__(self, nodes: Sequence[Node]) -> None:
        self.nodes = nodes
        self.width = max((len(node.gpus) for node in nodes), default=0) or 1
        self._slots = len(nodes) * self.width
        self._node_at = {node.name: n for n, node in enumerate(nodes)}
        self._gpu_at = [{gpu.id: g for g, gpu in enumerate(node.gpus)} for node in nodes]
        self._matches: dict[tuple[str, ...], Mask] = {}

        self.models = sorted({gpu.model for node in nodes for gpu in node.gpus})
        table = np.zeros((len(nodes), self.width, 7), np.int64)
        for n, node in enumerate(nodes):
            for g, gpu in enumerate(node.gpus):
                model = self.models.index(gpu.model)
                flags = gpu.is_quiet, gpu.is_exclusive
                table[n, g] = gpu.memory_bytes, gpu.foreign_bytes, gpu.available, model, *flags, gpu.foreign_sm_percent
        self.memory: Amounts = table[..., 0].copy()
        self.foreign: Amounts = table[..., 1].copy()
        self.model: Amounts = table[..., 3].copy()
        self.offered: Amounts = np.maximum(self.memory - self.foreign, 0) * table[..., 2]
        self.quiet: Mask = (self.offered > 0) & (table[..., 4] > 0)
        self.exclusive: Mask = table[..., 5] > 0
        hosts = [node.cpu_milli - node.foreign_cpu_milli for node in nodes]
        hosts += [node.ram_bytes - node.foreign_ram_bytes for node in nodes]
        self.capacity: Amounts = np.concatenate(
            [self.offered.ravel(), np.maximum(100 - table[..., 6].ravel(), 0), np.maximum(np.array(hosts, np.int64), 0)]
        )
        self._point_at(self.capacity.copy())

    def _point_at(self, free: Amounts) -> None:
        self.free = free
        self.vram, self.sm = free[: 2 * self._slots].reshape(2, len(self.nodes), self.width)
        self.cpu, self.ram = free[2 * self._slots :].reshape(2, len(self.nodes))

    def with_free(self, free: Amounts) -> "Cluster":
        view = object.__new__(Cluster)
        vars(view).update(vars(self))
        view._point_at(free)
        return view

    def of_model(self, wanted: tuple[str, ...]) -> Mask:
        if wanted not in self._matches:
            accepted = [position for position, model in enumerate(self.models) if is_wanted(model, wanted)]
            self._matches[wanted] = np.isin(self.model, accepted) & (self.memory > 0)
        return self._matches[wanted]

    def idle(self) -> Mask:
        """The GPUs that a job could have to itself."""
        idle: Mask = self.quiet & (self.vram == self.offered)
        return idle

    def usable(self, request: Request) -> Mask:
        """The GPUs that could each be one of the request's."""
        usable = self.idle() & (self.offered >= request.smallest_card_bytes) & (request.sm_percent <= 100)
        if request.vram_bytes:
            roomy = self.vram >= request.vram_bytes
            if request.sm_percent:
                roomy &= self.sm >= request.sm_percent
            usable |= roomy
        return usable & self.of_model(request.gpu_models) if request.gpu_models else usable

    def hosts(self, request: Request, usable: Mask) -> Mask:
        """The nodes that could each be one of the request's."""
        hosts: Mask = per_node(usable) >= request.gpu_count
        if request.cpu_milli:
            hosts &= self.cpu >= request.cpu_milli
        if request.ram_bytes:
            hosts &= self.ram >= request.ram_bytes
        return hosts

    def fits(self, request: Request) -> bool:
        return int(self.hosts(request, self.usable(request)).sum()) >= request.num_nodes

    def fits_at(self, request: Request, spots: Iterable[Spot]) -> bool:
        usable = self.usable(request)
        return all(
            all(usable[node, gpu] for gpu in gpus)
            and request.cpu_milli <= max(self.cpu[node], 0)
            and request.ram_bytes <= max(self.ram[node], 0)
            for node, gpus in spots
        )

    def granted(self, request: Request) -> Amounts:
        """The memory that the request would get on each GPU."""
        if not request.vram_bytes:
            return self.offered
        return np.where(self.exclusive, self.offered, np.minimum(self.offered, request.vram_bytes))

    def shares(self, request: Request, spots: Iterable[Spot]) -> tuple[Share, ...]:
        def size(node: int, gpu: int) -> int:
            offered: int = self.offered.item(node, gpu)
            return offered if self.exclusive.item(node, gpu) else min(offered, request.vram_bytes or offered)

        return tuple(
            Share(
                self.nodes[node].name,
                tuple([self.nodes[node].gpus[gpu].id for gpu in gpus]),
                tuple([size(node, gpu) for gpu in gpus]),
            )
            for node, gpus in spots
        )

    def spots(self, shares: Iterable[Share]) -> list[Spot]:
        """Where the shares lie, leaving out nodes and GPUs that are gone."""
        return [
            Spot(node, tuple(self._gpu_at[node][gpu] for gpu in share.gpu_ids if gpu in self._gpu_at[node]))
            for share in shares
            if (node := self._node_at.get(share.node)) is not None
        ]

    def footprint(self, request: Request, shares: Iterable[Share]) -> Footprint:
        footprint: Footprint = {}
        for share in shares:
            if (node := self._node_at.get(share.node)) is None:
                continue
            for gpu_id, size in zip(share.gpu_ids, share.vram_bytes, strict=True):
                if (gpu := self._gpu_at[node].get(gpu_id)) is None:
                    continue
                slot = node * self.width + gpu
                if request.vram_bytes and size >= request.vram_bytes and not self.exclusive.item(node, gpu):
                    footprint[slot] = size
                    footprint[self._slots + slot] = request.sm_percent
                else:
                    # The whole card, so that what other people give back later is not offered to a second job.
                    footprint[slot] = self.nodes[node].gpus[gpu].memory_bytes
            footprint[2 * self._slots + node] = request.cpu_milli
            footprint[2 * self._slots + len(self.nodes) + node] = request.ram_bytes
        return {position: amount for position, amount in footprint.items() if amount}

    def needs(self, request: Request, spots: Iterable[Spot]) -> Footprint:
        return self.footprint(request, self.shares(request, spots))

    def shortfall(self, request: Request, spot: Spot) -> Footprint:
        """What must be freed before the request fits there."""
        return self.lacking(self.needs(request, [spot]))

    def lacking(self, needs: Footprint) -> Footprint:
        lacking = {at: min(amount, self.capacity.item(at)) - self.free.item(at) for at, amount in needs.items()}
        return {at: amount for at, amount in lacking.items() if amount > 0}

    def book(self, footprint: Footprint) -> None:
        for position, amount in footprint.items():
            self.free[position] -= amount

    def release(self, footprint: Footprint) -> None:
        for position, amount in footprint.items():
            self.free[position] += amount

    def distances(self, request: Request, usable: Mask) -> tuple[Floats, Amounts]:
        """How far each node is from fitting the request on `usable` GPUs, and its GPUs, nearest first.

        Each resource counts by the part of the request that is lacking, so the distance never grows as jobs end.
        """
        granted = self.granted(request)
        lacking = np.maximum(granted - self.vram, 0) / np.maximum(granted, 1)
        if request.sm_percent:
            lacking += np.maximum(request.sm_percent - self.sm, 0) / request.sm_percent
        lacking[~usable] = np.inf
        order = np.argsort(lacking, axis=1, kind="stable")
        distance = np.take_along_axis(lacking, order[:, : request.gpu_count], axis=1).sum(axis=1)
        for need, free in ((request.cpu_milli, self.cpu), (request.ram_bytes, self.ram)):
            if need:
                distance += np.maximum(need - free, 0) / need
        return distance, order


class Tenants:
    """The running jobs and their footprints, laid out so that any subset can be added up at once."""

    def __init__(self, cluster: Cluster, jobs: Sequence[Running]) -> None:
        self.jobs = jobs
        self.footprints = [cluster.footprint(job.request, job.shares) for job in jobs]
        self._size = len(cluster.free)
        self._owner = np.repeat(np.arange(len(jobs)), np.array([len(each) for each in self.footprints], np.int64))
        self._position = np.array([at for each in self.footprints for at in each], np.int64)
        self._amount = np.array([amount for each in self.footprints for amount in each.values()], np.int64)

        self._holders: dict[int, list[int]] = {}
        for index, footprint in enumerate(self.footprints):
            for position in footprint:
                self._holders.setdefault(position, []).append(index)

        self.priority = np.array([job.priority for job in jobs], np.int64)
        self.started_at = np.array([job.started_at for job in jobs], float)
        self.submitted_at = np.array([job.started_at if job.submitted_at is None else job.submitted_at for job in jobs])
        self.staying = np.array([not job.stopping for job in jobs], bool)

    def held_by(self, chosen: Mask) -> Amounts:
        held = np.zeros(self._size, np.int64)
        rows = chosen[self._owner]
        np.add.at(held, self._position[rows], self._amount[rows])
        return held

    def holding(self, positions: Iterable[int], among: Mask) -> list[int]:
        """Which of these jobs hold something at one of the positions."""
        holders = {index for position in positions for index in self._holders.get(position, ())}
        return sorted(index for index in holders if among[index])
