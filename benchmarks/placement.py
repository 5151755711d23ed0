"""How much of a cluster's GPU a placement policy hands out, by the method of the trace's own simulator.

The tasks are shuffled and topped up at random to 130% of the GPUs. They arrive one by one and never end, and one
that does not fit is dropped.
"""

import csv
import random
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Annotated

import typer

from benchmarks.baselines import FragmentationGradientDescent, best_fit, first_fit
from benchmarks.cluster_trace import KINDS, Task, read_nodes, read_tasks, remix
from cumulus.errors import InputError, suggest
from cumulus.text.console import JsonFlag, print_json, run_app
from cumulus_scheduler.placement import Node, Request, Share
from cumulus_scheduler.placement.cluster import Cluster, Spot
from cumulus_scheduler.placement.policy import Policy
from cumulus_scheduler.placement.records import REMEMBERED

LOAD = 1.3
POLICIES = ("cumulus", "fgd", "best-fit", "first-fit")

Placer = Callable[[Cluster, Request], list[Spot] | None]

app = typer.Typer(add_completion=False)


class Online:
    """The policy of `schedule`, shown only the tasks that came before."""

    def __init__(self) -> None:
        self.past: list[Request] = []
        """What the policy has been shown. To save time it is brought up to date only when an eighth is missing."""
        self._seen: list[Request] = []
        self._policy = Policy()

    def place(self, cluster: Cluster, request: Request) -> list[Spot] | None:
        if len(self._seen) - len(self.past) > min(len(self.past), REMEMBERED) // 8:
            self.past = list(self._seen)
            self._policy = Policy(self.past)
        self._seen.append(request)
        return self._policy.place(cluster, request)


def capacity_milli(nodes: Sequence[Node]) -> int:
    return 1000 * sum(len(node.gpus) for node in nodes)


def arrivals(nodes: Sequence[Node], tasks: Sequence[Task], seed: int) -> list[Task]:
    generator = random.Random(seed)
    shuffled = generator.sample(tasks, len(tasks))
    order: list[Task] = []
    left = LOAD * capacity_milli(nodes)
    while left > 0:
        order.append(shuffled.pop() if shuffled else generator.choice(tasks))
        left -= order[-1].gpu_milli
    return order


def placer(policy: str, nodes: Sequence[Node], tasks: Sequence[Task]) -> Placer:
    if policy == "fgd":
        return FragmentationGradientDescent(Cluster(nodes), [task.request for task in tasks]).place
    return {"cumulus": Online().place, "best-fit": best_fit, "first-fit": first_fit}[policy]


def replay(nodes: Sequence[Node], order: Sequence[Task], place: Placer) -> Iterator[tuple[Task, Share | None]]:
    """Each task with what it got."""
    cluster = Cluster(nodes)
    for task in order:
        spots = place(cluster, task.request)
        shares = cluster.shares(task.request, spots or [])
        cluster.book(cluster.footprint(task.request, shares))
        yield task, shares[0] if shares else None


def allocated_percent(nodes: Sequence[Node], decisions: Sequence[tuple[Task, Share | None]]) -> float:
    return 100 * sum(task.gpu_milli for task, share in decisions if share) / capacity_milli(nodes)


def write_record(path: Path, decisions: Sequence[tuple[Task, Share | None]]) -> None:
    columns = [name for name in decisions[0][0].columns if name not in ("node", "gpus")]
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow([*map(_as_text, columns), "node", "gpus"])
        for task, share in decisions:
            place = (share.node, " ".join(share.gpu_ids)) if share else ("", "")
            writer.writerow(map(_as_text, [*(task.columns[name] for name in columns), *place]))


def _as_text(cell: str) -> str:
    """Keep a spreadsheet from running a name as a formula."""
    return f"'{cell}" if cell.startswith(("=", "+", "-", "@")) else cell


def parse_seeds(text: str) -> list[int]:
    try:
        return [int(seed) for seed in text.split(",")]
    except ValueError:
        raise InputError("--seeds", text, "is not a list of whole numbers", "Write them like 1,2,3.") from None


def _parse_policies(text: str) -> list[str]:
    spellings = {name.replace("-", ""): name for name in POLICIES}
    chosen = []
    for word in POLICIES if text == "all" else text.split(","):
        if (name := spellings.get(word.strip().lower().replace("-", "").replace("_", ""))) is None:
            raise InputError("--policy", word, "is not a policy", suggest(word, [*POLICIES, "all"]))
        chosen.append(name)
    return chosen


@app.command(help=__doc__)
def main(
    nodes: Annotated[Path, typer.Option(help="The trace's node list.")],
    tasks: Annotated[Path, typer.Option(help="One of the trace's task lists.")],
    seeds: Annotated[str, typer.Option(help="One replay for each.")] = "1,2,3",
    policy: Annotated[str, typer.Option(help=f"{', '.join(POLICIES)}, several with commas, or all.")] = "cumulus",
    record: Annotated[Path | None, typer.Option(help="Write the first policy and seed's decisions as CSV.")] = None,
    mix: Annotated[str | None, typer.Option(help=f"KIND=PERCENT redraws the tasks. Kinds: {', '.join(KINDS)}.")] = None,
    every: Annotated[int, typer.Option(min=1, help="Use only every Nth node.")] = 1,
    as_json: JsonFlag = False,
) -> None:
    seed_list, policies = parse_seeds(seeds), _parse_policies(policy)
    node_list, task_list = read_nodes(nodes)[::every], read_tasks(tasks)
    if not capacity_milli(node_list):
        raise InputError("--every", every, "leaves no node with a GPU", "Use a smaller number.")
    if mix is not None:
        task_list = remix(task_list, mix)
    if record and record.exists() and (record.samefile(nodes) or record.samefile(tasks)):
        raise InputError("--record", str(record), "is one of the input files", "Name another file.")

    results = []
    for name in policies:
        percents, seconds = [], []
        for seed in seed_list:
            began = time.process_time()
            order = arrivals(node_list, task_list, seed)
            decisions = list(replay(node_list, order, placer(name, node_list, task_list)))
            seconds.append(time.process_time() - began)
            percents.append(allocated_percent(node_list, decisions))
            if record:
                write_record(record, decisions)
                record = None
        mean, deviation = statistics.mean(percents), statistics.stdev(percents) if len(percents) > 1 else 0.0
        results.append(
            {
                "policy": name,
                "allocated_percent": round(mean, 3),
                "standard_deviation": round(deviation, 3),
                "seeds": seed_list,
                "allocated_percent_by_seed": [round(percent, 3) for percent in percents],
                "cpu_seconds_by_seed": [round(each, 2) for each in seconds],
            }
        )
        if not as_json:
            print(
                f"{name:<10} allocated_percent {mean:.2f}  standard deviation {deviation:.2f}  "
                f"slowest replay {max(seconds):.1f} s of CPU"
            )
    if as_json:
        print_json(results[0] if len(results) == 1 else results)


if __name__ == "__main__":
    run_app(app)
