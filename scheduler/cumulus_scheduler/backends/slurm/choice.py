"""Which kind of GPU, and how much of it, a job asks Slurm for."""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

from cumulus.errors import InputError, suggest
from cumulus.units import GIB, MIB, format_duration, format_size
from cumulus_scheduler.backends.slurm.constraints import satisfies
from cumulus_scheduler.backends.slurm.inventory import MIG_PROFILE, GpuClass, Host, Inventory
from cumulus_scheduler.backends.slurm.options import SlurmOptions
from cumulus_scheduler.jobs.job import Job
from cumulus_scheduler.placement import Gpu, Node, Request, Start, Waiting, refusal, schedule
from cumulus_scheduler.placement.records import is_wanted

_UNKNOWN_BYTES = 2**40
_LEAST_RAM_BYTES = 4 * GIB
_OFFERED_RAM = 0.9  # Sites keep some for the system, and sinfo does not say how much.
_MOST_CPUS_A_GPU = 8


@dataclass(frozen=True, kw_only=True)
class Bounds:
    """Where a job may run."""

    partitions: Sequence[str] = ()
    """Empty stands for the default one."""
    included: Collection[str] = ()
    excluded: Collection[str] = ()
    constraint: str | None = None


@dataclass(frozen=True, kw_only=True)
class Choice:
    gres: str | None
    shards: int
    is_per_task: bool
    """Whether `gres` is asked for the node's one task. Only so do shards stay on one GPU, where they may span."""
    feature: str | None
    excluded: frozenset[str]
    """The nodes that Slurm would take for `gres` and `feature`, and must not."""
    cpus: int
    ram_bytes: int | None
    share_bytes: int | None
    is_capped: bool
    largest_gpu_bytes: int
    """The most that it could be given after running out of memory."""
    free_nodes: tuple[str, ...]
    """Where placement would start it now. Empty if it has to wait."""
    description: str
    warning: str | None


@dataclass(frozen=True)
class _Offer:
    """What the job would ask of one class of GPU. A CPU job has no class."""

    kind: GpuClass | None
    hosts: list[Host]
    request: Request
    shards: int
    """Fewer than the GPU has. 0 takes it whole."""

    @property
    def memory_bytes(self) -> int:
        return (self.kind and self.kind.memory_bytes) or 0

    def nodes(self, *, only_free: bool) -> list[Node]:
        return [_node(host, self.kind, only_free=only_free, is_whole=not self.shards) for host in self.hosts]

    def free_nodes(self) -> tuple[str, ...]:
        (decision,) = schedule(self.nodes(only_free=True), [], [Waiting("job", self.request, 1, 0.0)], now=0.0)
        return tuple(share.node for share in decision.shares) if isinstance(decision, Start) else ()


def choose(inventory: Inventory, job: Job, request: Request, bounds: Bounds) -> Choice:
    """The smallest class that fits and is free, or else the smallest that fits. InputError if none ever would."""
    names = _partitions(inventory, job, bounds)
    members = [host for host in inventory.hosts if host.partitions & names]
    hosts = _allowed(inventory, members, job, bounds)
    offers = list(_offers(hosts, job, request))
    if not request.vram_bytes:
        # Nothing says that a slice holds the job, and the smallest kind would always be one.
        offers = [offer for offer in offers if not _is_unasked_slice(offer.kind, request)] or _largest(offers)
    offers.sort(key=lambda offer: _rank(offer, request))
    if not offers:
        raise _refused(inventory, names, hosts, job, request)
    offer, free_nodes = next(((offer, nodes) for offer in offers if (nodes := offer.free_nodes())), (None, ()))
    offer = offer or min(offers, key=lambda each: sum(host.is_in_service for host in each.hosts) < request.num_nodes)

    kind, count = offer.kind, request.gpu_count
    gres = share = warning = None
    feature = kind.feature if kind and not bounds.constraint else None
    description, shards = "no GPU", 0
    if kind is not None:
        typed = f":{kind.gres_type}" if kind.gres_type else ""
        # A job that asks for `gpu` and preempts shard jobs is started beside those that Slurm left on the GPU.
        preempts = count == 1 and any(partition.can_be_preempted for partition in inventory.partitions.values())
        shards = offer.shards or (kind.shards if preempts else 0)
        gres = f"shard{typed}:{shards}" if shards else f"gpu{typed}:{count}"
        share = kind.memory_bytes and (kind.memory_bytes * shards // kind.shards if shards else kind.memory_bytes)
        size = format_size(share) if share else "unknown size"
        description = f"{count} whole {kind.model} GPU{'s' * (count > 1)} ({size})"
        if offer.shards:
            description = f"{size} ({shards} of {kind.shards} shards) of one {kind.model} GPU"
        if kind.memory_bytes is None:
            warning = (
                f"The memory of the cluster's {kind.model} GPUs is not known, so the job takes them whole and may not "
                "fit. Give it in the setting slurm_gpu_memory, by GPU type or node feature."
            )
        elif not request.vram_bytes and _is_unasked_slice(kind, request):
            warning = (
                f"The job's size is not known, and the only GPUs open to it are MIG slices. It gets the largest, of "
                f"{size}, and may not fit. Give it hints or vram_gb, or another partition."
            )
    chosen = {host.name for host in offer.hosts}
    rivals = [host for host in members if _slurm_would_take(host, kind, feature or bounds.constraint)]
    return Choice(
        gres=gres,
        shards=shards,
        is_per_task=shards > 0 and inventory.shards_may_span,
        feature=feature,
        excluded=frozenset({host.name for host in rivals} - chosen | set(bounds.excluded)),
        cpus=offer.request.cpu_milli // 1000,
        ram_bytes=offer.request.ram_bytes or None,
        share_bytes=share,
        is_capped=offer.shards > 0,
        largest_gpu_bytes=max(each.memory_bytes for each in offers),
        free_nodes=free_nodes,
        description=description if request.num_nodes == 1 else f"{description} on each of {request.num_nodes} nodes",
        warning=warning,
    )


def _partitions(inventory: Inventory, job: Job, bounds: Bounds) -> set[str]:
    """Those that would let it start. Slurm may accept a job that is beyond a partition's limits, and never run it."""
    known = inventory.partitions
    for name in bounds.partitions:
        if name not in known:
            raise InputError("partition", name, "is not one of the cluster's", suggest(name, known))
    names = bounds.partitions or [name for name in known if known[name].is_default] or list(known)
    seconds, count = job.spec.time_limit_seconds or 0, job.spec.num_nodes
    if not names:
        raise InputError("job", job.name, "cannot run: Slurm shows no nodes", "See what `sinfo --all` says.")
    if not (long_enough := [name for name in names if seconds <= (known[name].longest_seconds or math.inf)]):
        longest = format_duration(max(known[name].longest_seconds or 0 for name in names))
        problem = f"is above the {longest} that {_named(names)} allows"
        raise InputError("time_limit", job.spec.time_limit, problem, "Lower it: a job that saves is requeued.")
    if not (wide_enough := {name for name in long_enough if count <= (known[name].most_nodes or count)}):
        most = max(known[name].most_nodes or 0 for name in long_enough)
        raise InputError("num_nodes", count, f"is above the {most} that {_named(names)} allows", "Ask for fewer.")
    return wide_enough


def _allowed(inventory: Inventory, members: list[Host], job: Job, bounds: Bounds) -> list[Host]:
    everywhere = {host.name for host in inventory.hosts}
    for option, names in (("include_nodes", bounds.included), ("exclude_nodes", bounds.excluded)):
        if unknown := sorted(set(names) - everywhere):
            raise InputError(option, unknown[0], "is not one of the cluster's nodes", suggest(unknown[0], everywhere))
    hosts = [host for host in members if satisfies(host.features, bounds.constraint)]
    if not hosts:
        features = {feature for host in members for feature in host.features}
        fix = suggest(bounds.constraint, features) if features else "Its nodes have no features."
        raise InputError("constraint", bounds.constraint, "is met by no node of the partition", fix)
    wanted = set(bounds.included or everywhere) - set(bounds.excluded)
    return [host for host in hosts if host.name in wanted]


def _offers(hosts: Sequence[Host], job: Job, request: Request) -> Iterator[_Offer]:
    kinds = dict.fromkeys(card.kind for host in hosts for card in host.cards) if request.gpu_count else [None]
    for kind in kinds:
        if kind and kind.is_slice and not _may_have_slices(kind, request):
            continue
        offer = _offer(kind, [host for host in hosts if kind is None or _count(host, kind)], job, request)
        if offer.hosts and refusal(offer.nodes(only_free=False), offer.request) is None:
            yield offer


def _may_have_slices(kind: GpuClass, request: Request) -> bool:
    """NCCL does not work between slices. One on each of several nodes can do without it, if the user says so."""
    return request.gpu_count == 1 and (request.num_nodes == 1 or not _is_unasked_slice(kind, request))


def _is_unasked_slice(kind: GpuClass | None, request: Request) -> bool:
    """The gpu_type A100 matches a100_1g.5gb too, but only one with the profile asks for a slice."""
    profiles = tuple(name for name in request.gpu_models if MIG_PROFILE.search(name))
    return kind is not None and kind.is_slice and not (profiles and is_wanted(kind.model, profiles))


def _largest(offers: Sequence[_Offer]) -> list[_Offer]:
    most = max((offer.memory_bytes for offer in offers), default=0)
    return [offer for offer in offers if offer.memory_bytes == most]


def _offer(kind: GpuClass | None, hosts: list[Host], job: Job, request: Request) -> _Offer:
    shards, part = 0, float(request.gpu_count)
    asked = replace(_with_host_needs(job, request), vram_bytes=None, minimum_vram_bytes=request.smallest_card_bytes)
    # A job's shards are asked for so that they all lie on one GPU of each node.
    if kind and kind.shards and kind.memory_bytes and request.vram_bytes and request.gpu_count == 1:
        needed = math.ceil(request.vram_bytes * kind.shards / kind.memory_bytes)
        if needed < kind.shards:
            shards, part = needed, needed / kind.shards
            asked = replace(asked, vram_bytes=kind.memory_bytes * shards // kind.shards, minimum_vram_bytes=None)

    # Left unsaid, RAM is the whole node's at many sites, and then nothing can share the GPU.
    able = [host for host in hosts if kind is None or _count(host, kind) >= request.gpu_count]
    cpus = asked.cpu_milli // 1000 or min((_fair_cpus(host, part, job) for host in able), default=1)
    ram = asked.ram_bytes or min((_fair_ram(host, part, cpus) for host in able), default=0)
    return _Offer(kind, hosts, replace(asked, cpu_milli=cpus * 1000, ram_bytes=ram), shards)


def _with_host_needs(job: Job, request: Request) -> Request:
    """Slurm deals in whole cores, does not count compute, and ends a job at the RAM that it reserved."""
    spec, for_each_rank = job.spec, SlurmOptions.of(job).cpus_per_task
    cpus = for_each_rank * spec.ranks_per_node if for_each_rank else math.ceil(request.cpu_milli / 1000)
    return replace(request, sm_percent=0, cpu_milli=cpus * 1000, ram_bytes=spec.ram_limit_bytes or request.ram_bytes)


def _fair_cpus(host: Host, gpus: float, job: Job) -> int:
    fair = min(int(host.cpus * gpus / len(host.cards)), math.ceil(_MOST_CPUS_A_GPU * gpus)) if gpus else 0
    return min(max(fair, job.spec.ranks_per_node), host.cpus)


def _fair_ram(host: Host, gpus: float, cpus: int) -> int:
    """As large a part of the node's RAM as the job has of its GPUs. 0 where Slurm has not been told the RAM."""
    offered = host.ram_bytes * _OFFERED_RAM
    fair = offered * (gpus / len(host.cards) if gpus else cpus / host.cpus)
    return int(min(max(fair, min(_LEAST_RAM_BYTES, offered / 8)), offered)) // MIB * MIB


def _rank(offer: _Offer, request: Request) -> tuple[bool, bool, int, bool]:
    """Roomy cards from the smallest, then tight ones from the largest, then those of unknown size."""
    memory = offer.memory_bytes
    is_tight = memory < (request.vram_bytes or 0)
    return not memory, is_tight, -memory if is_tight else memory, not offer.shards


def _count(host: Host, kind: GpuClass) -> int:
    return sum(card.kind == kind for card in host.cards)


def _node(host: Host, kind: GpuClass | None, *, only_free: bool, is_whole: bool = True) -> Node:
    """For placement, with the GPUs of one class, or with all."""
    gpus = []
    for index, card in enumerate(host.cards):
        if kind in (None, card.kind):
            memory = card.kind.memory_bytes or _UNKNOWN_BYTES
            is_offered = host.is_in_service and not (is_whole and card.taken)
            gpus.append(Gpu(str(index), card.kind.model, memory, int(memory * card.taken), is_offered))
    if not only_free:
        return Node(host.name, tuple(gpus), host.cpus * 1000, host.ram_bytes)
    return Node(host.name, tuple(gpus), host.free_cpus * 1000 * host.is_in_service, host.free_ram_bytes)


def _slurm_would_take(host: Host, kind: GpuClass | None, constraint: str | None) -> bool:
    has_type = kind is None or any(kind.gres_type in (None, card.kind.gres_type) for card in host.cards)
    return has_type and satisfies(host.features, constraint)


def _refused(inventory: Inventory, names: set[str], hosts: list[Host], job: Job, request: Request) -> InputError:
    if not hosts:
        fix = "Look at include_nodes and exclude_nodes, or give drained ones back with `cumulus undrain`."
        return InputError("job", job.name, f"has no node left to run on in {_named(names)}", fix)
    kinds = {card.kind for host in hosts for card in host.cards} if request.gpu_count else set()
    barred = {kind for kind in kinds if kind.is_slice and not _may_have_slices(kind, request)}
    whole = [replace(host, cards=tuple(card for card in host.cards if card.kind not in barred)) for host in hosts]
    nodes = [_node(host, None, only_free=False) for host in whole]
    reason = refusal(nodes, _with_host_needs(job, request)) or "No one kind of GPU is there in that number."
    if barred:
        reason += " MIG slices do not count, since NCCL does not work between them."
    others = [
        name
        for name in inventory.partitions.keys() - names
        if any(_offers([host for host in inventory.hosts if name in host.partitions], job, request))
    ]
    fix = "Ask for less, or see with `cumulus predict --gpu` what would make it fit."
    if others and len(hosts) == sum(bool(host.partitions & names) for host in inventory.hosts):
        fix = f"It would fit in {_named(others)}."
    problem = f"can never run on the nodes that it may use in {_named(names)}: it asks for {job.sizing}. {reason}"
    return InputError("job", job.name, problem.rstrip("."), fix)


def _named(partitions: Collection[str]) -> str:
    return f"partition {' or '.join(sorted(partitions))}"
