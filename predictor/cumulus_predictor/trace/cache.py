"""Finished traces, kept until anything that they depend on changes."""

import hashlib
import json
import zlib
from contextlib import suppress
from dataclasses import asdict
from functools import cache
from importlib import metadata
from pathlib import Path

from cumulus.errors import CumulusError
from cumulus.storage.files import decode_record, encode_record, replacing
from cumulus.storage.home import Home
from cumulus_predictor.memory.timeline import Timeline
from cumulus_predictor.plan import Plan

FORMAT_VERSION = 1
_MOST_TRACES = 500


def path_for(plan: Plan) -> Path:
    workload = {**plan.workload.to_dict(), "gpu": plan.gpu.capability, "gpu_count": None}
    model = asdict(plan.model)
    if not plan.model.is_factory:
        workload["model"] = model["name"] = None
    key = json.dumps([workload, model, sorted(plan.assumed), _environment()])
    return Home.locate().create().cache / "traces" / hashlib.sha256(key.encode()).hexdigest()[:32]


@cache
def _environment() -> list[str]:
    package = Path(__file__).parents[1]
    sources = [path for name in ("kinds", "plan", "jobs", "trace") for path in sorted(package.glob(f"{name}/**/*.py"))]
    facts = [_digest(path) for path in (*sources, package / "memory" / "optimizers.py")]
    for library in ("torch", "transformers", "diffusers", "peft", "lightning"):
        with suppress(metadata.PackageNotFoundError):
            facts.append(f"{library} {metadata.version(library)}")
    return facts


def _digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def save(path: Path, timeline: Timeline, user_files: list[str]) -> None:
    files = {file: _digest(Path(file)) for file in user_files if Path(file).is_file()}
    with replacing(path) as stream:
        stream.write(zlib.compress(encode_record({"files": files, **vars(timeline)}, FORMAT_VERSION), 1))


def load(path: Path) -> Timeline | None:
    try:
        fields = decode_record(zlib.decompress(path.read_bytes()), FORMAT_VERSION, path)
        if any(_digest(Path(file)) != digest for file, digest in fields.pop("files").items()):
            return None
    except (OSError, ValueError, zlib.error, CumulusError):
        return None
    fields["units"] = {int(tensor): unit for tensor, unit in fields["units"].items()}
    for name in ("phases", "visits"):
        fields[name] = [tuple(mark) for mark in fields[name]]
    return Timeline(**{**fields, "notes": tuple(fields["notes"])})


def prune(folder: Path) -> None:
    with suppress(OSError):  # Another process may be pruning too.
        for path in sorted(folder.iterdir(), key=lambda path: path.stat().st_mtime)[:-_MOST_TRACES]:
            path.unlink()
