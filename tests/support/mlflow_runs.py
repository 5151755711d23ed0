"""Looking at what reached MLflow."""

import shutil
import subprocess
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


def curve(client, run, name):
    return sorted((point.step, point.value) for point in client.get_metric_history(run.info.run_id, name))


def family(home, uri=None):
    """The client, the one run that has no parent, and its children in the order of their numbers."""
    client, found = runs(home, uri)
    (parent,) = [run for run in found if "mlflow.parentRunId" not in run.data.tags]
    children = [run for run in found if run.data.tags.get("mlflow.parentRunId") == parent.info.run_id]
    assert len(found) == 1 + len(children)
    return client, parent, sorted(children, key=lambda run: run.info.run_name.split()[1])


def commit_all(folder):
    """Make `folder` a repository, and return its commit."""
    git = ["git", "-C", folder, "-c", "user.name=Ada", "-c", "user.email=ada@example.org", "-c", "commit.gpgsign=false"]
    for arguments in (["init", "-q"], ["add", "."], ["commit", "-qm", "Begin"]):
        subprocess.run([*git, *arguments], check=True)
    return subprocess.check_output([*git, "rev-parse", "HEAD"], text=True).strip()
