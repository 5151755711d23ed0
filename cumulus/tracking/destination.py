"""Where in MLflow a run goes. It is fixed when the run is submitted or first started."""

import re
import sys
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from cumulus.storage.files import read_as, write_record
from cumulus.storage.run_folder import RunFolder
from cumulus.tracking.secrets import redacted, secrets_among

FORMAT_VERSION = 2
DEFAULT_EXPERIMENT = "cumulus"
ACCESS_PREFIXES = (
    *("MLFLOW_TRACKING_", "MLFLOW_S3_", "MLFLOW_ALLOW_FILE_STORE", "DATABRICKS_"),
    *("AWS_ACCESS_", "AWS_SECRET_", "AWS_SESSION_", "AWS_PROFILE", "AWS_DEFAULT_REGION"),
    *("AWS_REGION", "AWS_ROLE_", "AWS_WEB_IDENTITY_", "SAGEMAKER_", "AZURE_"),
)
_NAMING_PARAMS = ("job.name", "job.script", "job.workload_type")
"""The run's name and source show the first two anyway, and the third is one of our own words."""
_SINCE_VERSION_2 = ("experiment_id", "run_id", "is_nested")


@dataclass(frozen=True, kw_only=True)
class Destination:
    name: str
    uri: str | None = None
    """None stands for the database in CUMULUS_HOME."""
    experiment: str = DEFAULT_EXPERIMENT
    experiment_id: str | None = None
    """It goes before the name."""
    run_id: str | None = None
    """A run that MLflow has already, to be used instead of a new one."""
    is_nested: bool = False
    """Whether that run is for several like this one, and so is to be the parent."""
    access: dict[str, str] = field(default_factory=dict, repr=False)
    """MLflow's variables for credentials and certificates."""
    secrets: list[str] = field(default_factory=list, repr=False)
    """Text that must not reach MLflow, even if the script prints it."""

    @classmethod
    def from_environment(cls, environment: Mapping[str, str], *, name: str, hide: Iterable[str] = ()) -> "Destination":
        access = {key: value for key, value in environment.items() if key.startswith(ACCESS_PREFIXES)}
        uri = _absolute(access.pop("MLFLOW_TRACKING_URI", ""))
        return cls(
            name=name,
            uri=uri or None,
            experiment=_experiment_name(environment.get("MLFLOW_EXPERIMENT_NAME") or DEFAULT_EXPERIMENT, uri),
            experiment_id=_experiment_id(environment.get("MLFLOW_EXPERIMENT_ID"), uri),
            access=access if uri else {},
            secrets=secrets_among(hide),
        )

    def in_given_run(self, environment: Mapping[str, str], *, is_nested: bool) -> "Destination":
        """For a user's run. Cumulus's own, such as a refit, may inherit MLFLOW_RUN_ID but are not meant by it."""
        run_id = environment.get("MLFLOW_RUN_ID")
        return replace(self, run_id=run_id, is_nested=is_nested) if run_id else self

    @classmethod
    def load(cls, folder: RunFolder) -> "Destination | None":
        return read_as(cls, folder.destination, FORMAT_VERSION)

    def redact(self, text: str) -> str:
        return redacted(text, self.secrets)

    def redact_param(self, name: str, value: str) -> str:
        return value if name in _NAMING_PARAMS else self.redact(value)

    def save_once(self, folder: RunFolder) -> None:
        """Later attempts keep the first one's destination, since half a run is of no use."""
        if not folder.destination.exists():
            record = {name: value for name, value in asdict(self).items() if value or name not in _SINCE_VERSION_2}
            # Version 1 wherever it will do, since a daemon or a job's image may be of an earlier release.
            write_record(
                folder.destination, record, 1 if record.keys().isdisjoint(_SINCE_VERSION_2) else FORMAT_VERSION
            )

    def is_named_by(self, uri: str) -> bool:
        """Whether `uri` is this store as the submitter wrote it, which may have been with a relative path."""
        scheme = _scheme_before_relative_path(uri)
        return uri == self.uri or bool(scheme and (self.uri or "").endswith(f"/{Path(uri.removeprefix(scheme))}"))


def _absolute(uri: str) -> str:
    """The process that ships runs has another working folder than the one that a relative path was meant in."""
    scheme = _scheme_before_relative_path(uri)
    return f"{scheme}{Path(uri.removeprefix(scheme)).absolute()}" if scheme else uri


def _scheme_before_relative_path(uri: str) -> str | None:
    found = re.match(r"(sqlite:///|file:)(?!/)", uri)
    return found[1] if found else None


def _experiment_name(name: str, uri: str) -> str:
    """On Databricks an experiment is a path in the workspace."""
    return f"/Shared/{name}" if uri.startswith("databricks") and not name.startswith("/") else name


def _experiment_id(given: str | None, uri: str) -> str | None:
    """`mlflow.set_experiment` sets the variable too, and without a URI it means the script's database, not ours."""
    set_by_script = getattr(sys.modules.get("mlflow.tracking.fluent"), "_active_experiment_id", None)
    return given if given and (uri or given != set_by_script) else None
