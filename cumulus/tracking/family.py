"""Finding or making the MLflow runs of one run folder: its own, and a child for each fit if it has several."""

import getpass
import logging
from collections.abc import Mapping
from contextlib import suppress

from mlflow import MlflowClient
from mlflow.entities import Run, RunTag, ViewType
from mlflow.exceptions import MlflowException

from cumulus.storage.home import Home
from cumulus.storage.run_folder import RunFolder
from cumulus.tracking.destination import Destination
from cumulus.tracking.events import read_events
from cumulus.tracking.mlflow_run import digest, milliseconds, storable
from cumulus.tracking.mlflow_store import destination_experiment, is_missing
from cumulus.tracking.naming import run_name, short_id
from cumulus.tracking.progress import take_new_mark
from cumulus.tracking.source import SOURCE_PREFIX

RUN_TAG = "cumulus.run_id"
FITS_TAG = "cumulus.fits"
_PARENT_TAG = "mlflow.parentRunId"
_LONGEST_NAME = 250

logger = logging.getLogger("cumulus")


class Family:
    """Each is looked for first, by `RUN_TAG`: we may have been killed after making it, or begun on another machine."""

    def __init__(self, client: MlflowClient, home: Home, folder: RunFolder, destination: Destination) -> None:
        self._client, self._home, self._folder, self._destination = client, home, folder, destination
        self.warnings: list[str] = []

    def own_run(self) -> Run:
        destination, own_id = self._destination, self._folder.run_id
        given = self._given_run()
        # A given run that holds another's curves becomes the parent.
        if given and not destination.is_nested and given.data.tags.get(RUN_TAG, own_id) == own_id:
            self._client.set_tag(given.info.run_id, RUN_TAG, own_id)
            return given
        if given:
            experiment = given.info.experiment_id
        else:
            experiment = destination_experiment(self._client, self._home, destination, self._warn)
        found = None if take_new_mark(self._folder) else self._search(experiment, own_id)
        return found or self._create_own(experiment, {_PARENT_TAG: given.info.run_id} if given else {})

    def child(self, parent: Run, fit: list[str], number: int, start_ms: int) -> Run:
        experiment, tag = parent.info.experiment_id, self._tag_of(fit)
        inherited = {key: value for key, value in parent.data.tags.items() if key.startswith(SOURCE_PREFIX)}
        tags = {**inherited, RUN_TAG: tag, _PARENT_TAG: parent.info.run_id, **_user_tag()}
        found = self._search(experiment, tag, ViewType.ALL)
        return found or self._client.create_run(experiment, start_ms, tags, self._name_of(fit, number))

    def parent_for(self, run: Run, fit: list[str]) -> Run:
        """Make `run` the child for its one fit so far, under a new parent. MLflow cannot move or delete curves."""
        run_id, experiment = run.info.run_id, run.info.experiment_id
        self._client.set_tag(run_id, RUN_TAG, self._tag_of(fit))
        above = {key: value for key, value in run.data.tags.items() if key == _PARENT_TAG}
        parent = self._search(experiment, self._folder.run_id) or self._create_own(experiment, {**above, FITS_TAG: "1"})
        self._client.log_batch(run_id, tags=[RunTag(_PARENT_TAG, parent.info.run_id)])
        self._client.update_run(run_id, name=self._name_of(fit, 1))
        for key in run.data.tags.keys() & {"cumulus.status", "cumulus.reason", "cumulus.attempts"}:
            self._client.delete_tag(run_id, key)
        return parent

    def _given_run(self) -> Run | None:
        if (run_id := self._destination.run_id) is None:
            return None
        try:
            return self._client.get_run(run_id)
        except MlflowException as error:
            if not is_missing(error):
                raise
        self._warn(f"MLFLOW_RUN_ID {run_id!r} is no run of this MLflow, so a new one was made. Correct or unset it.")
        return None

    def _create_own(self, experiment: str, tags: Mapping[str, str]) -> Run:
        first = next(read_events(self._folder), None)
        tags = {RUN_TAG: self._folder.run_id, **_user_tag(), **tags}
        name = storable(self._destination.name)[:_LONGEST_NAME]
        return self._client.create_run(experiment, milliseconds(first) if first else None, tags, name)

    def _search(self, experiment: str, tag: str, view: int = ViewType.ACTIVE_ONLY) -> Run | None:
        found = self._client.search_runs([experiment], f"tags.`{RUN_TAG}` = '{tag}'", view, max_results=1)
        return found[0] if found else None

    def _tag_of(self, fit: list[str]) -> str:
        return f"{self._folder.run_id}/{digest(fit[0])}"

    def _name_of(self, fit: list[str], number: int) -> str:
        _, title, settings = fit
        name = run_name(title, f"{short_id(self._folder.run_id)}.{number}", self._destination.redact(settings))
        return storable(name)[:_LONGEST_NAME]

    def _warn(self, message: str) -> None:
        logger.warning("%s: %s", self._folder.run_id, message)
        self.warnings.append(message)


def _user_tag() -> dict[str, str]:
    with suppress(KeyError, OSError):  # In a container, the user may have no name.
        return {"mlflow.user": getpass.getuser()}
    return {}
