"""A SIMULATION of what sizing jobs by prediction does to waiting, out-of-memory failures and lost work.

Sizes, run times and priorities are drawn from the trace, and arrive at random. The fraction of a GPU that a task asked
for stands in for the memory that it really needs. Each job's estimate is wrong by one of the predictor's out-of-fold
errors on published measurements.
"""

import random
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from benchmarks.cluster_trace import CARD_BYTES, Task, read_tasks
from benchmarks.placement import parse_seeds
from benchmarks.queue_simulation import Job, Outcome, simulate
from cumulus.errors import InputError
from cumulus.text.console import JsonFlag, print_json, run_app
from cumulus_predictor.learning.validation import out_of_fold
from cumulus_scheduler.placement import Gpu, Node, Request

SIZINGS = ("whole GPUs", "estimate", "bound", "oracle")

_GPUS_PER_NODE = 8
# The longest 2% of tasks are services that would outlast the whole simulation.
_LONGEST_SECONDS = 12 * 3600
_BEST_EFFORT_PRIORITY, _NORMAL_PRIORITY = 2, 5

app = typer.Typer(add_completion=False)


@dataclass(frozen=True)
class Error:
    """What the predictor said of one run that it had not seen, over what was measured."""

    estimate: float
    bound: float


def predictor_errors() -> list[Error]:
    errors = out_of_fold()
    return [Error(*pair) for pair in zip(errors["estimate"], errors["bound"], strict=True)]


def timed_tasks(tasks: Sequence[Task]) -> list[tuple[Task, float]]:
    """The GPU tasks that ran and fit on one node, each with its run time."""
    timed = []
    for task in tasks:
        began, ended = task.columns.get("scheduled_time"), task.columns.get("deletion_time")
        if not (began and ended and 0 < task.request.gpu_count <= _GPUS_PER_NODE):
            continue
        try:
            seconds = float(ended) - float(began)
        except ValueError:
            raise InputError("times", (began, ended), "are not numbers", "Give them in seconds.") from None
        if seconds > 0:
            timed.append((task, min(seconds, _LONGEST_SECONDS)))
    if not timed:
        fix = "Use a task list with scheduled_time and deletion_time."
        raise InputError("--tasks with", len(tasks), "rows has no GPU task with a run time", fix)
    return timed


def draw_jobs(
    timed: Sequence[tuple[Task, float]], errors: Sequence[Error], *, count: int, busy_gpus: float, seed: int
) -> dict[str, list[Job]]:
    """The same jobs under each sizing. On whole GPUs they would keep `busy_gpus` busy on average."""
    generator = random.Random(seed)
    drawn = generator.choices(timed, k=count)
    per_second = busy_gpus / statistics.mean(task.request.gpu_count * seconds for task, seconds in drawn)
    arrivals = list(accumulate(generator.expovariate(per_second) for _ in drawn))
    jobs: dict[str, list[Job]] = {sizing: [] for sizing in SIZINGS}
    # The errors are drawn last, so that a change in the predictor changes nothing else.
    for (task, seconds), now, error in zip(drawn, arrivals, generator.choices(errors, k=count), strict=True):
        needed = task.request.vram_bytes or CARD_BYTES
        priority = _BEST_EFFORT_PRIORITY if task.columns.get("qos") == "BE" else _NORMAL_PRIORITY
        for sizing, factor in zip(SIZINGS, (None, error.estimate, error.bound, 1.0), strict=True):
            # A task that asked for whole GPUs keeps them: the trace does not say how much of them it used.
            vram = min(round(needed * factor), CARD_BYTES) if factor and task.request.vram_bytes else None
            jobs[sizing].append(Job(now, priority, seconds, needed, Request(task.request.gpu_count, vram)))
    return jobs


def summarise(jobs: Sequence[Job], outcomes: Sequence[Outcome]) -> dict[str, float]:
    """Figures over all seeds together."""
    minutes = np.array([seconds for outcome in outcomes for seconds in outcome.waited_seconds]) / 60
    by_seed = minutes.reshape(len(outcomes), -1).mean(axis=1)
    work = sum(job.work_seconds * job.request.gpu_count * job.needed_bytes / CARD_BYTES for job in jobs)
    figures = {
        "mean_wait_minutes": minutes.mean(),
        "lowest_seed_mean": by_seed.min(),
        "highest_seed_mean": by_seed.max(),
        "p95_wait_minutes": np.percentile(minutes, 95),
        "ooms_per_100_jobs": 100 * sum(outcome.ooms for outcome in outcomes) / len(jobs),
        "evictions_per_100_jobs": 100 * sum(outcome.evictions for outcome in outcomes) / len(jobs),
        "lost_work_percent": 100 * sum(outcome.lost_gpu_seconds for outcome in outcomes) / work,
        "unfinished_jobs": len(jobs) - sum(len(outcome.finished) for outcome in outcomes),
    }
    return {name: round(float(value), 2) for name, value in figures.items()}


@app.command(help=__doc__)
def main(
    tasks: Annotated[Path, typer.Option(help="One of the trace's task lists, with times.")],
    seeds: Annotated[str, typer.Option(help="One simulation of each sizing for each.")] = "1,2,3",
    jobs: Annotated[int, typer.Option(min=1, help="Jobs in each simulation.")] = 2000,
    node_count: Annotated[int, typer.Option(min=1, help="Nodes of eight GPUs.")] = 4,
    load: Annotated[float, typer.Option(help="How busy the GPUs would be if every job had whole ones.")] = 0.8,
    as_json: JsonFlag = False,
) -> None:
    if not 0.01 <= load <= 10:
        raise InputError("--load", load, "is out of range", "Use a number from 0.01 to 10, such as 0.8.")
    seed_list, timed = parse_seeds(seeds), timed_tasks(read_tasks(tasks))
    gpus = tuple(Gpu(str(index), "simulated", CARD_BYTES) for index in range(_GPUS_PER_NODE))
    nodes = [Node(f"node-{index}", gpus, 0, 0) for index in range(node_count)]
    errors = predictor_errors()
    busy_gpus = load * node_count * _GPUS_PER_NODE
    draws = [draw_jobs(timed, errors, count=jobs, busy_gpus=busy_gpus, seed=seed) for seed in seed_list]
    results = {
        sizing: summarise(
            [job for draw in draws for job in draw[sizing]], [simulate(nodes, draw[sizing]) for draw in draws]
        )
        for sizing in SIZINGS
    }
    predictor = {
        "out_of_fold_errors": len(errors),
        "bound_covers_percent": round(100 * statistics.mean(error.bound >= 1 for error in errors), 1),
        "median_bound_over_measured": round(statistics.median(error.bound for error in errors), 3),
    }
    if as_json:
        print_json({"simulation": True, "seeds": seed_list, "predictor": predictor, "sizings": results})
        return
    print(f"SIMULATION of {jobs:,} jobs a seed on {node_count * _GPUS_PER_NODE} GPUs. No job was run.")
    print(", ".join(f"{name} {value}" for name, value in predictor.items()))
    print(f"{'':<24}" + "".join(f"{sizing:>12}" for sizing in SIZINGS))
    for figure in results[SIZINGS[0]]:
        print(f"{figure:<24}" + "".join(f"{results[sizing][figure]:>12g}" for sizing in SIZINGS))


if __name__ == "__main__":
    run_app(app)
