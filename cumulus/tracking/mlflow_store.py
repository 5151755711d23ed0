"""Opening MLflow: the database in CUMULUS_HOME, or the server that the user chose."""

import os
import re
import uuid
from collections.abc import Callable
from typing import TYPE_CHECKING

from cumulus.storage.home import Home
from cumulus.storage.locks import ProcessLock
from cumulus.tracking.destination import Destination

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.exceptions import MlflowException

# MLflow reads these as it is imported. Its default retries keep a dead server's caller waiting for minutes.
QUIET_ENVIRONMENT = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
}
_SCHEME_OF_A_STORE = re.compile(r"(file|sqlite|postgresql|mysql|mssql)(\+\w+)?")

is_configured = False
"""Whether this is one of Cumulus's own processes, even if a job has started it."""


def configure() -> None:
    """For Cumulus's own processes only, before they import MLflow. A job's MLflow settings are the user's."""
    global is_configured
    is_configured = True
    os.environ.update(QUIET_ENVIRONMENT)
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", "20")
    os.environ.setdefault("MLFLOW_LOGGING_LEVEL", "WARNING")


def default_uri(home: Home) -> str:
    """The URI of the database in `home`, which is made if need be.

    MLflow builds a new database without a lock, and one that is killed part-way cannot be opened again.
    So it is built under another name.
    """
    database = home.create().mlflow_database
    with ProcessLock(home.shipping / "database.lock"):
        if not database.exists():
            from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore

            for leftover in home.shipping.glob("new-*"):
                leftover.unlink()
            partial = home.shipping / f"new-{uuid.uuid4().hex}.db"
            # A home that its owner made may be open to others, and this and the database hold the jobs' logs.
            home.mlflow_artifacts.mkdir(mode=0o700, exist_ok=True)
            # Through a client, the experiment "Default" would keep its files under today's working folder for good.
            SqlAlchemyStore(_sqlite_uri(str(partial)), home.mlflow_artifacts.as_uri())
            partial.chmod(0o600)
            partial.replace(database)
    return _sqlite_uri(str(database))


def open_client(home: Home, uri: str | None) -> "MlflowClient":
    configure()
    from mlflow import MlflowClient

    return MlflowClient(uri or default_uri(home))


def is_served(uri: str) -> bool:
    """Anything but a database or a folder. Plugins add schemes such as `azureml:` and SageMaker's `arn:`."""
    scheme, colon, _ = uri.partition(":")
    return uri == "databricks" or bool(colon and "/" not in scheme and not _SCHEME_OF_A_STORE.fullmatch(scheme))


def may_open(uri: str | None) -> bool:
    """SQLite is not safe from several machines, so what a Slurm job has for it waits for the login node."""
    return "SLURM_JOB_ID" not in os.environ or not (uri or "sqlite:").startswith("sqlite:")


def is_missing(error: "MlflowException") -> bool:
    """Whether the store has answered that an id is none of its own."""
    return error.error_code in ("RESOURCE_DOES_NOT_EXIST", "INVALID_PARAMETER_VALUE")


def destination_experiment(
    client: "MlflowClient", home: Home, destination: Destination, warn: Callable[[str], None]
) -> str:
    from mlflow.exceptions import MlflowException

    if (given := destination.experiment_id) is not None:
        try:
            if client.get_experiment(given).lifecycle_stage != "deleted":
                return given
        except MlflowException as error:
            if not is_missing(error):
                raise
        name = destination.experiment
        warn(
            f"MLFLOW_EXPERIMENT_ID {given!r} is no experiment of this MLflow, so {name!r} is used. Correct or unset it."
        )
    return experiment_id(client, home, destination.experiment)


def experiment_id(client: "MlflowClient", home: Home, name: str) -> str:
    experiment = client.get_experiment_by_name(name)
    if experiment is None:
        # With no server to hold artifacts, MLflow would put them under the working folder.
        location = None if is_served(client.tracking_uri) else home.mlflow_artifacts.as_uri()
        return str(client.create_experiment(name, location, {"mlflow.experimentKind": "custom_model_development"}))
    if experiment.lifecycle_stage == "deleted":
        client.restore_experiment(experiment.experiment_id)  # Its name stays taken, so there is no other way in.
    return str(experiment.experiment_id)


def _sqlite_uri(path: str) -> str:
    return "sqlite:///" + path.replace("%", "%25").replace("?", "%3F")
