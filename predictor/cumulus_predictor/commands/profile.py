"""`cumulus profile`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from cumulus.errors import CumulusError, InputError
from cumulus.storage.home import Home
from cumulus.text.console import JsonFlag, print_json, printable
from cumulus.units import format_size, parse_duration
from cumulus_predictor.commands import text
from cumulus_predictor.commands.train import TrainFlag
from cumulus_predictor.learning.refitting import refit_in_background

if TYPE_CHECKING:
    from cumulus_predictor.profiling.sweep import Case, Outcome

app = typer.Typer()

FAILED_EXIT_CODE = 1
STANDARD_SWEEP = Path(__file__).parents[1] / "profiling" / "standard.csv"


@app.command()
def profile(
    table: Annotated[
        Path | None, typer.Option("--from", metavar="FILE", help="Your own workloads, instead of the standard sweep.")
    ] = None,
    model: Annotated[str | None, typer.Option(metavar="TEXT", help="Only models with this in their name.")] = None,
    time_limit: Annotated[str, typer.Option(metavar="DURATION", help="Stop after this long.")] = "10m",
    again: Annotated[bool, typer.Option("--again", help="Also measure what the history already has.")] = False,
    list_only: Annotated[bool, typer.Option("--list", help="Show the workloads, and run none.")] = False,
    train: TrainFlag = True,
    json: JsonFlag = False,
) -> None:
    """Measure workloads on this machine's GPU, with random weights, and add them to the history.

    Run it again to continue where the time limit stopped it. The exit status is 1 if a workload failed.

    \b
    cumulus profile --time-limit 8m
    CUDA_VISIBLE_DEVICES=1 cumulus profile --from workloads.csv
    """
    from cumulus_predictor.profiling.sweep import measure_all

    seconds = parse_duration("time limit", time_limit)
    cases = read_cases(table or STANDARD_SWEEP, model)
    if list_only:
        if json:
            print_json([case.to_dict() for case in cases])
        else:
            text.show([_describe(case) for case in cases])
        return
    outcomes = []
    for outcome in measure_all(cases, seconds, again=again):
        outcomes.append(outcome)
        if outcome.status != "not reached":
            progress = f"[{len(outcomes)}/{len(cases)}] {_describe(outcome.case)}\n    {_result(outcome)}"
            typer.echo(progress, err=json)
    if train and any(outcome.profile and not outcome.profile.is_stand_in for outcome in outcomes):
        refit_in_background(Home.locate())
    statuses = [outcome.status for outcome in outcomes]
    if json:
        print_json([outcome.to_dict() for outcome in outcomes])
    else:
        print(f"{', '.join(f'{statuses.count(status)} {status}' for status in dict.fromkeys(statuses))}.")
    raise typer.Exit(FAILED_EXIT_CODE if "failed" in statuses else 0)


def read_cases(path: Path, model: str | None = None) -> list["Case"]:
    """A mistake in any row is reported before the GPU's time is spent on the others."""
    from cumulus_predictor.catalogue.models import load_model
    from cumulus_predictor.commands import workloads
    from cumulus_predictor.profiling.sweep import Case

    cases = []
    for row in workloads.read_rows(path, ["loop"]):
        try:
            case = Case(workloads.row_workload(row, path.absolute(), {}), str(row.values.get("loop", "plain")).lower())
            if (model or "").lower() in (case.workload.model or "").lower():
                load_model(case.workload)
                cases.append(case)
        except CumulusError as error:
            raise CumulusError(f"{path}, {row.place}: {error}") from None
    if not cases:
        problem = f"has no model with {model!r} in its name" if model else "holds no workloads"
        raise InputError("file", str(path), problem, "`cumulus profile --list` shows the standard sweep.")
    return cases


def _describe(case: "Case") -> str:
    settings = {name: value for name, value in case.to_dict().items() if name not in ("model", "config")}
    return printable(f"{case.workload.model or 'a config'}: {text.settings(settings)}")


def _result(outcome: "Outcome") -> str:
    verdict = printable(": ".join(filter(None, (outcome.status, outcome.reason))))
    if not (outcome.profile and outcome.predicted) or outcome.profile.oom:
        return verdict
    figures = []
    for quantity in ("allocated", "reserved", "device"):
        if size := getattr(outcome.profile, f"{quantity}_bytes"):
            error = getattr(outcome.predicted, f"{quantity}_bytes") / size - 1
            figures.append(f"{format_size(size)} {quantity} (prediction {error:+.1%})")
    return f"{verdict} It gave {', '.join(figures)}" if outcome.profile.is_stand_in else ", ".join(figures)
