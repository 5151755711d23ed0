"""Looking at what reached MLflow."""

import shutil
import tempfile
from functools import cache
from pathlib import Path

from cumulus.storage.home import Home
from cumulus.tracking import mlflow_store

_scratch = tempfile.TemporaryDirectory()


@cache
def _empty_database():
    home = Home(Path(_scratch.name))
    mlflow_store.open_client(home, None)
    return home.mlflow_database


def prepare_database(home):
    """Building an MLflow database takes seconds, and copying one does not."""
    shutil.copy(_empty_database(), home.create().mlflow_database)


def runs(home, uri=None):
    client = mlflow_store.open_client(home, uri)
    return client, client.search_runs([experiment.experiment_id for experiment in client.search_experiments()])


def artifact_text(run, name):
    return Path(run.info.artifact_uri.removeprefix("file://"), name).read_text()
