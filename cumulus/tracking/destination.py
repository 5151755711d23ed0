"""Where in MLflow a run goes. It is fixed when the run is submitted or first started."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path

from cumulus.storage.files import read_as, write_record
from cumulus.storage.run_folder import RunFolder

FORMAT_VERSION = 1
DEFAULT_EXPERIMENT = "cumulus"
ACCESS_PREFIXES = (
    *("MLFLOW_TRACKING_", "MLFLOW_S3_", "MLFLOW_ALLOW_FILE_STORE", "DATABRICKS_"),
    *("AWS_ACCESS_", "AWS_SECRET_", "AWS_SESSION_", "AWS_PROFILE", "AWS_DEFAULT_REGION"),
)

# Blanking every "1", "INFO" or "0.001" would ruin a log and protect nothing.
_SHORTEST_SECRET = 6
_PASSWORD_IN_URL = re.compile(r"(://[^\s/:@]*:)[^\s/@]+(?=@)")
_DECIMAL = re.compile(r"-?\d{0,4}(\.\d+|(\.\d*)?e-?\d+)", re.IGNORECASE)


@dataclass(frozen=True, kw_only=True)
class Destination:
    name: str
    uri: str | None = None
    """None stands for the database in CUMULUS_HOME."""
    experiment: str = DEFAULT_EXPERIMENT
    access: dict[str, str] = field(default_factory=dict, repr=False)
    """MLflow's variables for credentials and certificates."""
    secrets: list[str] = field(default_factory=list, repr=False)
    """Text that must not reach MLflow, even if the script prints it."""

    @classmethod
    def from_environment(cls, environment: Mapping[str, str], *, name: str, hide: Iterable[str] = ()) -> "Destination":
        lines = {line for value in hide for line in value.splitlines()}
        secrets = [line for line in lines if len(line) >= _SHORTEST_SECRET and not _DECIMAL.fullmatch(line)]
        access = {key: value for key, value in environment.items() if key.startswith(ACCESS_PREFIXES)}
        uri = _absolute(access.pop("MLFLOW_TRACKING_URI", ""))
        return cls(
            name=name,
            uri=uri or None,
            experiment=environment.get("MLFLOW_EXPERIMENT_NAME") or DEFAULT_EXPERIMENT,
            access=access if uri else {},
            secrets=sorted(secrets, key=len, reverse=True),
        )

    @classmethod
    def load(cls, folder: RunFolder) -> "Destination | None":
        return read_as(cls, folder.destination, FORMAT_VERSION)

    def redact(self, text: str) -> str:
        for secret in self.secrets:
            text = text.replace(secret, "[hidden]")
        return hide_passwords(text)

    def save_once(self, folder: RunFolder) -> None:
        """Later attempts keep the first one's destination, since half a run is of no use."""
        if not folder.destination.exists():
            write_record(folder.destination, asdict(self), FORMAT_VERSION)


def hide_passwords(text: str) -> str:
    return _PASSWORD_IN_URL.sub(r"\1[hidden]", text)


def _absolute(uri: str) -> str:
    """The process that ships runs has another working folder than the one that a relative path was meant in."""
    for scheme in ("sqlite:///", "file:"):
        if uri.startswith(scheme) and not uri.startswith(f"{scheme}/"):
            return f"{scheme}{Path(uri.removeprefix(scheme)).absolute()}"
    return uri
