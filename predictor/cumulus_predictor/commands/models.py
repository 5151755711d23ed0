"""`cumulus models`."""

from typing import Annotated, Any

import typer

from cumulus.errors import InputError, suggest
from cumulus.text.console import JsonFlag, print_json

app = typer.Typer()


@app.command()
def models(
    word: Annotated[str, typer.Argument(metavar="[WORD]", help="List only those with this in a name.")] = "",
    json: JsonFlag = False,
) -> None:
    """List the models that `cumulus predict` knows by name. Any hub id or folder works there too."""
    from cumulus_predictor.catalogue.models import catalogue_entries, catalogue_names
    from cumulus_predictor.commands import text

    entries = [entry for entry in catalogue_entries() if any(word.lower() in name.lower() for name in entry["names"])]
    if not entries:
        fix = f"{suggest(word, catalogue_names())} `cumulus predict` also takes a hub id or a folder."
        raise InputError("model", word, "is in none of the catalogue's names", fix)
    listed = sorted(map(_described, entries), key=lambda model: (model["kind"] != "transformer", model["name"]))
    if json:
        print_json(listed)
        return
    rows = [(it["name"], it["kind"], _rounded(it["parameters"]), ", ".join(it["other_names"])) for it in listed]
    text.show(text.columns([("NAME", "KIND", "PARAMETERS", "OTHER NAMES"), *rows], right={2}))


def _described(entry: dict[str, Any]) -> dict[str, Any]:
    from cumulus_predictor.catalogue.models import catalogued

    name, *others = entry["names"]
    model = catalogued(name)
    kind = model and model.architecture_type
    return {"name": name, "kind": kind, "parameters": entry["parameters"], "other_names": others}


def _rounded(parameters: int) -> str:
    return f"{parameters / 1e9:.1f}B" if parameters >= 1e9 else f"{parameters / 1e6:.0f}M"
