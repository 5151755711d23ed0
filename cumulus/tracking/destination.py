"""Where in MLflow a run goes. It is fixed when the run is submitted or first started."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path

from cumulus.files import read_record, write_record
from cumulus.run_folder import RunFolder

FORMAT_VERSION = 1
DEFAULT_EXPERIMENT = "cumulus"
ACCESS_PREFIXES = ("MLFLOW_TRACKING_", "MLFLOW_S3_", "MLFLOW_ALLOW_FILE_STORE")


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
    def from_environment(
        cls, environment: Mapping[str, str], *, name: str, secrets: list[str] | None = None
    ) -> "Destination":
        access = {key: value for key, value in environment.items() if key.startswith(ACCESS_PREFIXES)}
        return cls(
            name=name,
            uri=_absolute(access.pop("MLFLOW_TRACKING_URI", "")) or None,
            experiment=environment.get("MLFLOW_EXPERIMENT_NAME") or DEFAULT_EXPERIMENT,
            access=access,
            secrets=secrets or [],
        )

    @classmethod
    def load(cls, folder: RunFolder) -> "Destination | None":
        record = read_record(folder.destination, FORMAT_VERSION)
        return None if record is None else cls(**record)

    def save_once(self, folder: RunFolder) -> None:
        """Later attempts keep the first one's destination, since half a run is of no use."""
        if not folder.destination.exists():
            write_record(folder.destination, asdict(self), FORMAT_VERSION)


def _absolute(uri: str) -> str:
    """The process that ships runs has another working folder than the one that a relative path was meant in."""
    for scheme in ("sqlite:///", "file:"):
        if uri.startswith(scheme) and not uri.startswith(f"{scheme}/"):
            return f"{scheme}{Path(uri.removeprefix(scheme)).absolute()}"
    return uri
