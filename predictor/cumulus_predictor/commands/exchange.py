"""Profiles in files that leave this site or come to it. A CSV row has the workload's columns beside the figures."""

import hashlib
import io
import json
import re
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime, timezone
from pathlib import Path
from typing import IO, Any

import typer

from cumulus.errors import CumulusError, InputError, NewerFormatError
from cumulus.profiles.history import FORMAT_VERSION
from cumulus.profiles.profile import Profile, is_stand_in
from cumulus.storage.files import check_format, encode_record, replacing
from cumulus.storage.home import Home
from cumulus.units import MIB, parse_size
from cumulus_predictor.commands.columns import PEAK_COLUMNS, PROFILE_COLUMNS, PROFILE_FIELDS, ignored_beside
from cumulus_predictor.commands.dates import read_time
from cumulus_predictor.commands.impossible import too_small
from cumulus_predictor.commands.tables import Row, Table, write_csv
from cumulus_predictor.commands.text import counted
from cumulus_predictor.commands.workloads import WORKLOAD_COLUMNS, row_workload, warn_of_misspellings, with_structures
from cumulus_predictor.correction.evidence import CHOICES, SIZES, guessed
from cumulus_predictor.experience.measured import plan_of
from cumulus_predictor.experience.readings import LARGEST_GPU, SMALLEST_PEAK, is_plausible
from cumulus_predictor.kinds.readers import read_count, read_flag
from cumulus_predictor.kinds.workload import Workload
from cumulus_predictor.plan import Plan

LARGEST_IMPORT_BYTES = 512 * MIB

_SIGNS_OF_AN_ESTIMATE = ("required_bytes", "minimum_bytes")
_NO_GPU = re.compile(r"^(cpu|meta|none)$|simulated", re.IGNORECASE)
_SMALLEST_ALLOCATION = 512
_LONGEST_TEXT = 1000


def write_file(path: Path, profiles: Sequence[Profile]) -> None:
    writers = {".csv": write_table, ".json": write_json, ".jsonl": _write_lines}
    if path.suffix.lower() not in writers:
        raise InputError("file", str(path), "names no format", f"End it in one of: {', '.join(writers)}.")
    if path.resolve() == Home.locate().history.resolve():
        raise InputError("file", str(path), "is the history itself", "Export to another file.")
    with replacing(path) as stream:
        writers[path.suffix.lower()](text := io.TextIOWrapper(stream, "utf-8", "backslashreplace", ""), profiles)
        text.detach()


def write_json(stream: IO[str], profiles: Sequence[Profile]) -> None:
    stream.write("[")
    for index, profile in enumerate(profiles):
        stream.write(f"{',' if index else ''}\n{_encoded(profile).rstrip()}")
    stream.write("\n]\n")


def _write_lines(stream: IO[str], profiles: Sequence[Profile]) -> None:
    stream.writelines(map(_encoded, profiles))


def _encoded(profile: Profile) -> str:
    return encode_record(vars(profile), FORMAT_VERSION).decode()


def write_table(stream: IO[str], profiles: Sequence[Profile]) -> None:
    """Of the workload's columns, only those that some profile fills."""
    filled = {"model"}.union(*(profile.workload or () for profile in profiles))
    first = ["id", "recorded_at", "gpu_name", *(name for name in WORKLOAD_COLUMNS if name in filled), *PEAK_COLUMNS]
    rest = [name for name in PROFILE_FIELDS if name not in (*first, *PEAK_COLUMNS.values(), "workload")]
    write_csv(stream, [*first, *rest, "format_version"], map(_flat, profiles))


def _flat(profile: Profile) -> dict[str, Any]:
    return {
        **(profile.workload or {}),
        **vars(profile),
        **{column: getattr(profile, name) for column, name in PEAK_COLUMNS.items()},
        "recorded_at": datetime.fromtimestamp(profile.recorded_at, timezone.utc).isoformat(),
        "format_version": FORMAT_VERSION,
    }


def read_file(path: Path) -> tuple[list[Profile], list[str]]:
    """The valid rows, and what is wrong with each of the others."""
    columns = (*PROFILE_COLUMNS, *WORKLOAD_COLUMNS, *_SIGNS_OF_AN_ESTIMATE)
    table = Table(path, columns, ("gpu", "gpu_name"), LARGEST_IMPORT_BYTES)
    profiles: dict[str, Profile] = {}
    ignored: dict[str, tuple[str, ...]] = {}
    problems = []
    for row in table:
        try:
            profiles[row.place], ignored[row.place] = _profile(row, path), row.ignored
        except NewerFormatError:
            raise
        except CumulusError as error:
            problems.append(f"{row.place}: {error}")
    warn_of_misspellings(table)
    plans = {place: plan for place, profile in profiles.items() if (plan := plan_of(profile, offline=True))}
    for place, problem in too_small(profiles, plans).items():
        del profiles[place], plans[place]
        problems.append(f"{place}: {problem}")
    _warn_of_guesses(plans, ignored)
    return list(profiles.values()), problems


def _warn_of_guesses(plans: Mapping[str, Plan], ignored: Mapping[str, tuple[str, ...]]) -> None:
    if lacking := [sizes for plan in plans.values() if (sizes := guessed(plan, SIZES))]:
        names = " or ".join(dict.fromkeys(name for sizes in lacking for name in sizes))
        typer.echo(f"Warning: nothing is learned from {counted(len(lacking), 'row')} without {names}.", err=True)
    assumed: dict[str, None] = {}
    columns: dict[str, None] = {}
    for place, plan in plans.items():
        if ignored[place] and (settings := guessed(plan, (*SIZES, *CHOICES))):
            assumed |= dict.fromkeys(settings)
            columns |= dict.fromkeys(ignored[place])
    if assumed:
        typer.echo(f"Warning: {ignored_beside(columns, assumed)}", err=True)


def _profile(row: Row, path: Path) -> Profile:
    values = with_structures(row.values, ("workload", "versions", "largest_batch_shape"))
    check_format(read_count("format_version", values.get("format_version", 1), 10**9), FORMAT_VERSION, path)
    workload = _workload(row, values.get("workload"), path)
    if any(name in values for name in _SIGNS_OF_AN_ESTIMATE):
        raise CumulusError("It is an estimate. The history takes only what was measured on a GPU.")
    values |= {name: values[column] for column, name in PEAK_COLUMNS.items() if column in values}
    values.setdefault("gpu_name", workload.get("gpu", ""))
    read = {name: reader(name, values[name]) for name, reader in _READERS.items() if name in values}
    read["workload"] = workload if workload.keys() - {"gpu"} else None
    if "id" not in read:  # From its content, so that importing a file twice adds nothing.
        read["id"] = hashlib.sha256(json.dumps(read, sort_keys=True).encode()).hexdigest()[:32]
    profile = Profile(**read)
    if not (profile.oom or any(read.get(name) for name in PEAK_COLUMNS.values())):
        raise CumulusError(f"It has no measurement. Fill in one of {', '.join(PEAK_COLUMNS)}, or set oom to true.")
    for name in ("reserved_bytes", "device_bytes", "gpu_total_bytes", "limit_bytes"):
        if 0 < read.get(name, 0) < SMALLEST_PEAK:
            raise InputError(name, read[name], "is impossible as bytes", f"Add its unit, as in '{read[name]} MiB'.")
    if not is_plausible(profile):
        raise CumulusError("Its figures are impossible: allocated is above reserved, or a peak above the GPU's memory.")
    return profile


def _workload(row: Row, nested: object, path: Path) -> dict[str, Any]:
    if isinstance(nested, Mapping) and not row.problem:
        return Workload.from_dict(nested).to_dict()
    return row_workload(row, path.absolute(), {}).to_dict()


def _text(name: str, value: object) -> str:
    if isinstance(value, dict | list) or len(str(value)) > _LONGEST_TEXT:
        raise InputError(name, value, "is not a name", f"Give one piece of text, up to {_LONGEST_TEXT:,} characters.")
    return str(value)


def _gpu_name(name: str, value: object) -> str:
    if not value or _NO_GPU.search(text := _text(name, value)) or is_stand_in(text):
        raise InputError("gpu", value, "is not a real GPU", "The history takes only what was measured on one.")
    return text


def _size(name: str, value: object) -> int:
    text = str(value).strip()
    if text in ("0", "0.0"):
        return 0
    if text[-1:].isalpha():
        return parse_size(name, text)
    if (size := read_count(name, value, LARGEST_GPU)) < _SMALLEST_ALLOCATION:
        raise InputError(name, value, "is less than any allocation", "Give bytes, or add a unit: '12 GiB'.")
    return size


def _index(name: str, value: object) -> int:
    return 0 if str(value) in ("0", "0.0") else read_count(name, value, 2**31)


def _versions(name: str, value: object) -> dict[str, str]:
    if not isinstance(value, dict):
        raise InputError(name, value, "is not a mapping", 'Write it like {"torch": "2.5.1"}.')
    return {_text(name, library): _text(name, version) for library, version in value.items()}


def _shape(name: str, value: object) -> list[int]:
    if not isinstance(value, list):
        raise InputError(name, value, "is not a list", "Write it like [4, 2048].")
    return [_index(name, size) for size in value]


_READERS: dict[str, Callable[[str, object], Any]] = {
    **dict.fromkeys(("id", "fingerprint", "run_id", "peak_phase", "allocator_settings"), _text),
    **dict.fromkeys((*PEAK_COLUMNS.values(), "gpu_total_bytes", "limit_bytes"), _size),
    **dict.fromkeys(("oom", "complete"), read_flag),
    **dict.fromkeys(("attempt", "rank"), _index),
    "gpu_name": _gpu_name,
    "recorded_at": read_time,
    "versions": _versions,
    "largest_batch_shape": _shape,
}
