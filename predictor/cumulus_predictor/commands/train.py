"""`cumulus train`."""

from importlib.util import find_spec
from typing import Annotated

import typer

from cumulus.text.console import JsonFlag, print_json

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
    from cumulus_predictor.commands.text import counted
    from cumulus_predictor.learning.refitting import refit_if_due, refit_now

    if not json:
        typer.echo("Fitting and validating. That takes up to a few minutes.", err=True)
    refit = refit_if_due() if if_due else refit_now()
    if json:
        print_json(refit.to_dict() if refit else {"adopted": False, "reason": "no refit is due"})
    elif refit is None:
        print("No refit is due.")
    else:
        print(f"{'Adopted a new' if refit.adopted else 'Kept the current'} model: {refit.reason}.")
        print(f"The history has {counted(refit.profiles, 'profile')} to learn from.")
        if refit.error_before is not None and refit.error_after is not None:
            print(f"Mean error on runs left out: {refit.error_before:.1%} before, {refit.error_after:.1%} refitted.")


def train_in_background() -> None:
    """A machine that only measures may lack XGBoost. Its profiles are learned from wherever they are imported."""
    from cumulus.process.background import start_detached
    from cumulus.storage.home import Home

    if find_spec("xgboost"):
        home = Home.locate()
        start_detached("cumulus_predictor", "train", "--if-due", home=home, log=home.predictor / "refit.log")
