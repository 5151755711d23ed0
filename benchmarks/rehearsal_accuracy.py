"""Rehearsals against published measurements, each on the quantity that was measured.

"rehearsed" is the stand-in's own figure, plus the catalogue's context for device bytes. Nothing in it is fitted.
The other columns add trees, and a bound, that never saw the row's source or its model.
"""

import json
import random
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import pandas as pd
import typer

from benchmarks.rehearsal_rows import Stage, measured_rows
from cumulus.text.console import JsonFlag, print_json, run_app
from cumulus_predictor.correction.features import QUANTITIES
from cumulus_predictor.learning.validation import held_out_bounds
from cumulus_predictor.rehearsal import calibration
from cumulus_predictor.rehearsal.correction import Rehearsed
from cumulus_predictor.rehearsal.observation import Observation
from cumulus_predictor.rehearsal.runner import RehearsalError, observe

app = typer.Typer(add_completion=False)


def rehearse_all(stage: Stage, count: int | None) -> pd.DataFrame:
    """It takes over an hour, so each observation is kept in the stage, and a second run goes on from there."""
    found: list[dict[str, Any]] = []
    rows = list(measured_rows())
    for row in random.Random(0).sample(rows, len(rows))[:count]:
        request, kept = stage.request(row), stage.folder / "observations" / f"{row['id']}.json"
        if not kept.exists():
            typer.echo(f"Rehearsing {row['id']}: {row['model']}", err=True)
            kept.parent.mkdir(parents=True, exist_ok=True)
            try:
                kept.write_text(json.dumps(asdict(observe(request))))
            except RehearsalError as error:
                typer.echo(f"Left out {row['id']}: {error.reason} {error.last_words}", err=True)
                continue
        rehearsed = Rehearsed.of(Observation(**json.loads(kept.read_text())), request.stand_in)
        measured = {name: int(size) for name in QUANTITIES if (size := row.get(f"peak_{name}_bytes"))}
        found += calibration.examples(rehearsed, measured, id=row["id"], source=row["source"], model=row["model"])
    return pd.DataFrame(found).sort_values(["id", "measures"], ignore_index=True)


def scores(rows: pd.DataFrame) -> dict[str, dict[str, float]]:
    """In percent, for each quantity and for its parts."""
    table = rows.assign(rehearsed=rows["computed"] / rows["measured"])
    for group in ("source", "model"):
        ratios = held_out_bounds(calibration.held_out(rows, group), rows[group])
        table[f"unseen {group}"], table[f"bound {group}"] = ratios["estimate"], ratios["bound"]
    parts = {}
    for quantity, own in table.groupby("measures"):
        parts[str(quantity)] = own
        parts |= {f"{quantity}, {source}": part for source, part in own.groupby("source")}
        parts[f"{quantity}, FSDP"] = own[own["sharded"] > 0]
    return {name: _score(part) for name, part in parts.items() if len(part)}


def _score(part: pd.DataFrame) -> dict[str, float]:
    figures: dict[str, float] = {}
    for method in ("rehearsed", "unseen source", "unseen model"):
        errors = 100 * (part[method] - 1).abs()
        figures |= {f"{method} median": float(errors.median()), f"{method} p90": float(errors.quantile(0.9))}
    figures["lowest"] = 100 * (part["rehearsed"].min() - 1)
    figures["covered"] = 100 * (part["bound source"] >= 1).mean()
    figures["headroom"] = 100 * (part["bound source"].median() - 1)
    return {"count": len(part), **{name: float(np.round(value, 2)) for name, value in figures.items()}}


@app.command()
def main(
    rehearse: Annotated[
        Path | None, typer.Option(metavar="FOLDER", help="Rehearse every row there, and replace the shipped model.")
    ] = None,
    rows: Annotated[int | None, typer.Option(min=1, help="With --rehearse, a seeded sample of so many rows.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Score the rehearsals that the shipped correction was fitted to."""
    if rehearse is not None:
        rehearse.mkdir(parents=True, exist_ok=True)
        calibration.rebuild_shipped(rehearse_all(Stage(rehearse.absolute()), rows))
    result = scores(pd.read_csv(calibration.SHIPPED_EXAMPLES))
    print_json(result) if as_json else print(pd.DataFrame(result).T.to_string(float_format="%g"))


if __name__ == "__main__":
    run_app(app)
