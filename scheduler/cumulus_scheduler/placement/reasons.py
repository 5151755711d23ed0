"""Decisions in words."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from cumulus.units import format_size
from cumulus_scheduler.placement.cluster import Cluster
from cumulus_scheduler.placement.records import Gpu, Node, Request, Running, Share, Waiting

_MOST_NAMED = 4


def refusal(nodes: Sequence[Node], request: Request) -> str | None:
    """Why the request could never run, even on these nodes empty and undrained. None if it could."""
    if sum(node.could_host(request) for node in nodes) >= request.num_nodes:
        return None
    cluster = Cluster(
        [
            Node(
                node.name,
                tuple(Gpu(gpu.id, gpu.model, gpu.memory_bytes) for gpu in node.gpus),
                node.cpu_milli,
                node.ram_bytes,
            )
            for node in nodes
        ]
    )
    if request.sm_percent > 100:
        return f"The job needs {request.sm_percent}% of a GPU's compute. Ask for 100% at most."
    if request.num_nodes > len(nodes):
        return f"The job needs {_count(request.num_nodes, 'node')}, but the cluster has {len(nodes)}."
    if request.gpu_count:
        matching = cluster.of_model(request.gpu_models)
        if not cluster.models:
            return f"The job needs {_count(request.gpu_count, 'GPU')}, but there are none."
        if not matching.any():
            wanted = " or ".join(request.gpu_models)
            return f"The job needs a GPU of model {wanted}, but there is only {_names(cluster.models)}."
        if (largest := int(cluster.memory[matching].max())) < request.smallest_card_bytes:
            kind = "GPU of that model" if request.gpu_models else "GPU"
            needed, there = _distinct_sizes(request.smallest_card_bytes, largest)
            return f"The job needs at least {needed} on a GPU, but the largest {kind} has {there}."
    return f"The job needs {needs(request)}, but {_obstacle(cluster, request, '')}."


def needs(request: Request) -> str:
    if not request.gpu_count:
        text = "no GPU"
    elif not request.vram_bytes:
        text = _count(request.gpu_count, "whole GPU")
    elif request.gpu_count == 1:
        text = f"{format_size(request.vram_bytes)} on 1 GPU"
    else:
        text = f"{format_size(request.vram_bytes)} on each of {request.gpu_count} GPUs"
    if request.gpu_count and request.gpu_models:
        text += f" ({' or '.join(request.gpu_models)})"
    if request.gpu_count and request.sm_percent:
        text += f", {request.sm_percent}% of the compute"
    if request.cpu_milli:
        text += f", {_cores(request.cpu_milli)}"
    if request.ram_bytes:
        text += f", {format_size(request.ram_bytes)} of RAM"
    return text if request.num_nodes == 1 else f"{text} on each of {request.num_nodes} nodes"


def started(request: Request, shares: Sequence[Share]) -> str:
    if not request.gpu_count:
        return f"Runs on {_place(shares)}, without a GPU."
    smallest = min(size for share in shares for size in share.vram_bytes)
    if not request.vram_bytes:
        return f"Has all of {_place(shares)} ({format_size(smallest)})."
    if smallest < request.vram_bytes:
        return (
            f"A tight fit on {_place(shares)}: the job gets all {format_size(smallest)} of a card, less than the "
            f"{format_size(request.vram_bytes)} that it would reserve on a larger one."
        )
    if smallest > request.vram_bytes:
        return f"Has all of {_place(shares)} ({format_size(smallest)}), which admits one process at a time."
    return f"Has {format_size(smallest)} on {_place(shares)}."


def evicted(victim: Running, job: Waiting) -> str:
    return (
        f"Evicted at priority {victim.priority} for job {job.job_id}, "
        f"which has priority {job.priority} and needs {needs(job.request)}."
    )


def clearing(request: Request, shares: Sequence[Share], leaving: Sequence[str]) -> str:
    who = _listed("job", leaving) if leaving else "other jobs"
    return f"Needs {needs(request)}. Waiting for {who} to stop and leave {_place(shares)}."


def queued(request: Request) -> str:
    return f"Needs {needs(request)}. There is no room, and other jobs are ahead in the queue."


def behind(request: Request, job_ids: Sequence[str]) -> str:
    return f"Needs {needs(request)}. The room that is free is kept for {_listed('job', job_ids)}."


def blocked(cluster: Cluster, request: Request, held: Sequence[Share]) -> str:
    """Why a request does not fit now."""
    empty = cluster.with_free(cluster.capacity)
    if not empty.fits(request):
        return refusal(cluster.nodes, request) or f"Needs {needs(request)}, but {_withheld(cluster, request)}."
    text = f"Needs {needs(request)}, but {_obstacle(cluster, request, ' free')}."
    return f"{text} Later jobs are kept off {_place(held)}." if held else text


def _withheld(cluster: Cluster, request: Request) -> str:
    """What keeps a request off hardware that is large enough, when none of our jobs does."""
    causes = []
    if out := [gpu.id for node in cluster.nodes for gpu in node.gpus if not gpu.available]:
        causes.append(f"{_listed('GPU', out)} {'is' if len(out) == 1 else 'are'} drained or lost")
    roomy = cluster.with_free(cluster.capacity).usable(replace(request, sm_percent=0))
    taken = cluster.foreign[~roomy & (cluster.foreign > 0)]
    if len(taken):
        causes.append(f"other people hold {format_size(int(taken.sum()))} on {_count(len(taken), 'GPU')}")
    if request.cpu_milli and (cores := sum(node.foreign_cpu_milli for node in cluster.nodes)):
        causes.append(f"other people hold {_cores(cores)}")
    if request.ram_bytes and (ram := sum(node.foreign_ram_bytes for node in cluster.nodes)):
        causes.append(f"other people hold {format_size(ram)} of RAM")
    if request.sm_percent and any(gpu.foreign_sm_percent for node in cluster.nodes for gpu in node.gpus):
        causes.append("other people hold a share of the compute")
    return " and ".join(causes)


def _obstacle(cluster: Cluster, request: Request, free: str) -> str:
    """The first resource that is lacking. `free` is the word that sets what is free apart from what exists."""
    usable = cluster.usable(request)
    if hosts := int(cluster.hosts(request, usable).sum()):
        return f"there is room on only {_count(hosts, 'node')}"
    most = int(usable.sum(axis=1).max())
    if 0 < most < request.gpu_count:
        return f"no node has more than {_count(most, 'such GPU')}{free}"
    if most < request.gpu_count:
        if not request.vram_bytes:
            return "no such GPU is idle"
        room = np.maximum(cluster.vram, 0) * cluster.of_model(request.gpu_models)
        if room.max() < request.vram_bytes:
            return f"no GPU has more than {format_size(int(room.max()))}{free}"
        compute = max(int(cluster.sm[room >= request.vram_bytes].max()), 0)
        return f"no GPU with that memory has more than {compute}% of its compute{free}"
    nodes = usable.sum(axis=1) >= request.gpu_count
    which = "node with the GPUs" if request.gpu_count and not nodes.all() else "node"
    if (cpu := max(int(cluster.cpu[nodes].max()), 0)) < request.cpu_milli:
        return f"no {which} has more than {_cores(cpu)}{free}"
    ram = max(int(cluster.ram[nodes & (np.maximum(cluster.cpu, 0) >= request.cpu_milli)].max()), 0)
    which = "node with the rest" if ram < cluster.ram.max() else "node"
    return f"no {which} has more than {format_size(ram)} of RAM{free}"


def _place(shares: Sequence[Share]) -> str:
    return _names(
        [
            f"{'GPU' if len(share.gpu_ids) == 1 else 'GPUs'} {', '.join(share.gpu_ids)} of {share.node}"
            if share.gpu_ids
            else share.node
            for share in shares
        ]
    )


def _names(names: Sequence[str]) -> str:
    if len(names) > _MOST_NAMED:
        names = [*names[: _MOST_NAMED - 1], f"{len(names) - _MOST_NAMED + 1} more"]
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def _listed(noun: str, names: Sequence[str]) -> str:
    return f"{noun if len(names) == 1 else noun + 's'} {_names(names)}"


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"


def _cores(cpu_milli: int) -> str:
    return "1 CPU core" if cpu_milli == 1000 else f"{cpu_milli / 1000:g} CPU cores"


def _distinct_sizes(first: int, second: int) -> tuple[str, str]:
    """Two sizes for comparing: in bytes if rounding would make them look equal."""
    if format_size(first) == format_size(second):
        return f"{first:,} bytes", f"{second:,} bytes"
    return format_size(first), format_size(second)
