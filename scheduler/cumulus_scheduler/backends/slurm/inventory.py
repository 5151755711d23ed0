"""The cluster's partitions, nodes and GPUs, as Slurm reports them."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from cumulus.units import GIB, MIB, parse_size
from cumulus_predictor import gpu_memory_bytes
from cumulus_scheduler.backends.slurm.commands import expand_nodes, parse_time, run, table

_COLUMNS = (
    *("Partition", "Time", "Size", "PreemptMode"),
    *("NodeList", "StateLong", "CPUsState", "Memory", "AllocMem", "Gres", "GresUsed", "Features"),
)
# A mark after the state says more: ~ and # are nodes that start on demand, and - is planned for a waiting job.
_IN_SERVICE = re.compile(r"(idle|mixed|allocated|completing|planned)[-+~#]?")
_GRES = re.compile(r"\b(gpu|shard)(?::([^:,()]+|\(null\)))??(?::no_consume)?[:=](\d+)([KM]?)(?:\(([^)]*)\))?(?=,|$)")
MIG_PROFILE = re.compile(r"\dg[._](\d+)gb", re.IGNORECASE)


@dataclass(frozen=True)
class Partition:
    name: str
    is_default: bool
    longest_seconds: float | None
    most_nodes: int | None
    can_be_preempted: bool


@dataclass(frozen=True)
class GpuClass:
    """GPUs that are all the same to a job."""

    gres_type: str | None
    feature: str | None
    """The node feature that told its memory, if one did."""
    memory_bytes: int | None
    shards: int
    """How many each GPU is divided into. 0 if it is only to be had whole."""

    @property
    def model(self) -> str:
        return " ".join(dict.fromkeys(filter(None, [self.gres_type, self.feature]))) or "untyped"

    @property
    def is_slice(self) -> bool:
        """Whether it is a part of a GPU that MIG has divided."""
        return MIG_PROFILE.search(self.model) is not None


@dataclass(frozen=True)
class HostGpu:
    kind: GpuClass
    taken: float = 0.0
    """The part of it that jobs have, from 0 to 1."""


@dataclass(frozen=True)
class Host:
    name: str
    partitions: frozenset[str]
    state: str
    cpus: int
    free_cpus: int
    ram_bytes: int
    free_ram_bytes: int
    features: frozenset[str]
    cards: tuple[HostGpu, ...]

    @property
    def is_in_service(self) -> bool:
        return _IN_SERVICE.fullmatch(self.state) is not None


@dataclass(frozen=True)
class Inventory:
    partitions: dict[str, Partition]
    hosts: list[Host]
    shards_may_span: bool = False
    """Whether Slurm makes up a job's shards from several GPUs, when no one GPU has enough of them free."""

    @classmethod
    def read(cls, gpu_memory: Mapping[str, str]) -> "Inventory":
        """One question to the controller, and two more if the site has shards."""
        rows = table("sinfo", _COLUMNS, "--Node")
        # sinfo's own count of used shards is wrong in some releases.
        shares = _running_shares() if any(any(_shards(row[-2])) for row in rows) else {}
        has_shards = any(any(_shards(row[-3])) for row in rows)
        may_span = has_shards and "MULTIPLE_SHARING_GRES_PJ" in run("scontrol", "show", "config")
        return replace(cls.parse(rows, shares, gpu_memory), shards_may_span=may_span)

    @classmethod
    def parse(
        cls, rows: Sequence[Sequence[str]], shares: Mapping[str, Sequence[int]], gpu_memory: Mapping[str, str]
    ) -> "Inventory":
        """`shares` has, for each node, the shards of each job on it."""
        sizes = {name.lower(): parse_size("slurm_gpu_memory", size) for name, size in gpu_memory.items()}
        partitions: dict[str, Partition] = {}
        hosts: dict[str, Host] = {}
        for label, longest, size, preemption, name, state, cpus, ram, used_ram, gres, used, listed in rows:
            partition, most = label.removesuffix("*"), size.rpartition("-")[2]
            partitions[partition] = Partition(
                name=partition,
                is_default=label.endswith("*"),
                longest_seconds=parse_time(longest),
                most_nodes=int(most) if most.isdigit() else None,
                can_be_preempted=preemption != "OFF",
            )
            if name not in hosts:
                features = frozenset(listed.split(",")) - {"(null)", ""}
                _, free_cpus, _, all_cpus = map(int, cpus.split("/"))
                hosts[name] = Host(
                    name=name,
                    partitions=frozenset(),
                    state=state,
                    cpus=all_cpus,
                    free_cpus=free_cpus,
                    ram_bytes=int(ram) * MIB,
                    free_ram_bytes=(int(ram) - int(used_ram)) * MIB,
                    features=features,
                    cards=_occupied(_classes(gres, features, sizes), used, shares.get(name, ())),
                )
            hosts[name] = replace(hosts[name], partitions=hosts[name].partitions | {partition})
        return cls(partitions, list(hosts.values()))


def _gres(text: str) -> Iterator[tuple[str, str | None, int, str]]:
    """The name, type, count and remark of each GPU entry in a list such as "gpu:a100:4(S:0-1),shard:48K"."""
    for name, gres_type, count, unit, remark in _GRES.findall(text):
        scale = {"": 1, "K": 2**10, "M": 2**20}[unit]
        yield name, None if gres_type in ("", "(null)") else gres_type, int(count) * scale, remark


def _shards(text: str) -> list[int]:
    return [count for name, _, count, _ in _gres(text) if name == "shard"]


def _running_shares() -> dict[str, list[int]]:
    shares: dict[str, list[int]] = defaultdict(list)
    columns = ("NodeList", "NumTasks", "tres-per-task", "tres-per-node")
    for listed, tasks, for_each_task, for_each_node in table("squeue", columns, "--states=RUNNING"):
        if _shards(for_each_task) or _shards(for_each_node):
            for node in (nodes := expand_nodes([listed])):
                tasks_here = math.ceil(int(tasks) / len(nodes)) if tasks.isdigit() else 1
                shares[node] += _shards(for_each_node) or _shards(for_each_task) * tasks_here
    return shares


def _classes(gres: str, features: frozenset[str], sizes: Mapping[str, int]) -> list[GpuClass]:
    """One for each GPU of a node."""
    counts: dict[str, dict[str | None, int]] = {"gpu": defaultdict(int), "shard": defaultdict(int)}
    for name, gres_type, count, _ in _gres(gres):
        counts[name][gres_type] += count
    gpus = {gres_type: count for gres_type, count in counts["gpu"].items() if count}
    classes = []
    for gres_type, count in gpus.items():
        # On a node with several types, a feature does not say which of them it is about.
        feature, memory = _memory(gres_type, sorted(features) if len(gpus) == 1 else [], sizes)
        shards = counts["shard"][gres_type] // count or counts["shard"][None] // sum(gpus.values())
        classes += [GpuClass(gres_type, feature, memory, shards)] * count
    return classes


def _memory(gres_type: str | None, features: Sequence[str], sizes: Mapping[str, int]) -> tuple[str | None, int | None]:
    """A GPU's memory, and the feature that tells it. The setting goes before the catalogue."""
    name = (gres_type or "").lower()
    # A slice's other names, such as the feature a100, are those of the card that it is cut from.
    profiles = [feature for feature in features if MIG_PROFILE.search(feature)]
    if profiles or MIG_PROFILE.search(name):
        feature = None if MIG_PROFILE.search(name) else min(profiles, key=_slice_bytes)
        return feature, sizes.get((feature or name).lower()) or _slice_bytes(feature or name)
    for feature in features:
        if feature.lower() in sizes:
            return feature, sizes[feature.lower()]
    if name in sizes:
        return None, sizes[name]
    best: tuple[str | None, int | None] = None, gpu_memory_bytes(name)
    for feature in features:
        # A name without a size stands for the smaller card, so the largest match is the most exact.
        memory = gpu_memory_bytes(feature) or (gpu_memory_bytes(f"{name}-{feature}") if name else None)
        if memory and memory > (best[1] or 0):
            best = feature, memory
    return best


def _slice_bytes(name: str) -> int:
    return round(int(MIG_PROFILE.findall(name)[0]) * 0.95 * GIB)  # The name rounds up: 1g.5gb has 4.75 GiB.


def _occupied(classes: Sequence[GpuClass], used: str, shares: Sequence[int]) -> tuple[HostGpu, ...]:
    """Slurm does not say cheaply which GPU a job's shards are on, but it gives them the first that has room."""
    taken = [0.0] * len(classes)
    for name, gres_type, count, remark in _gres(used):
        if name == "gpu":
            spans = [(int(first), int(last or first)) for first, last in re.findall(r"(\d+)(?:-(\d+))?", remark)]
            ours = [index for index, kind in enumerate(classes) if gres_type in (None, kind.gres_type)]
            ours.sort(key=lambda index: not any(first <= index <= last for first, last in spans))
            for index in ours[:count]:
                taken[index] = 1.0
    left = [0 if part else kind.shards for kind, part in zip(classes, taken, strict=True)]
    for count in sorted(shares, reverse=True):
        # A job that fits on none runs all the same, so its shards span several.
        for index in [index for index, room in enumerate(left) if room >= count][:1] or range(len(left)):
            if part := min(count, left[index]):
                count, left[index] = count - part, left[index] - part
                taken[index] = 1 - left[index] / classes[index].shards
    return tuple(map(HostGpu, classes, taken))
