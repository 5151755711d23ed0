"""Putting `JobStore` in the place of the stores that a job's script would open without having chosen one."""

import sys
from functools import cache, wraps
from typing import Any

from cumulus.runs.attempt import Attempt
from cumulus.tracking import mlflow_store
from cumulus.tracking.destination import Destination

_LIGHTNINGS_DEFAULT = "file:./mlruns"


def lead_into_job() -> None:
    """Runs while MLflow is being imported, before its other modules take these two functions from their home."""
    if (attempt := Attempt.from_environment()) is None or (destination := Destination.load(attempt.folder)) is None:
        return
    stores: Any = sys.modules["mlflow.tracking._tracking_service.utils"]
    get_uri, get_store = stores.get_tracking_uri, stores._get_store
    # A path and not a `file:` URI, for which Lightning would put its checkpoints there.
    folder = attempt.folder.path / "mlflow"

    @cache
    def job_store(server_uri: str | None) -> Any:
        from cumulus.integrations.mlflow.store import JobStore

        return JobStore(attempt, destination, folder, (lambda: get_store(server_uri)) if server_uri else None)

    @wraps(get_uri)
    def get_tracking_uri() -> str:
        return str(get_uri() if stores.is_tracking_uri_set() else folder)

    @wraps(get_store)
    def open_store(store_uri: str | None = None, artifact_uri: str | None = None) -> Any:
        uri = str(store_uri or get_tracking_uri())
        is_jobs = destination.is_named_by(uri) if destination.uri else uri == _LIGHTNINGS_DEFAULT
        if mlflow_store.is_configured or not (is_jobs or uri == str(folder)):
            return get_store(store_uri, artifact_uri)
        return job_store(destination.uri if mlflow_store.may_open(destination.uri) else None)

    stores.get_tracking_uri, stores._get_store = get_tracking_uri, open_store
