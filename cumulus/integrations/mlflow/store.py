"""The tracking store that a job's script gets. Logging to it waits for no server, and opens no SQLite file."""

import logging
import os
import re
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from mlflow.entities import RunStatus, RunTag
from mlflow.exceptions import MlflowException
from mlflow.store.tracking.file_store import FileStore
from mlflow.utils.async_logging.run_operations import RunOperations
from mlflow.utils.file_utils import local_file_uri_to_path

from cumulus.integrations.mlflow.script_runs import ScriptRun, ScriptRuns
from cumulus.runs.attempt import Attempt
from cumulus.storage.locks import ProcessLock
from cumulus.tracking.destination import Destination
from cumulus.tracking.events import Status
from cumulus.tracking.progress import Shipped

_DEFAULT_EXPERIMENT = "0"
_STAND_IN_EXPERIMENT = "100000000000000001"
"""The id of the job's experiment, whose real one only the server could tell."""
_LIGHTNINGS_EXPERIMENT = "lightning_logs"
_RUN_ID = re.compile(r"[0-9a-f]{32}")
_ENDINGS: dict[str, Status] = {"FINISHED": "succeeded", "FAILED": "failed", "KILLED": "cancelled"}

logger = logging.getLogger("cumulus")


class JobStore:
    """The script's runs are kept in a file store in the job's folder, which answers as MLflow always does.

    What is logged to them also goes to the event log. If the job has a `server`, all else is asked of that: other
    runs, other experiments, and models.
    """

    def __init__(
        self, attempt: Attempt, destination: Destination, folder: Path, server: Callable[[], Any] | None
    ) -> None:
        self._attempt, self._destination, self._folder, self._open_server = attempt, destination, folder, server
        self._experiment = destination.experiment_id or _STAND_IN_EXPERIMENT
        os.environ["MLFLOW_ALLOW_FILE_STORE"] = "true"
        with ProcessLock(folder.with_suffix(".lock")):
            self._files: Any = FileStore(str(folder), str(attempt.folder.artifacts / folder.name))
            if not (folder / self._experiment).exists():
                self._files._create_experiment_with_id(destination.experiment, self._experiment, None, None)
        self._runs = ScriptRuns(attempt, self._files)

    def __getattr__(self, name: str) -> Any:
        if self._open_server is None:
            return getattr(self._files, name)
        if not callable(getattr(FileStore, name, None)):
            return getattr(self._files if hasattr(self._files, name) else self._server, name)
        return partial(self._call, name)

    def get_experiment_by_name(self, experiment_name: str) -> Any:
        if experiment_name in (self._destination.experiment, _LIGHTNINGS_EXPERIMENT):
            return self._files.get_experiment(self._experiment)
        return self._call("get_experiment_by_name", experiment_name)

    def get_experiment(self, experiment_id: str) -> Any:
        return (self._files if experiment_id == self._experiment else self._server).get_experiment(experiment_id)

    def create_run(self, experiment_id: str | None, user_id: str, start_time: int, tags: Any, run_name: Any) -> Any:
        if self._open_server and experiment_id not in (None, _DEFAULT_EXPERIMENT, self._experiment):
            return self._server.create_run(experiment_id, user_id, start_time, tags, run_name)
        given = {tag.key: tag.value for tag in tags}
        run = self._files.create_run(experiment_id, user_id, start_time, tags, run_name)
        self._runs.create(run, run_name or given.get("mlflow.runName"), given)
        return run

    def update_run_info(self, run_id: str, run_status: int, end_time: int | None, run_name: str | None) -> Any:
        info = self._call("update_run_info", run_id, run_status, end_time, run_name)
        if run := self._own_run(run_id):
            run.set_status(_ENDINGS.get(RunStatus.to_string(run_status)))
        return info

    def log_batch(self, run_id: str, metrics: Sequence[Any], params: Sequence[Any], tags: Sequence[RunTag]) -> None:
        self._call("log_batch", run_id, metrics, params, tags)
        if run := self._own_run(run_id):
            run.log(metrics, {param.key: param.value for param in params}, {tag.key: tag.value for tag in tags})

    def log_metric(self, run_id: str, metric: Any) -> None:
        self.log_batch(run_id, [metric], [], [])

    def log_param(self, run_id: str, param: Any) -> None:
        self.log_batch(run_id, [], [param], [])

    def set_tag(self, run_id: str, tag: RunTag) -> None:
        self.log_batch(run_id, [], [], [tag])

    def log_batch_async(self, run_id: str, metrics: Sequence[Any], params: Sequence[Any], tags: Sequence[Any]) -> Any:
        """At once, since a queue would lose its content to a preemption. As with one, a refusal is only reported."""
        if self._own_run(run_id) is None:
            return self._server.log_batch_async(run_id, metrics, params, tags)
        try:
            self.log_batch(run_id, metrics, params, tags)
        except MlflowException as error:
            logger.error("MLflow refused what the script logged: %s", error)
        return RunOperations([])

    def log_metric_async(self, run_id: str, metric: Any) -> Any:
        return self.log_batch_async(run_id, [metric], [], [])

    def log_param_async(self, run_id: str, param: Any) -> Any:
        return self.log_batch_async(run_id, [], [param], [])

    def set_tag_async(self, run_id: str, tag: RunTag) -> Any:
        return self.log_batch_async(run_id, [], [], [tag])

    def shut_down_async_logging(self) -> None:
        if "_server" in vars(self):  # Ending a run calls this, and must not open the server's store.
            self._server.shut_down_async_logging()

    def flush_async_logging(self) -> None:
        if "_server" in vars(self):
            self._server.flush_async_logging()

    def create_logged_model(self, experiment_id: str, *, source_run_id: str | None = None, **details: Any) -> Any:
        run = self._own_run(source_run_id)
        if run and self._open_server:
            source_run_id = Shipped.load(self._attempt.folder).mlflow_run_id
        model = self._call("create_logged_model", experiment_id, source_run_id=source_run_id, **details)
        if run and not self._open_server:
            run.add_folder(Path(local_file_uri_to_path(model.artifact_location)), model.name)
        return model

    @cached_property
    def _server(self) -> Any:
        return self._open_server() if self._open_server else self._files

    def _own_run(self, run_id: object) -> ScriptRun | None:
        """It may be of an earlier attempt, or of another process."""
        if not (isinstance(run_id, str) and _RUN_ID.fullmatch(run_id)):
            return None
        return self._runs.get(run_id) if run_id in self._runs or any(self._folder.glob(f"*/{run_id}")) else None

    def _call(self, name: str, /, *arguments: Any, **options: Any) -> Any:
        if self._open_server is None or self._own_run(arguments[0] if arguments else options.get("run_id")):
            return getattr(self._files, name)(*arguments, **options)
        options = {key: self._for_server(value) for key, value in options.items()}
        return getattr(self._server, name)(*map(self._for_server, arguments), **options)

    def _for_server(self, value: Any) -> Any:
        if isinstance(value, list):
            return list(map(self._for_server, value))
        if not isinstance(value, str) or value != _STAND_IN_EXPERIMENT:
            return value
        found = self._server.get_experiment_by_name(name := self._destination.experiment)
        return found.experiment_id if found else self._server.create_experiment(name, None, [])
