"""Replays each large source of measurements as a site's history, which the shipped model has not seen.

A source's runs arrive in seeded random orders. The runs after the twentieth are scored, on their outermost measured
quantity, by what `cumulus train` and an estimate make of the first 0, 5 and 20. A run's own repeats are not looked up.
"""

import random
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any

import pandas as pd
import typer
from matplotlib.figure import Figure

from cumulus.profiles.profile import Profile
from cumulus.text.console import run_app
from cumulus_predictor import estimation
from cumulus_predictor.correction.evidence import Scope, is_described
from cumulus_predictor.correction.features import QUANTITIES, setting_features
from cumulus_predictor.correction.site import SiteModel, size_of
from cumulus_predictor.experience.misses import RECENT_RUNS, ratio, widened
from cumulus_predictor.learning import examples, fit, site_trees
from cumulus_predictor.learning.examples import MeasuredRun
from cumulus_predictor.learning.site_trees import Example

ARRIVED_RUNS = (0, 5, 20)
_FEWEST_RUNS = 25
_ORDERS = 5

app = typer.Typer(add_completion=False)


def replayed(runs: Sequence[MeasuredRun], rows: pd.DataFrame, orders: int = _ORDERS) -> pd.DataFrame:
    """A row for each scored run, order and length of history. The shipped model is refitted to the other `rows`."""
    scores = []
    for source in sorted({run.record["source"] for run in runs}):
        finished = [run for run in runs if any(run.record[f"peak_{name}_bytes"] for name in QUANTITIES)]
        chosen = [run for run in finished if run.record["source"] == source and is_described(run.plan)]
        if len(chosen) < _FEWEST_RUNS:
            continue
        others = rows[rows["source"] != source]
        others = others.assign(held_out=fit.out_of_fold(others, others["source"], fit.fit_published))
        shipped = fit.calibrated(fit.fit_published(others), others)
        site = [
            Example(
                id=run.id,
                scope=Scope.of(run.plan),
                settings=setting_features(run.plan),
                estimate=estimation.finish(run.plan, run.footprint, shipped),
                measured={name: int(size) for name in QUANTITIES if (size := run.record[f"peak_{name}_bytes"])},
            )
            for run in chosen
        ]
        for seed in range(orders):
            scores += [{"source": source, **score} for score in _scores(random.Random(seed).sample(site, len(site)))]
    return pd.DataFrame(scores, columns=["source", "family", "measures", "runs", "without trees", "with trees", "held"])


def _scores(order: list[Example]) -> Iterator[dict[str, Any]]:
    for count in ARRIVED_RUNS:
        history = site_trees.newest(order[:count])
        enough = len({run.workload for run in history}) >= site_trees.FEWEST_WORKLOADS
        model = site_trees.validated(history)[0] if enough else SiteModel()
        for run in order[ARRIVED_RUNS[-1] :]:
            alike = [other for other in history if other.scope.may_be(run.scope)][-RECENT_RUNS:]
            ratios = {other.id: ratio(_profile(other), other.estimate) for other in alike}
            result = widened(run.corrected(model), run.estimate, ratios)
            quantity, size = list(run.measured.items())[-1]
            without, with_trees = (100 * abs(size_of(item, quantity) / size - 1) for item in (run.estimate, result))
            labels = {"family": run.scope.family, "measures": quantity, "runs": count}
            yield {**labels, "without trees": without, "with trees": with_trees, "held": size <= result.required_bytes}


def _profile(run: Example) -> Profile:
    sizes: dict[str, Any] = {f"{name}_bytes": size for name, size in run.measured.items()}
    return Profile(gpu_name=str(run.scope.gpu), **sizes)


def summary(scores: pd.DataFrame) -> dict[str, dict[str, float]]:
    """Mean errors, and how often the bound held, in percent."""
    groups = {f"all {name} bytes": part for name, part in scores.groupby("measures")}
    for columns in (["source", "measures"], ["source", "measures", "family"]):
        groups |= {", ".join(map(str, names)): part for names, part in scores.groupby(columns)}
    return {
        name: {
            **{f"{count} runs": round(own["with trees"].mean(), 2) for count, own in part.groupby("runs")},
            **{f"held, {count} runs": round(100 * own["held"].mean(), 1) for count, own in part.groupby("runs")},
        }
        for name, part in groups.items()
    }


def draw(scores: pd.DataFrame, path: Path) -> None:
    figure = Figure(figsize=(7, 4.5), layout="constrained")
    axes = figure.subplots()
    for (source, quantity), part in scores.groupby(["source", "measures"]):
        means = part.groupby("runs")[["with trees", "without trees"]].mean()
        (line,) = axes.plot(means["with trees"], marker="o", label=f"{source}, {quantity} bytes")
        axes.plot(means["without trees"], linestyle=":", color=line.get_color())
    axes.set(xticks=ARRIVED_RUNS, xlabel="runs in the site's history", ylabel="mean error (%)", ylim=(0, None))
    axes.set_title("With the site's trees (solid) and without (dotted)")
    figure.legend(loc="outside lower center", ncols=2, fontsize="small")
    figure.savefig(path, dpi=120)


@app.command(help=__doc__)
def main(
    table: Annotated[Path, typer.Argument(exists=True, dir_okay=False, help="The measurements.")],
    source: Annotated[list[str] | None, typer.Option(help="Only this source. May be repeated.")] = None,
    orders: Annotated[int, typer.Option(min=1, help="How many orders of arrival.")] = _ORDERS,
    plot: Annotated[Path, typer.Option(dir_okay=False, help="Where to draw the plot.")] = Path("accuracy-replay.png"),
) -> None:
    scores = replayed(examples.table_runs(table, source or ()), examples.shipped_examples(), orders)
    draw(scores, plot)
    print(pd.DataFrame.from_dict(summary(scores), orient="index").to_string())


if __name__ == "__main__":
    run_app(app)
