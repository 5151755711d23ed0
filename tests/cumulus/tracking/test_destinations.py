"""Which run, experiment and server a run goes to."""

import pytest
from mlflow.exceptions import MlflowException
from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore
from mlflow.tracking._tracking_service.utils import _tracking_store_registry

from cumulus.storage.run_folder import RunFolder
from cumulus.tracking import mlflow_store
from cumulus.tracking.destination import Destination
from cumulus.tracking.events import EventLog
from cumulus.tracking.naming import settings_in
from cumulus.tracking.shipper import ship
from mlflow_runs import family, prepare_database, runs


@pytest.fixture
def client(home):
    prepare_database(home)
    return mlflow_store.open_client(home, None)


def send(home, run_id="abc123", *, hide=(), values=None, **environment):
    folder = RunFolder(home.runs / run_id)
    destination = Destination.from_environment(environment, name=f"training {run_id}", hide=hide)
    destination.in_given_run(environment, is_nested=False).save_once(folder)
    EventLog(folder).metrics({"training_loss": 1})
    EventLog(folder).params(values or {})
    ship(home, folder)


def test_the_experiment_id_goes_before_the_name(home, client):
    given = client.create_experiment("given")

    send(home, MLFLOW_EXPERIMENT_ID=given, MLFLOW_EXPERIMENT_NAME="other")

    assert [run.info.experiment_id for run in runs(home)[1]] == [given]


@pytest.mark.parametrize("variable", ["MLFLOW_RUN_ID", "MLFLOW_EXPERIMENT_ID"])
@pytest.mark.parametrize("value", ["77", "no such id"])
def test_an_id_that_mlflow_does_not_know_loses_no_run_and_is_reported(home, client, variable, value):
    send(home, **{variable: value})

    _, (run,) = runs(home)
    assert client.get_experiment(run.info.experiment_id).name == "cumulus"
    assert f"{variable} {value!r} is no" in run.data.tags["mlflow.note.content"]


def test_a_second_run_with_the_same_given_id_becomes_a_child(home, client):
    given = client.create_run("0").info.run_id

    for run_id in ("first", "second"):
        send(home, run_id, MLFLOW_RUN_ID=given)

    _, parent, (child,) = family(home)
    assert (parent.info.run_id, child.info.run_name) == (given, "training second")
    assert len(client.get_metric_history(given, "training_loss")) == 1


def test_the_files_of_a_run_in_mlflows_default_experiment_stay_in_the_home(home, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    send(home, MLFLOW_EXPERIMENT_NAME="Default")

    _, (run,) = runs(home)
    assert run.info.experiment_id == "0"
    assert run.info.artifact_uri.startswith(f"{home.mlflow_artifacts.as_uri()}/")
    assert home.mlflow_artifacts.stat().st_mode & 0o777 == 0o700


def test_a_secret_is_hidden_in_values_and_never_in_names(home, client):
    send(home, hide=["training"], values={"training_mode": "training"})

    _, (run,) = runs(home)
    assert (run.data.metrics, run.data.params) == ({"training_loss": 1}, {"training_mode": "[hidden]"})
    assert run.info.run_name == "training abc123"


def test_a_name_shows_short_settings_and_no_secret():
    arguments = "fit --lr 0.1 --fast --size=8 +model.depth=2 --hf-token abc data=/a/b api_key=abc max_tokens=5"

    assert settings_in(arguments.split()) == "lr=0.1 size=8 model.depth=2 max_tokens=5"


@pytest.mark.parametrize(
    ("uri", "experiment"),
    [
        ("azureml://region.example/mlflow/v1.0/workspaces/mine", "cumulus"),
        ("arn:aws:sagemaker:us-east-1:000000000000:mlflow-tracking-server/mine", "cumulus"),
        ("databricks://mine", "/Shared/cumulus"),
    ],
)
def test_a_hosted_server_keeps_the_artifacts_itself(home, client, tmp_path, monkeypatch, uri, experiment):
    class Hosted(SqlAlchemyStore):
        """Registered as the vendors' plugins register theirs."""

        def create_experiment(self, name, artifact_location=None, tags=None):
            if uri.startswith("databricks") and not name.startswith("/"):
                raise MlflowException("An experiment name must be an absolute path")
            return super().create_experiment(name, artifact_location, tags)

    hosted = Hosted(mlflow_store.default_uri(home), str(tmp_path / "hosted"))
    monkeypatch.setitem(_tracking_store_registry._registry, uri.partition(":")[0], lambda **_: hosted)

    send(home, MLFLOW_TRACKING_URI=uri)

    _, (run,) = runs(home)
    assert client.get_experiment(run.info.experiment_id).name == experiment
    assert run.info.artifact_uri.startswith(str(tmp_path / "hosted"))


def test_a_database_or_a_folder_is_no_server():
    assert not any(map(mlflow_store.is_served, ["", "runs", "/a:b", "file:/a", "sqlite:///a", "mysql+pymysql://a/b"]))
