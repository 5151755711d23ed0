"""Measured runs beside what the formula or the trace computes for them: the rows that the model learns from."""

import csv
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd

from cumulus.errors import CumulusError
from cumulus.vram.profile import Profile
from cumulus.workload import Workload
from cumulus_predictor import estimation
from cumulus_predictor.learning.features import FEATURES, QUANTITIES, computed_bytes, features
from cumulus_predictor.memory.footprint import Footprint, without_replay
from cumulus_predictor.plan import Plan
from cumulus_predictor.repeats import is_plausible

SHIPPED_EXAMPLES = Path(__file__).with_name("examples.csv")
TRUSTED_GRADES = ("A", "B")
COLUMNS = ["id", "source", "model", "family", "grade", "measures", "measured", "computed", "swept", "oom", *FEATURES]


def read_table(path: Path) -> list[dict[str, str]]:
    with path.open(newline="", encoding="utf-8") as stream:
        return list(csv.DictReader(stream))


def family(plan: Plan) -> str:
    if plan.model.is_diffusion:
        return "diffusion"
    return "transformer" if not plan.lora_rank else "lora" if plan.quantization == "none" else "qlora"


def trusted(rows: pd.DataFrame) -> pd.DataFrame:
    """The rows to learn from: known shapes, a finished run, and a figure that is not absurd."""
    ratios = (rows["measured"] / rows["computed"]).astype(float)
    return rows[rows["grade"].isin(TRUSTED_GRADES) & ~rows["oom"].astype(bool) & ratios.between(1 / 3, 3)]


def table_examples(path: Path, *, grades: Sequence[str], trace: bool = False) -> pd.DataFrame:
    """One row for each figure of these grades in the measurement table. Its id is the record's position there."""
    numbered = enumerate(read_table(path))
    records = {index: record for index, record in numbered if record["grade"] in grades and record["oom"] != "true"}
    plans = [Plan(Workload.from_dict(record)) for record in records.values()]
    footprints = estimation.footprints(plans, trace=trace)
    rows: list[dict[str, Any]] = []
    for (index, record), plan, footprint in zip(records.items(), plans, footprints, strict=True):
        if isinstance(footprint, CumulusError):
            raise footprint
        measured = {name: int(figure) for name in QUANTITIES if (figure := record[f"peak_{name}_bytes"])}
        labels = {"id": str(index), "oom": False, **{key: record[key] for key in ("source", "model", "grade")}}
        rows += _rows(plan, footprint, measured, labels)
    return pd.DataFrame(rows, columns=COLUMNS)


def site_examples(profiles: Sequence[Profile]) -> pd.DataFrame:
    """The same for profiles. After an out-of-memory error, `measured` is only a lower bound."""
    usable = [(profile, plan) for profile in profiles if (plan := _plan(profile))]
    rows: list[dict[str, Any]] = []
    for (profile, plan), footprint in zip(usable, estimation.footprints([plan for _, plan in usable]), strict=True):
        if not isinstance(footprint, CumulusError):
            measured = {name: figure for name in QUANTITIES if (figure := getattr(profile, f"{name}_bytes"))}
            labels = {"id": profile.id, "oom": profile.oom, "source": "site", "model": plan.model.name, "grade": "A"}
            rows += _rows(plan, footprint, measured, labels)
    return pd.DataFrame(rows, columns=COLUMNS)


def _plan(profile: Profile) -> Plan | None:
    if not (isinstance(profile.workload, dict) and is_plausible(profile) and (profile.complete or profile.oom)):
        return None
    try:
        workload = Workload.from_dict(profile.workload)
        plan = Plan(replace(workload, gpu=workload.gpu or profile.gpu_name))
    except CumulusError:
        return None
    # Against a guessed batch or shape, the error would be the guess's and not the formula's.
    return None if plan.model.sketched or "batch_size" in plan.assumed else plan


def _rows(
    plan: Plan, footprint: Footprint, measured: dict[str, int], labels: dict[str, Any]
) -> Iterator[dict[str, Any]]:
    rows, computed = features(plan, footprint), computed_bytes(footprint)
    swept = computed_bytes(without_replay(plan, footprint.peak, footprint.paged_bytes, footprint.delayed_bytes))
    for name, figure in measured.items():
        values = {key: round(float(value), 4) for key, value in zip(FEATURES, rows[name], strict=True)}
        sizes = {"measured": figure, "computed": computed[name], "swept": swept[name]}
        yield {**labels, "family": family(plan), "measures": name, **sizes, **values}


def shipped_examples() -> pd.DataFrame:
    return pd.read_csv(SHIPPED_EXAMPLES, dtype={"id": str})
