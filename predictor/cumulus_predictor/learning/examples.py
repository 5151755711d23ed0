"""Measured runs beside what the formula or the trace computes for them: the rows that the model learns from."""

import csv
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from cumulus.errors import CumulusError, InputError
from cumulus_predictor import estimation
from cumulus_predictor.correction.features import FEATURES, QUANTITIES, computed_bytes, features
from cumulus_predictor.kinds.workload import Workload
from cumulus_predictor.memory.footprint import Footprint
from cumulus_predictor.plan import Plan

SHIPPED_EXAMPLES = Path(__file__).with_name("examples.csv")
_TRUSTED_GRADES = ("A", "B")
_RECORD_COLUMNS = ("source", "grade", "oom", *(f"peak_{name}_bytes" for name in QUANTITIES))
COLUMNS = ["id", "source", "model", "family", "measures", "measured", "computed", "swept", "oom", *FEATURES]


@dataclass(frozen=True)
class MeasuredRun:
    id: str
    """The record's position in the table."""
    record: dict[str, str]
    plan: Plan
    footprint: Footprint


def family(plan: Plan) -> str:
    if plan.model.kind != "language":
        return plan.model.kind
    return "transformer" if not plan.lora_rank else "lora" if plan.quantization == "none" else "qlora"


def trusted(rows: pd.DataFrame) -> pd.DataFrame:
    """The rows to learn from: a finished run, with a figure that is not absurd."""
    ratios = (rows["measured"] / rows["computed"]).astype(float)
    return rows[~rows["oom"].astype(bool) & ratios.between(1 / 3, 3)]


def table_runs(path: Path, sources: Collection[str] = ()) -> list[MeasuredRun]:
    """The measurement table's runs of a trusted grade, from those sources or from all."""
    with path.open(newline="", encoding="utf-8-sig") as stream:
        table = csv.DictReader(stream, restval="")
        if missing := [name for name in _RECORD_COLUMNS if name not in (table.fieldnames or ())]:
            raise InputError("table", str(path), f"has no column {missing[0]}", "Lay it out as data/measurements.csv.")
        records = {str(index): record for index, record in enumerate(table) if record["grade"] in _TRUSTED_GRADES}
    records = {index: record for index, record in records.items() if not sources or record["source"] in sources}
    plans = [Plan(Workload.from_dict(record)) for record in records.values()]
    runs = []
    for (index, record), plan, footprint in zip(records.items(), plans, estimation.footprints(plans), strict=True):
        if isinstance(footprint, CumulusError):
            raise footprint
        runs.append(MeasuredRun(index, record, plan, footprint))
    return runs


def table_examples(runs: Sequence[MeasuredRun]) -> pd.DataFrame:
    """One row for each measured figure."""
    rows: list[dict[str, Any]] = []
    for run in runs:
        measured = {name: int(figure) for name in QUANTITIES if (figure := run.record[f"peak_{name}_bytes"])}
        labels = {"id": run.id, "oom": False, "source": run.record["source"], "model": run.plan.model.name}
        rows += _rows(run.plan, run.footprint, measured, labels)
    return pd.DataFrame(rows, columns=COLUMNS)


def _rows(
    plan: Plan, footprint: Footprint, measured: dict[str, int], labels: dict[str, Any]
) -> Iterator[dict[str, Any]]:
    rows, computed = features(plan, footprint), computed_bytes(footprint)
    (quick,) = estimation.footprints([plan], quick=True) if footprint.method == "formula" else [footprint]
    swept = computed_bytes(quick if isinstance(quick, Footprint) else footprint)
    for name, figure in measured.items():
        values = {key: round(float(value), 4) for key, value in zip(FEATURES, rows[name], strict=True)}
        sizes = {"measured": figure, "computed": computed[name], "swept": swept[name]}
        yield {**labels, "family": family(plan), "measures": name, **sizes, **values}


def shipped_examples() -> pd.DataFrame:
    return pd.read_csv(SHIPPED_EXAMPLES, dtype={"id": str})
