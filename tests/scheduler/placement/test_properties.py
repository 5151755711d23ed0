"""Random clusters and queues, checked against the rules written out again in plain Python."""

import random
from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest
from scipy.optimize import linprog

from cumulus.units import GIB, MIB
from cumulus_scheduler.placement import Evict, Gpu, Node, Request, Running, Start, Wait, Waiting, refusal, schedule
from cumulus_scheduler.placement.prices import STEPS, gap_values

pytestmark = pytest.mark.filterwarnings("error")


def random_nodes(rng, *, disturbed=True):
    def gpu(index):
        foreign = rng.choice([0, 0, 0, 300 * MIB, 5 * GIB, 99 * GIB]) if disturbed else 0
        available = not disturbed or rng.random() > 0.1
        model, memory = rng.choice(["T4", "A10"]), rng.choice([16, 24, 24, 48]) * GIB
        return Gpu(f"g{index}", model, memory, foreign, available, is_exclusive=disturbed and rng.random() < 0.15)

    return [
        Node(f"n{index}", tuple(map(gpu, range(rng.choice([0, 1, 2, 4, 4])))), rng.choice([8000, 32_000]), 64 * GIB)
        for index in range(rng.randint(1, 3))
    ]


def random_request(rng):
    vram = rng.choice([None, *(rng.randint(1, top) * GIB for top in (8, 8, 16, 30))])
    return Request(
        gpu_count=rng.choice([0, 1, 1, 1, 1, 2, 3]),
        vram_bytes=vram,
        minimum_vram_bytes=rng.choice([None, (vram or 24 * GIB) * 3 // 4]),
        sm_percent=rng.choice([0, 0, 30, 60]),
        cpu_milli=rng.choice([0, 0, 2000, 6000]),
        ram_bytes=rng.choice([0, 0, 8, 30]) * GIB,
        gpu_models=rng.choice([(), (), (), ("T4",)]),
        num_nodes=rng.choice([1, 1, 1, 1, 2]),
    )


def tenants(node, running, gpu=None):
    """Each job on the node, or on one of its GPUs, with the memory that it holds there."""
    return [
        (job.request, dict(zip(share.gpu_ids, share.vram_bytes, strict=True)).get(gpu and gpu.id))
        for job in running
        for share in job.shares
        if share.node == node.name and (gpu is None or gpu.id in share.gpu_ids)
    ]


def grant(node, gpu, running, request):
    """The memory that the request may have on this GPU, or None."""
    here, offered = tenants(node, running, gpu), gpu.memory_bytes - gpu.foreign_bytes
    if not gpu.available or (request.gpu_models and gpu.model not in request.gpu_models):
        return None
    if request.vram_bytes and request.vram_bytes <= offered:
        if gpu.is_exclusive:
            return None if here else offered
        alone = any(other.vram_bytes is None or size < other.vram_bytes for other, size in here)
        memory = sum(size for _, size in here) + request.vram_bytes
        compute = sum(other.sm_percent for other, _ in here) + request.sm_percent
        return request.vram_bytes if not alone and memory <= offered and compute <= 100 else None
    large_enough = offered >= (request.minimum_vram_bytes or request.vram_bytes or 1)
    return offered if not here and gpu.foreign_bytes < GIB and large_enough else None


def host_fits(node, running, request):
    requests = [request, *(other for other, _ in tenants(node, running))]
    cpu, ram = sum(each.cpu_milli for each in requests), sum(each.ram_bytes for each in requests)
    return cpu <= node.cpu_milli and ram <= node.ram_bytes


def fits(nodes, running, request):
    return request.num_nodes <= sum(
        host_fits(node, running, request)
        and sum(grant(node, gpu, running, request) is not None for gpu in node.gpus) >= request.gpu_count
        for node in nodes
    )


def start(nodes, running, job, decision, now, **rest):
    """Check that the shares are complete and free, and add the job to `running`."""
    assert len({share.node for share in decision.shares}) == len(decision.shares) == job.request.num_nodes
    for share in decision.shares:
        (node,) = (node for node in nodes if node.name == share.node)
        gpus = [gpu for gpu in node.gpus if gpu.id in share.gpu_ids]
        assert len(gpus) == len(share.gpu_ids) == job.request.gpu_count
        assert host_fits(node, running, job.request)
        assert share.vram_bytes == tuple(grant(node, gpu, running, job.request) for gpu in gpus)
    running.append(
        Running(job.job_id, job.request, job.priority, decision.shares, now, submitted_at=job.submitted_at, **rest)
    )


def busy_cluster(rng):
    nodes, running = random_nodes(rng), []
    queue = {f"r{at}": Waiting(f"r{at}", random_request(rng), 5, 0) for at in range(rng.randint(0, 25))}
    for decision in schedule(nodes, [], list(queue.values()), now=0):
        if isinstance(decision, Start):
            job = replace(queue[decision.job_id], priority=rng.randint(1, 10))
            protection = {"preemptible": rng.random() > 0.1, "protected_until": rng.choice([0] * 9 + [99])}
            start(nodes, running, job, decision, rng.random(), **protection)
    return nodes, running


def may_evict(job, victim, now):
    outranks = victim.priority < job.priority and (victim.priority <= 6 or job.priority == 10)
    return outranks and victim.preemptible and victim.protected_until <= now


def without(running, gone):
    return [job for job in running if job not in gone]


def test_a_job_starts_if_it_fits_and_else_evicts_exactly_by_the_rules():
    evictions = not_fewest = 0
    for seed in range(700):
        rng = random.Random(seed)
        nodes, running = busy_cluster(rng)
        job = Waiting("new", random_request(rng), rng.randint(4, 10), 5)
        *evicts, last = schedule(nodes, running, [job], now=10, past=[each.request for each in running])
        assert isinstance(last, Start) == fits(nodes, running, job.request), seed
        allowed = [victim for victim in running if may_evict(job, victim, 10)]
        assert bool(evicts) == (isinstance(last, Wait) and fits(nodes, without(running, allowed), job.request)), seed
        if not evicts:
            continue
        victims = [victim for victim in allowed if victim.job_id in {each.job_id for each in evicts}]
        assert len(victims) == len(evicts), seed
        assert fits(nodes, without(running, victims), job.request), seed
        ceiling = max(victim.priority for victim in victims)
        assert not fits(nodes, without(running, [v for v in allowed if v.priority < ceiling]), job.request), seed
        fewer = combinations([victim for victim in allowed if victim.priority <= ceiling], len(victims) - 1)
        not_fewest += any(fits(nodes, without(running, others), job.request) for others in fewer)
        evictions += 1
    assert evictions > 80
    assert not_fewest == 0


def test_no_job_that_fits_is_lost_in_a_long_queue():
    for seed in range(40):
        rng = random.Random(seed)
        nodes, running = busy_cluster(rng)
        queue = {str(at): Waiting(str(at), random_request(rng), 1, 5 + at) for at in range(150)}
        decisions = schedule(nodes, running, list(queue.values()), now=200)
        assert [decision.job_id for decision in decisions] == list(queue)
        for decision in decisions:
            job = queue[decision.job_id]
            assert isinstance(decision, Start) == fits(nodes, running, job.request), seed
            if isinstance(decision, Start):
                start(nodes, running, job, decision, 200)


def test_a_request_is_refused_only_if_the_bare_hardware_cannot_hold_it():
    for seed in range(400):
        rng = random.Random(seed)
        nodes, request = random_nodes(rng), random_request(rng)
        bare = [replace(node, gpus=[Gpu(gpu.id, gpu.model, gpu.memory_bytes) for gpu in node.gpus]) for node in nodes]
        assert (refusal(nodes, request) is None) == fits(bare, [], request), seed


@pytest.mark.parametrize("seed", range(20))
def test_over_time_nothing_is_overbooked_nobody_evicts_twice_and_every_job_ends(seed):
    rng = random.Random(seed)
    nodes, running, queue, past = random_nodes(rng), [], {}, []
    submitted, ends, evictors = {}, {}, set()
    for now in range(1, 2000):
        if now < 50 and fits(nodes, [], request := random_request(rng)):
            queue[str(now)] = submitted[str(now)] = Waiting(str(now), request, rng.randint(1, 10), now)
            past.append(request)
        for job in [job for job in running if ends[job.job_id] <= now]:
            running.remove(job)
            if job.stopping:
                queue[job.job_id] = replace(submitted[job.job_id], evictions=1)
        decisions = schedule(nodes, running, list(queue.values()), now=now, past=past)
        if now % 10 == 0:
            assert decisions == schedule(nodes, running, list(queue.values())[::-1], now=now, past=list(past))
        assert sorted(each.job_id for each in decisions if not isinstance(each, Evict)) == sorted(queue)
        evicting = {each.for_job_id for each in decisions if isinstance(each, Evict)}
        assert not evicting & evictors
        evictors |= evicting
        for decision in decisions:
            assert decision.reason.endswith(".")
            assert " ." not in decision.reason
            if isinstance(decision, Evict):
                (victim,) = (job for job in running if job.job_id == decision.job_id and not job.stopping)
                assert may_evict(submitted[decision.for_job_id], victim, now)
                running[running.index(victim)] = replace(victim, stopping=True)
                ends[victim.job_id] = now + rng.randint(1, 4)
            elif isinstance(decision, Start):
                job = queue.pop(decision.job_id)
                start(nodes, running, job, decision, now, protected_until=now + 3 * job.evictions)
                ends[job.job_id] = now + rng.randint(1, 15)
                evictors.discard(job.job_id)
            else:
                queue[decision.job_id] = replace(queue[decision.job_id], claim=decision.claim)
        if now >= 50 and not queue:
            break
    assert not queue


@pytest.mark.parametrize("seed", range(25))
def test_endless_small_jobs_delay_a_large_one_by_one_run_at_most(seed):
    rng = random.Random(seed)
    nodes = random_nodes(rng, disturbed=False)
    while True:
        request = replace(random_request(rng), vram_bytes=rng.choice([None, 15 * GIB]), minimum_vram_bytes=None)
        if request.gpu_count and fits(nodes, [], request):
            break
        nodes = random_nodes(rng, disturbed=False)
    longest, arrival = 6, 5
    running, ends = [], {}
    for now in range(arrival + 2 * longest + 1):
        running = [job for job in running if ends[job.job_id] > now]
        small = [Request(vram_bytes=rng.randint(2, 8) * GIB, cpu_milli=rng.choice([0, 1000])) for _ in range(30)]
        queue = {f"{now}.{at}": Waiting(f"{now}.{at}", each, 5, now) for at, each in enumerate(small)}
        if now >= arrival:
            queue["large"] = Waiting("large", request, 5, arrival - 0.5)
        for decision in schedule(nodes, running, list(queue.values()), now=now):
            if isinstance(decision, Start):
                start(nodes, running, queue[decision.job_id], decision, now)
                ends[decision.job_id] = now + rng.randint(2, longest)
        if "large" in ends:
            break
    assert "large" in ends


@pytest.mark.parametrize("seed", range(10))
def test_prices_are_optimal_for_the_cutting_stock_problem(seed):
    rng = random.Random(seed)
    sizes = np.array(sorted(rng.sample(range(120, STEPS + 1), 8)))
    counts = np.bincount(rng.choices(range(8), weights=[rng.random() for _ in sizes], k=256), minlength=8)
    fillings = [((), 0)]
    for size in sizes:
        fillings = [((*some, n), used + n * size) for some, used in fillings for n in range((STEPS - used) // size + 1)]
    fillings = np.array([some for some, _ in fillings])
    fewest_cards = linprog(np.ones(len(fillings)), A_ub=-fillings.T, b_ub=-counts).fun

    prices = gap_values(sizes, counts)[sizes]
    assert (fillings @ prices).max() <= 1 + 1e-6
    assert prices @ counts == pytest.approx(fewest_cards, rel=1e-4)
