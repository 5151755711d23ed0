"""From a command's options, or the rows of a table, to workloads."""

import json
from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import typer

from cumulus.errors import CumulusError, InputError
from cumulus.units import MIB
from cumulus_predictor.commands.tables import Row, Table
from cumulus_predictor.kinds.workload import SETTINGS, Workload

LARGEST_TABLE_BYTES = 64 * MIB
WORKLOAD_COLUMNS = (*SETTINGS, "precision")

_HINTS = ("model_architecture", "training_config")
_NAMING_A_MODEL = ("model", "config", "parameters", "model_architecture")
_MODEL_FILES = ("config.json", "model_index.json", "*/config.json")


def from_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """What the command line gives for `Workload.from_dict`, checked."""
    given = {name: value for name, value in options.items() if name in WORKLOAD_COLUMNS and value is not None}
    if "precision" in given:
        given = {"weights_dtype": None, "autocast_dtype": None, **given}  # It replaces a row's or a file's types too.
    Workload.from_dict(given)
    return given


def read_rows(path: Path, more_columns: Collection[str] = ()) -> list[Row]:
    columns = (*WORKLOAD_COLUMNS, *_HINTS, "workload_type", *more_columns)
    table = Table(path, columns, _NAMING_A_MODEL, LARGEST_TABLE_BYTES)
    rows = list(table)
    warn_of_misspellings(table)
    return rows


def warn_of_misspellings(table: Table) -> None:
    for written, name in table.misspellings().items():
        typer.echo(f"Warning: column {written!r} is ignored. Did you mean {name!r}?", err=True)


def row_workload(row: Row, path: Path, overrides: Mapping[str, Any]) -> Workload:
    """A folder that a row names is looked for beside the table first."""
    if row.problem:
        raise CumulusError(row.problem)
    values = with_structures(row.values, ("config", "lora_targets", *_HINTS))
    if "workload_type" in values:
        values.setdefault("mode", values["workload_type"])
    if isinstance(values.get("config"), str):
        del values["config"]  # In people's own tables, a column of this name holds a label.
    if any(name in values for name in _HINTS):
        from cumulus_predictor.hints import workload_from_hints

        hinted = workload_from_hints(*map(values.get, _HINTS), workload_type=values.get("mode", "training"))
        values = {**hinted.to_dict(), **values}
    workload = Workload.from_dict({**values, **overrides})
    beside = workload.model and _folder_beside(path.parent, workload.model)
    return replace(workload, model=beside) if beside else workload


def with_structures(values: Mapping[str, Any], names: Collection[str]) -> dict[str, Any]:
    """A CSV cell holds a mapping or a list as JSON."""
    parsed = dict(values)
    for name in names:
        if isinstance(text := values.get(name), str) and text.startswith(("{", "[")):
            try:
                # pandas writes a list of names with Python's quotes.
                parsed[name] = json.loads(text.replace("'", '"') if text.startswith("['") else text)
            except (ValueError, RecursionError):
                raise InputError(name, text, "is not valid JSON", "Check its quotes and brackets.") from None
    return parsed


@cache
def _folder_beside(folder: Path, name: str) -> str | None:
    if folder == Path() or Path(name).is_absolute():
        return None
    path = folder / name
    try:
        found = (path.suffix == ".json" and path.is_file()) or any(any(path.glob(file)) for file in _MODEL_FILES)
    except OSError:
        return None
    return str(path) if found else None
