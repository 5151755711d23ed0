"""The backends by name, and all options and settings with theirs."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from pkgutil import resolve_name
from typing import Any

from cumulus.errors import InputError, suggest
from cumulus.storage.home import Home
from cumulus_scheduler.backends.interface import Backend, Feature
from cumulus_scheduler.backends.pool.options import PoolSettings
from cumulus_scheduler.backends.pool.roles import Role
from cumulus_scheduler.backends.slurm.options import SlurmOptions, SlurmSettings
from cumulus_scheduler.jobs.spec import JobSpec
from cumulus_scheduler.options import option

# Imported only when chosen.
BACKENDS = {
    "local": "cumulus_scheduler.backends.local.backend:LocalBackend",
    "slurm": "cumulus_scheduler.backends.slurm.backend:SlurmBackend",
    "pool": "cumulus_scheduler.backends.pool.backend:PoolBackend",
}

logger = logging.getLogger("cumulus")


@dataclass(frozen=True, kw_only=True)
class JobOptions(SlurmOptions, JobSpec):
    """All that `submit` takes, so that one job file serves every backend."""


@dataclass(frozen=True, kw_only=True)
class Settings(SlurmSettings, PoolSettings):
    backend: str = option("local", f"Where jobs run: {', '.join(BACKENDS)}. A pool's member has the last by default.")

    @classmethod
    def defaults(cls, home: Home) -> dict[str, Any]:
        return {"backend": "pool"} if Role(home, "member").is_taken else {}

    def check(self) -> None:
        super().check()
        if self.backend not in BACKENDS:
            raise InputError("backend", self.backend, "is unknown", suggest(self.backend, BACKENDS))


def open_backend(home: Home, settings: Settings) -> Backend:
    backend: Backend = resolve_name(BACKENDS[settings.backend])(home, settings)
    return backend


def admit(given: JobOptions, backend: Backend) -> tuple[JobSpec, dict[str, Any]]:
    """The spec and the backend's own options. What it cannot do is refused, and others' options are passed over."""
    spec, own = JobSpec.among(vars(given)), vars(backend.options.among(vars(given)))
    if spec.num_nodes > 1:
        _require(backend, "several nodes", "num_nodes", spec.num_nodes)
    if spec.service_port is not None:
        _require(backend, "services", "service_port", spec.service_port)
    unset = vars(JobOptions())
    if foreign := [
        name for name, value in vars(given).items() if value != unset[name] and name not in vars(spec) | own
    ]:
        name, other = _first(lambda kind: foreign[0] in vars(kind.options()))
        fix = f"For {other.title}, set CUMULUS_BACKEND={name}."
        logger.warning("Passing over %s: the backend is %s. %s", ", ".join(foreign), backend.title, fix)
    return spec, own


def _require(backend: Backend, feature: Feature, option: str, value: object) -> None:
    if feature not in backend.supports:
        name, other = _first(lambda kind: feature in kind.supports)
        fix = f"{feature.capitalize()} need {other.title}: set CUMULUS_BACKEND={name}."
        raise InputError(option, value, f"is not possible on {backend.title}", fix)


def _first(condition: Callable[[type[Backend]], bool]) -> tuple[str, type[Backend]]:
    return next((name, kind) for name, path in BACKENDS.items() if condition(kind := resolve_name(path)))
