"""The checks of `cumulus doctor`. They leave nothing running, and change nothing but a missing home folder."""

import os
import shutil
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib import metadata
from typing import Literal

from cumulus.errors import CumulusError
from cumulus.storage.home import Home
from cumulus.tracking.outbox import outbox
from cumulus.units import GIB, format_size
from cumulus.vram.nvml import NoDriverError, survey_gpus
from cumulus_scheduler.backends.cleanup import standalone_notice
from cumulus_scheduler.backends.local.machine import is_exclusive
from cumulus_scheduler.backends.registry import Settings, open_backend
from cumulus_scheduler.environments.images import NoRuntimeError, find_runtime

State = Literal["ok", "missing", "broken"]
"""What is "missing" is needed only for some uses."""

_EXTRAS = {
    "transformers": ("transformers", "tracing transformer models"),
    "peft": ("peft", "tracing LoRA"),
    "diffusers": ("diffusers", "tracing diffusion models"),
    "s3": ("s3fs", "s3:// storage"),
}


@dataclass(frozen=True)
class Finding:
    subject: str
    state: State
    detail: str


def examine() -> list[Finding]:
    checks: dict[str, Callable[[], tuple[State, str]]] = {
        "home": _home,
        "settings": _settings,
        "GPUs": _gpus,
        "PyTorch": _torch,
        "rehearsal": _rehearsal,
        "scheduler": _scheduler,
        "pool": _pool,
        "containers": _containers,
        "MLflow": _mlflow,
        **{extra: partial(_extra, extra) for extra in _EXTRAS},
    }
    findings = []
    for subject, check in checks.items():
        try:
            findings.append(Finding(subject, *check()))
        except (CumulusError, OSError) as error:
            findings.append(Finding(subject, "broken", str(error)))
    return findings


def _home() -> tuple[State, str]:
    root = Home.locate().create().root
    if not os.access(root, os.W_OK):
        return "broken", f"{root} cannot be written. Set CUMULUS_HOME to a folder that can."
    notice = f" {text}" if (text := standalone_notice(Home.locate())) else ""
    if (free := shutil.disk_usage(root).free) < GIB:
        return "broken", f"{root} has only {format_size(free)} free. `cumulus clean` deletes old jobs.{notice}"
    return "ok", f"{root}, with {format_size(free)} free.{notice}"


def _settings() -> tuple[State, str]:
    settings = Settings.load(Home.locate())
    simulated = f", {len(settings.simulated_gpus)} simulated GPUs" if settings.simulated_gpus else ""
    return "ok", f"{settings.backend} backend{simulated}"


def _gpus() -> tuple[State, str]:
    advice = "Prediction works without one, and CUMULUS_SIMULATED_GPUS=24 lets jobs run on the CPU."
    try:
        survey = survey_gpus()
    except NoDriverError as error:
        return "missing", f"{error} {advice}"
    left_out = " ".join(map(str, survey.left_out))
    if not survey.usable:
        return "missing", f"{left_out or 'The driver shows no GPU.'} {advice}"
    usable = ", ".join(
        f"{gpu.name} ({format_size(gpu.capacity_bytes)}{' of the RAM' * gpu.is_unified}"
        f"{', one job at a time' * is_exclusive(gpu)})"
        for gpu in survey.usable
    )
    return "ok", f"{usable}. {left_out}" if left_out else usable


def _torch() -> tuple[State, str]:
    try:
        version = metadata.version("torch")
    except metadata.PackageNotFoundError:
        return "broken", "It is not installed. Run `pip install torch`."
    if version.endswith("+cpu") and _gpus()[0] == "ok":
        return "broken", f"{version} cannot use this machine's GPUs. Install a CUDA build."
    return "ok", version


def _rehearsal() -> tuple[State, str]:
    from cumulus_predictor.rehearsal.readiness import obstacles

    if found := obstacles():
        return "missing", f"Needed only for `cumulus rehearse`: {' '.join(found)}"
    return "ok", "a CUDA build of PyTorch, a C compiler and namespaces are there"


def _scheduler() -> tuple[State, str]:
    home = Home.locate()
    return "ok", open_backend(home, Settings.load(home)).describe()


def _pool() -> tuple[State, str]:
    from cumulus_scheduler.backends.pool import condor, standing
    from cumulus_scheduler.backends.pool.roles import KINDS, Role

    roles = [role for kind in KINDS if (role := Role(Home.locate(), kind)).is_taken]
    if not shutil.which("condor_version"):
        return "broken" if roles else "missing", f"Needed only for a pool of workstations. {condor.INSTALL}"
    found = {role.kind: standing.describe(role) for role in roles}
    details = "; ".join(f"{kind} {each.name}: {each.detail}" for kind, each in found.items())
    return "ok" if all(each.is_well for each in found.values()) else "broken", details or "HTCondor is installed"


def _containers() -> tuple[State, str]:
    try:
        return "ok", find_runtime(Settings.load(Home.locate()).container_runtime)
    except NoRuntimeError as error:
        return "missing", f"Needed only for worker_image: {error}."


def _mlflow() -> tuple[State, str]:
    home, uri = Home.locate(), os.environ.get("MLFLOW_TRACKING_URI", "")
    behind = {request.stem for request in outbox(home).glob("*")}
    backlog = f"; {len(behind)} runs are still to be shipped, which `cumulus sync` does now" if behind else ""
    if not uri.startswith(("http://", "https://")):
        return "ok", f"{'the store in MLFLOW_TRACKING_URI' if uri else home.mlflow_database}{backlog}"
    parts = urllib.parse.urlsplit(uri)
    address = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path.rstrip('/')}"  # Without a password.
    try:
        urllib.request.urlopen(f"{address}/health", timeout=5).close()
    except urllib.error.HTTPError as error:
        if error.code not in (401, 403):
            return "broken", f"{address} answers {error.code}. Check MLFLOW_TRACKING_URI."
    except OSError as error:
        return "broken", f"{address} does not answer ({error}). Jobs run, and their events wait for it."
    return "ok", f"{address}{backlog}"


def _extra(extra: str) -> tuple[State, str]:
    package, use = _EXTRAS[extra]
    try:
        return "ok", f"{package} {metadata.version(package)}"
    except metadata.PackageNotFoundError:
        return "missing", f"Needed only for {use}: `pip install {package}`."
