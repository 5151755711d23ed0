"""`cumulus train`."""

from typing import Annotated

import typer

from cumulus.text.console import JsonFlag, print_json
from cumulus_predictor.learning.refitting import refit_if_due, refit_now

app = typer.Typer()

TrainFlag = Annotated[bool, typer.Option(help="Refit the model in the background, if enough profiles are new.")]


@app.command()
def train(
    if_due: Annotated[
        bool, typer.Option("--if-due", help="Only if the history has grown since the last time.")
    ] = False,
    json: JsonFlag = False,
) -> None:
    """Refit the model with this site's history, and adopt it only if it validates better.

    \b
    cumulus history import measured.csv --no-train
    cumulus train
    """

    if not json:
        typer.echo("Fitting and validating. That takes up to a few minutes.", err=True)
    refit = refit_if_due() if if_due else refit_now()
    if json:
        print_json(refit.to_dict() if refit else {"adopted": False, "reason": "no refit is due"})
    elif refit is None:
        print("No refit is due.")
    else:
        print(refit.summary)
        if refit.error_before is not None and refit.error_after is not None:
            print(f"Mean error on runs left out: {refit.error_before:.1%} without trees, {refit.error_after:.1%} with.")
