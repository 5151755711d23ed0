"""The CPU time of one scheduling pass over a long queue, beside the time to build that queue's records."""

import random
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Annotated

import typer

from cumulus.text.console import JsonFlag, print_json, run_app
from cumulus.units import GIB
from cumulus_scheduler.placement import Evict, Gpu, Node, Request, Running, Start, Wait, Waiting, schedule
from cumulus_scheduler.placement.records import REMEMBERED

_PASSES = 7

app = typer.Typer(add_completion=False)


def _array(generator: random.Random) -> Request:
    return Request(vram_bytes=10 * GIB)


def _mixed(generator: random.Random) -> Request:
    return Request(
        gpu_count=generator.choice([1, 1, 1, 2, 4]),
        vram_bytes=generator.choice([None, *(size * GIB for size in range(2, 80, 4))]),
        cpu_milli=generator.choice([0, 4000]),
    )


def _all_different(generator: random.Random) -> Request:
    vram = generator.randrange(2 * GIB, 79 * GIB)
    return Request(
        gpu_count=generator.choice([1, 1, 1, 2, 4]),
        vram_bytes=vram,
        minimum_vram_bytes=vram * 9 // 10,
        ram_bytes=generator.randrange(GIB, 16 * GIB),
    )


def _pass_times(
    nodes: list[Node], running: list[Running], queue: dict[str, Waiting], past: list[Request], now: float
) -> Iterator[float]:
    while True:
        waiting, began = list(queue.values()), time.process_time()
        decisions = schedule(nodes, running, waiting, now=now, past=past)
        yield time.process_time() - began
        if not (victims := {decision.job_id for decision in decisions if isinstance(decision, Evict)}):
            return
        running = [replace(job, stopping=True) if job.job_id in victims else job for job in running]
        for decision in decisions:
            if isinstance(decision, Start):
                job = queue.pop(decision.job_id)
                running.append(Running(job.job_id, job.request, job.priority, decision.shares, now))
            elif isinstance(decision, Wait):
                queue[decision.job_id].claim = decision.claim


def measure(
    draw: Callable[[random.Random], Request], node_count: int, jobs: int, *, evict: bool = False
) -> dict[str, float]:
    """On a busy cluster in which one job has just ended. Each seed has other jobs, so nothing is cached.

    Passes follow each other for as long as they evict. No victim stops meanwhile, and the slowest pass counts.
    """
    gpus = tuple(Gpu(str(index), "A100", 80 * GIB) for index in range(8))
    nodes = [Node(f"node-{index}", gpus, 128_000, 1024 * GIB) for index in range(node_count)]
    building, passing = [], []
    for seed in range(_PASSES):
        generator = random.Random(seed)
        drawn = [(draw(generator), generator.randint(1, 10)) for _ in range(jobs)]
        began = time.process_time()
        queue = {str(at): Waiting(str(at), request, priority, at) for at, (request, priority) in enumerate(drawn)}
        building.append(time.process_time() - began)
        past = [request for request, _ in drawn[-REMEMBERED:]]
        running = []
        for decision in schedule(nodes, [], list(queue.values()), now=jobs):
            if isinstance(decision, Start):
                job = queue.pop(decision.job_id)
                running.append(Running(job.job_id, job.request, 1 if evict else job.priority, decision.shares, jobs))
        passing.append(max(_pass_times(nodes, running[1:], queue, past, now=jobs + 1)))
    return {
        "median_ms": round(1000 * statistics.median(passing), 1),
        "slowest_ms": round(1000 * max(passing), 1),
        "times_building_the_queue": round(statistics.median(passing) / max(statistics.median(building), 1e-9), 1),
    }


@app.command(help=__doc__)
def main(
    jobs: Annotated[int, typer.Option(min=1, help="Jobs submitted.")] = 10_000,
    nodes: Annotated[int, typer.Option(min=1, help="Nodes of eight GPUs.")] = 1,
    as_json: JsonFlag = False,
) -> None:
    queues = {"one array": _array, "mixed": _mixed, "all different": _all_different}
    results = {name: measure(draw, nodes, jobs) for name, draw in queues.items()}
    results["all evicted"] = measure(_all_different, nodes, jobs, evict=True)
    if as_json:
        print_json(results)
        return
    for name, result in results.items():
        print(
            f"{name:<14} median {result['median_ms']} ms, slowest {result['slowest_ms']} ms, "
            f"{result['times_building_the_queue']} times as long as building the queue"
        )


if __name__ == "__main__":
    run_app(app)
