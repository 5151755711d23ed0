"""`config.toml` in CUMULUS_HOME. The variable CUMULUS_<NAME> overrides the setting <name>."""

import os
from dataclasses import dataclass, fields
from typing import Any, Literal, TypeVar, get_origin

from cumulus.errors import InputError
from cumulus.runs.attempt import DEFAULT_GRACE_SECONDS
from cumulus.storage.home import Home
from cumulus.text.documents import toml_document
from cumulus.text.user_files import read_user_text
from cumulus.units import parse_duration, parse_size
from cumulus_scheduler.options import OptionSet, option

S = TypeVar("S", bound="SharedSettings")


@dataclass(frozen=True, kw_only=True)
class SharedSettings(OptionSet):
    """Those that hold on every backend. They go with each job, as its submitter has them."""

    simulated_gpus: list[float] = option([], "Sizes in GiB of pretend GPUs, such as 24,24.", max_length=1024)
    grace_seconds: float = option(DEFAULT_GRACE_SECONDS, "Seconds that a signalled job has to save and exit.", ge=0)
    storage: str | None = option(None, "A folder or fsspec URL for checkpoints and a copy of the artifacts.")
    container_runtime: Literal["podman", "docker", "apptainer", "singularity"] | None = option(
        None, "One of podman, docker, apptainer and singularity; by default the first of them that works."
    )
    container_options: list[str] = option([], "Further flags for the runtime's `run` or `exec`, as a list.")
    gateway_host: str = option("127.0.0.1", "The address that the service gateway listens on.", min_length=1)
    gateway_port: int | None = option(None, "Its port; by default one is picked once and kept.", ge=1, le=65535)
    gateway_url: str | None = option(None, "Its URL behind a proxy, as in https://host/gpu.", pattern=r"^https?://\S+$")
    rehearse: bool = option(False, "Whether jobs are sized by a rehearsal, unless they say otherwise.")
    rehearsal_time_limit: str = option("10m", "The longest that such a rehearsal may take, such as '30m'.")
    code_size_limit: str = option("500Mi", "The most that a job's code snapshot may hold, such as '2Gi'.")

    def check(self) -> None:
        super().check()
        parse_size("code_size_limit", self.code_size_limit)
        parse_duration("rehearsal_time_limit", self.rehearsal_time_limit)
        for size in self.simulated_gpus:
            if not 0 < size <= 2**20:
                raise InputError("simulated_gpus", size, "is not a GPU's size", "Give sizes in GiB, such as 24,24.")

    @classmethod
    def defaults(cls, home: Home) -> dict[str, Any]:
        """Those that depend on what the home holds."""
        return {}

    @classmethod
    def load(cls: type[S], home: Home) -> S:
        values = cls.defaults(home) | _read_file(home)
        for item in fields(cls):
            if text := os.environ.get(variable_for(item.name)):
                values[item.name] = text
            if get_origin(item.type) is list and isinstance(text := values.get(item.name), str | int | float):
                values[item.name] = [part.strip() for part in str(text).split(",") if part.strip()]
        try:
            return cls.validated(values, "setting") if values else cls()
        except InputError as error:
            variable = variable_for(error.name)
            source = variable if os.environ.get(variable) else home.settings
            raise InputError(error.name, error.value, error.problem, f"{error.fix} It is set in {source}.") from None


def variable_for(setting: str) -> str:
    return f"CUMULUS_{setting.upper()}"


def _read_file(home: Home) -> dict[str, Any]:
    if not home.settings.exists():
        return {}
    return toml_document(read_user_text(home.settings), home.settings)
