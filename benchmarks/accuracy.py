"""The predictor against published measurements of grades A and B, each on the quantity that was measured.

The trees and the bound never see the source, or the model, that they are scored on. The formula has nothing fitted,
but it was written with these runs in view. "computed" is the formula, or the trace where the formula does not know the
model. The two "unseen" columns add the trees to that. "swept" is the formula without the allocator's replay.
"""

import random
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import pandas as pd
import typer
import xgboost
from matplotlib.figure import Figure
from sklearn.model_selection import LeaveOneGroupOut, cross_val_predict

from benchmarks import accuracy_peers, accuracy_replay
from cumulus.errors import CumulusError, InputError
from cumulus.text.console import JsonFlag, print_json, run_app
from cumulus.units import GIB
from cumulus_predictor import estimation
from cumulus_predictor.correction.features import FEATURES, QUANTITIES, computed_bytes
from cumulus_predictor.correction.trees import shipped_correction
from cumulus_predictor.learning import examples, fit
from cumulus_predictor.learning.examples import MeasuredRun
from cumulus_predictor.learning.runs import record_run
from cumulus_predictor.learning.validation import held_out_bounds

TABLE = Path(__file__).parents[1] / "data" / "measurements.csv"
METHODS = (
    *("formula", "trace", "xgboost alone", "computed", "unseen source", "unseen model", "swept"),
    *("fitcheck", "accelerate"),
)

app = typer.Typer(add_completion=False)


def predictions(runs: Sequence[MeasuredRun], traces_per_source: int) -> pd.DataFrame:
    """The examples, with a column of bytes for each method. It is empty where a method gives no answer."""
    rows = examples.table_examples(runs)
    if rows["source"].nunique() < 3:
        raise InputError("--table with", rows["source"].nunique(), "source(s) cannot be validated", "Give at least 3.")
    by_id = {run.id: run for run in runs}
    pairs = [(by_id[run], quantity) for run, quantity in zip(rows["id"], rows["measures"], strict=True)]
    traced = _traces([by_id[run] for run in rows["id"].unique()], traces_per_source)
    rows["formula"] = rows["computed"].where(rows["traced"] == 0)
    rows["swept"] = rows["swept"].where(rows["traced"] == 0)
    rows["trace"] = [traced.get(run.id, {}).get(quantity, np.nan) for run, quantity in pairs]
    rows["xgboost alone"] = _xgboost_alone(rows, [run for run, _ in pairs])
    for group in ("source", "model"):
        expected = fit.out_of_fold(rows, rows[group], lambda seen: fit.fit_published(examples.trusted(seen)))
        rows[f"unseen {group}"] = rows["computed"] * np.exp(expected)
        rows[f"bound for unseen {group}"] = held_out_bounds(rows.assign(held_out=expected), rows[group])["bound"]
    for peer in (accuracy_peers.fitcheck, accuracy_peers.accelerate):
        rows[peer.__name__] = pd.Series([peer(run.plan, quantity) for run, quantity in pairs], dtype=float)
    return rows


def _traces(runs: Sequence[MeasuredRun], per_source: int) -> dict[str, dict[str, int]]:
    """The runs that only the trace can answer, and a seeded sample of each source's others."""
    chosen, counts = [], Counter[str]()
    for run in random.Random(0).sample(runs, len(runs)):
        counts[run.record["source"]] += 1
        if run.footprint.method == "trace" or counts[run.record["source"]] <= per_source:
            chosen.append(run)
    results = zip(chosen, estimation.footprints([run.plan for run in chosen], trace=True), strict=True)
    return {run.id: computed_bytes(result) for run, result in results if not isinstance(result, CumulusError)}


def _xgboost_alone(rows: pd.DataFrame, runs: Sequence[MeasuredRun]) -> np.ndarray:
    """Bytes straight from the settings and the size of the weights, with no formula, on unseen sources."""
    settings = rows[list(FEATURES[: FEATURES.index("log_weights") + 1])].to_numpy(float)
    sizes = [
        [
            plan.batch_size,
            plan.sequence_length,
            plan.batch_size * plan.sequence_length,
            plan.lora_rank,
            *plan.image_shape,
        ]
        for plan in (run.plan for run in runs)
    ]
    inputs = np.column_stack([settings, sizes, rows["measures"].map(QUANTITIES.index)])
    model = xgboost.XGBRegressor(n_estimators=200, max_depth=4, learning_rate=0.1, n_jobs=1)
    labels = np.log(rows["measured"])
    return np.asarray(np.exp(cross_val_predict(model, inputs, labels, groups=rows["source"], cv=LeaveOneGroupOut())))


def _errors(rows: pd.DataFrame, method: str) -> dict[str, float]:
    errors = 100 * (rows[method] / rows["measured"] - 1).abs().dropna()
    if errors.empty:
        return {"answered": 0}
    return {"answered": len(errors), "median": round(errors.median(), 1), "p90": round(errors.quantile(0.9), 1)}


def error_table(rows: pd.DataFrame) -> dict[str, dict[str, dict[str, float]]]:
    groups = {"all": rows, "FSDP": rows[rows["sharded"] == 1]}
    for column in ("family", "measures", "source"):
        groups |= {str(name): part for name, part in rows.groupby(column)}
    for method in ("trace", "fitcheck", "accelerate"):
        groups[f"where {method} answers"] = rows[rows[method].notna()]
    return {name: {method: _errors(part, method) for method in METHODS} for name, part in groups.items()}


def bound_table(rows: pd.DataFrame) -> dict[str, dict[str, float]]:
    """Allocated bytes are left out: a bound on device bytes covers those too easily."""
    rows = rows[rows["measures"] != "allocated"]
    groups = {"all": rows} | {str(name): part for key in ("family", "measures") for name, part in rows.groupby(key)}
    return {
        f"{name}, unseen {unseen}": {
            "figures": len(part),
            "covered": round(100 * (part[f"bound for unseen {unseen}"] >= 1).mean(), 1),
            "median headroom": round(100 * (part[f"bound for unseen {unseen}"].median() - 1), 1),
        }
        for unseen in ("source", "model")
        for name, part in groups.items()
    }


def verdict_table(runs: Sequence[MeasuredRun]) -> dict[str, dict[str, int]]:
    """What the shipped model says of each run on the GPU that it was given, where that is known."""
    table: dict[str, dict[str, int]] = {}
    for run in (run for run in runs if run.record["gpu"]):
        verdict = estimation.finish(run.plan, run.footprint, shipped_correction()).verdict(run.plan.gpu.usable_bytes)
        outcome = "ran out of memory" if run.record["oom"] == "true" else "finished"
        for name in (outcome, f"{outcome}, {examples.family(run.plan)}"):
            table.setdefault(name, dict.fromkeys(("fits", "tight", "too small"), 0))[verdict] += 1
    return dict(sorted(table.items()))


def draw(rows: pd.DataFrame, path: Path) -> None:
    figure = Figure(figsize=(6, 6), layout="constrained")
    axes = figure.subplots()
    ends = np.array([rows["measured"].min() / 1.3, rows["measured"].max() * 1.3]) / GIB
    axes.fill_between(ends, 0.9 * ends, 1.1 * ends, color="0.88", label="within 10%")
    for family, part in rows.groupby("family"):
        axes.scatter(part["measured"] / GIB, part["unseen source"] / GIB, s=12, label=f"{family} ({len(part)})")
    axes.set(xscale="log", yscale="log", xlabel="measured (GiB)", ylabel="predicted, source left out (GiB)")
    axes.legend()
    figure.savefig(path, dpi=120)


def _show(title: str, table: dict[str, Any]) -> None:
    print(f"\n{title}\n{pd.DataFrame.from_dict(table, orient='index').to_string()}")


@app.command(help=__doc__)
def main(
    table: Annotated[Path, typer.Option(exists=True, dir_okay=False, help="The measurements.")] = TABLE,
    traces: Annotated[
        int, typer.Option(min=0, help="Runs of each source to trace, though the formula knows them.")
    ] = 3,
    plot: Annotated[Path, typer.Option(dir_okay=False, help="Where to draw the plot.")] = Path("accuracy.png"),
    as_json: JsonFlag = False,
) -> None:
    runs = examples.table_runs(table)
    rows = predictions(runs, traces)
    replays = accuracy_replay.replayed(runs, examples.trusted(rows))
    errors, bounds, verdicts, curves = (
        error_table(rows),
        bound_table(rows),
        verdict_table(runs),
        accuracy_replay.summary(replays),
    )
    draw(rows, plot)
    accuracy_replay.draw(replays, replay_plot := plot.with_stem(f"{plot.stem}-replay"))
    metrics = {f"{method}/{name}": value for method in METHODS for name, value in errors["all"][method].items()}
    metrics |= {f"bound/{name}": value for name, value in bounds["all, unseen source"].items()}
    record_run("accuracy", {"table": table.name, "traces": traces}, metrics, [plot, replay_plot])
    if as_json:
        print_json({"errors": errors, "bounds": bounds, "verdicts": verdicts, "learning_curves": curves})
        return
    cells = {
        name: {
            method: "{median} / {p90} ({answered})".format(**cell) if cell["answered"] else "-"
            for method, cell in methods.items()
        }
        for name, methods in errors.items()
    }
    _show("Absolute error in percent: median / 90th percentile (figures answered)", cells)
    _show("The bound, in percent", bounds)
    _show("Verdicts for each run's own GPU", verdicts)
    _show("Mean error in percent, as an unseen source's runs arrive", curves)
    print(f"\nThe plots are in {plot} and {replay_plot}.")


if __name__ == "__main__":
    run_app(app)
