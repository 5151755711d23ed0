"""`cumulus history`."""

import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from cumulus.errors import CumulusError, InputError
from cumulus.storage.home import Home
from cumulus.text.console import JsonFlag, print_json, printable
from cumulus.units import format_size
from cumulus_predictor.commands import text
from cumulus_predictor.commands.train import TrainFlag
from cumulus_predictor.learning.refitting import forget, refit_in_background

if TYPE_CHECKING:
    from cumulus.profiles.profile import Profile

app = typer.Typer()

Model = Annotated[str | None, typer.Option(metavar="TEXT", help="Only models with this in their name.")]
Gpu = Annotated[str | None, typer.Option(metavar="TEXT", help="Only this GPU, or those with this in their name.")]
Limit = Annotated[int | None, typer.Option(min=1, metavar="N", help="The newest N. Text shows 20, and JSON all.")]

_ROWS_SHOWN = 20
_PROBLEMS_SHOWN = 10


@app.callback(invoke_without_command=True)
def history(
    context: typer.Context, model: Model = None, gpu: Gpu = None, limit: Limit = None, json: JsonFlag = False
) -> None:
    """List, export, import and remove the profiles that were measured on real GPUs.

    \b
    cumulus history --model llama
    cumulus history export profiles.csv
    cumulus history import profiles.csv
    cumulus history remove 3fa4c2d1
    """
    if context.invoked_subcommand is None:
        list_profiles(model, gpu, limit, json)
    elif model or gpu or limit or json:
        raise CumulusError(f"Put the options after `{context.invoked_subcommand}`.")


@app.command("list")
def list_profiles(model: Model = None, gpu: Gpu = None, limit: Limit = None, json: JsonFlag = False) -> None:
    """List profiles, the newest last."""
    from cumulus_predictor.commands import exchange

    profiles = _selected(model, gpu)
    if json:
        exchange.write_json(sys.stdout, profiles[-limit:] if limit else profiles)
    elif not profiles and (model or gpu):
        print("No profile matches. `cumulus history` lists them all.")
    elif not profiles:
        print("No profiles. Jobs on real GPUs add them, and so do `cumulus profile` and `cumulus history import`.")
    else:
        shown = profiles[-(limit or _ROWS_SHOWN) :]
        _show(shown)
        if len(shown) < len(profiles):
            print(f"The newest {len(shown):,} of {len(profiles):,}. --limit shows more.")


@app.command()
def export(
    file: Annotated[Path | None, typer.Argument(help="A .csv, .json or .jsonl file. Default: standard output.")] = None,
    model: Model = None,
    gpu: Gpu = None,
    json: JsonFlag = False,
) -> None:
    """Write profiles in a form that `history import` reads. `predict --from` reads the CSV too."""
    from cumulus_predictor.commands import exchange

    profiles = _selected(model, gpu)
    if file is None or file == Path("-"):
        (exchange.write_json if json else exchange.write_table)(sys.stdout, profiles)
        return
    exchange.write_file(file, profiles)
    if json:
        print_json({"exported": len(profiles), "file": str(file)})
    else:
        print(f"Exported {text.counted(len(profiles), 'profile')} to {file}.")


@app.command("import")
def import_profiles(
    file: Annotated[Path, typer.Argument(help="An export, or a table of workloads and their measured peaks.")],
    skip_invalid: Annotated[
        bool, typer.Option("--skip-invalid", help="Import the valid rows, if some are not.")
    ] = False,
    train: TrainFlag = True,
    json: JsonFlag = False,
) -> None:
    """Add profiles that the history lacks. If a row is invalid, none is added."""
    from cumulus.profiles.history import History
    from cumulus_predictor.commands import exchange

    profiles, problems = exchange.read_file(file)
    for problem in problems[:_PROBLEMS_SHOWN]:
        typer.echo(printable(problem), err=True)
    if problems and not (skip_invalid and profiles):
        fix = "Nothing was imported. Correct the file" + (", or pass --skip-invalid." if profiles else ".")
        raise InputError("file", str(file), f"has {text.counted(len(problems), 'invalid row')}", fix)
    if not profiles:
        raise InputError("file", str(file), "holds no profiles", "Add one a row, under the header.")
    history = History()
    known = {profile.id for profile in history.profiles()}
    new = {profile.id: profile for profile in profiles if profile.id not in known}
    history.add(new.values())
    if new and train:
        refit_in_background(Home.locate())
    counts = {"imported": len(new), "already_known": len(profiles) - len(new), "invalid": len(problems)}
    if json:
        print_json(counts)
    else:
        rest = [f"{count:,} {name.replace('_', ' ')}" for name, count in counts.items() if count and name != "imported"]
        print(f"{'; '.join(['Imported ' + text.counted(len(new), 'profile'), *rest])}.")


@app.command()
def remove(
    ids: Annotated[
        list[str] | None, typer.Argument(metavar="[ID]...", help="As `cumulus history` shows them.", show_default=False)
    ] = None,
    model: Model = None,
    gpu: Gpu = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only show what would be removed.")] = False,
    train: TrainFlag = True,
    json: JsonFlag = False,
) -> None:
    """Remove profiles for good, by id or by model and GPU. What was learned from them is forgotten at once."""
    if not (ids or model or gpu):
        raise CumulusError("Nothing to remove. Give ids from `cumulus history`, --model or --gpu.")
    profiles = _selected(model, gpu)
    if ids:
        profiles = list({(found := _with_id(start, profiles)).id: found for start in ids}.values())
    if not profiles:
        raise CumulusError("No profile matches, so none was removed. `cumulus history` lists them all.")
    if not dry_run:
        forget({profile.id for profile in profiles})
        if train:
            refit_in_background(Home.locate())
    if json:
        print_json({"removed": 0 if dry_run else len(profiles), "ids": [profile.id for profile in profiles]})
    else:
        _show(profiles[-_ROWS_SHOWN:])
        print(f"{'Would remove' if dry_run else 'Removed'} {text.counted(len(profiles), 'profile')}.")


def _with_id(start: str, profiles: list["Profile"]) -> "Profile":
    found = [profile for profile in profiles if profile.id == start]
    found = found or [profile for profile in profiles if start and str(profile.id).startswith(start)]
    if len(found) != 1:
        problem = f"is the start of {len(found):,} ids" if found else "matches no profile"
        raise InputError("id", start, problem, "Nothing was removed. `cumulus history --json` has the whole ids.")
    return found[0]


def _show(profiles: list["Profile"]) -> None:
    header = ("ID", "WHEN", "MODEL", "GPU", "BATCH", "ALLOCATED", "RESERVED", "DEVICE", "")
    text.show(text.columns([header, *map(_cells, profiles)], right=range(4, 8)))


def _selected(model: str | None, gpu: str | None) -> list["Profile"]:
    from cumulus.profiles.history import History

    return [
        profile
        for profile in sorted(History().profiles(), key=lambda profile: profile.recorded_at)
        if (model or "").lower() in _model(profile).lower() and (not gpu or _ran_on(profile, gpu))
    ]


def _ran_on(profile: "Profile", gpu: str) -> bool:
    """Part of the name will do, and so will any name of that card: "a100_80gb" finds "NVIDIA A100-SXM4-80GB"."""
    from cumulus_predictor.catalogue.gpus import find_gpu

    card = find_gpu(gpu)
    return gpu.lower() in profile.gpu_name.lower() or (card is not None and card == find_gpu(profile.gpu_name))


def _model(profile: "Profile") -> str:
    return str((profile.workload or {}).get("model", ""))


def _cells(profile: "Profile") -> list[object]:
    figures = (profile.allocated_bytes, profile.reserved_bytes, profile.device_bytes)
    return [
        text.shortened(text.short_id(profile.id)),
        time.strftime("%Y-%m-%d %H:%M", time.localtime(profile.recorded_at)),
        text.shortened(_model(profile)) or "-",
        text.shortened(profile.gpu_name),
        (profile.workload or {}).get("batch_size", "-"),
        *("-" if size is None else format_size(size) for size in figures),
        "out of memory" if profile.oom else "" if profile.complete else "cut short",
    ]
