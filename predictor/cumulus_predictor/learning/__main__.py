"""Rebuilds the shipped model: `python -m cumulus_predictor.learning data/measurements.csv`."""

from pathlib import Path
from typing import Annotated

import typer

from cumulus.text.console import run_app

app = typer.Typer(add_completion=False)


@app.command()
def rebuild(table: Annotated[Path, typer.Argument(exists=True, dir_okay=False, help="The measurements.")]) -> None:
    """Compute the table's rows, and replace the model and the examples inside the package."""
    from cumulus_predictor.learning.fit import rebuild_shipped

    correction = rebuild_shipped(table)
    trees = ", ".join(f"{len(trees)} for {quantity} bytes" for quantity, trees in correction.trees.items())
    print(f"Trees: {trees}. Margin: {correction.margin:.1%}.")


if __name__ == "__main__":
    run_app(app)
