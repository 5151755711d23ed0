"""What a job's script logs to MLflow by itself goes to the job's run."""

import os
import shutil
import socket
import subprocess
import sys
import textwrap

import pytest

from cumulus.runs.attempt import Attempt
from cumulus.storage.run_folder import RunFolder
from cumulus.tracking.destination import Destination
from cumulus.tracking.shipper import ship
from cumulus.vram import STARTUP_FOLDER
from mlflow_runs import artifact_text, curve, family, prepare_database, runs

PREAMBLE = """
import os, signal, mlflow
from cumulus.runs.attempt import Attempt
attempt = Attempt.from_environment()
"""


@pytest.fixture
def job(home, tmp_path):
    """Runs one more attempt, with the variables that a supervisor gives it, and ships the job."""
    prepare_database(home)
    folder, work, attempts = RunFolder(home.jobs / "abc123"), tmp_path / "work", []
    work.mkdir()

    def run(source, expect=0, ships=True, **variables):
        attempts.append(Attempt(folder=folder, number=len(attempts) + 1, checkpoint_url=str(folder.checkpoints)))
        Destination.from_environment(variables, name="job").save_once(folder)
        path = f"{STARTUP_FOLDER}{os.pathsep}{os.environ['PYTHONPATH']}"
        environment = {**os.environ, **variables, **attempts[-1].to_environment(), "PYTHONPATH": path}
        argv = [sys.executable, "-c", PREAMBLE + textwrap.dedent(source)]
        result = subprocess.run(argv, cwd=work, env=environment, capture_output=True, text=True, timeout=120)
        assert result.returncode == expect, result.stderr
        assert not list(work.iterdir())
        attempts[-1].events.status("preempted" if expect else "succeeded", "over")
        if ships:
            ship(home, folder)
        return result.stdout

    run.folder = folder
    return run


@pytest.fixture
def server(home, job, tmp_path):
    return f"sqlite:///{shutil.copy(home.mlflow_database, tmp_path / 'team.db')}"


def test_a_script_that_is_killed_and_goes_on_has_one_run_with_each_step_once(home, job):
    source = """
        import time
        mlflow.set_experiment("mine")
        with mlflow.start_run(run_name=f"try {time.time()}") as run:
            mlflow.log_param("rate", 0.1)
            mlflow.log_text(f"attempt {attempt.number}", "notes/last.txt")
            for step in range(4) if attempt.number == 1 else range(2, 6):
                mlflow.log_metric("loss", -step, step, synchronous=False)
            if attempt.number == 1:
                os.kill(os.getpid(), signal.SIGKILL)
            assert mlflow.get_run(run.info.run_id).data.metrics == {"loss": -5}
            model = mlflow.initialize_logged_model("net")
            mlflow.MlflowClient().log_model_artifact(model.model_id, os.__file__)
    """
    job(source, expect=-9)
    job(source)

    client, (run,) = runs(home)
    assert (run.info.run_name, run.info.status, run.data.params) == ("job", "FINISHED", {"rate": "0.1"})
    assert curve(client, run, "loss") == [(step, -step) for step in range(6)]
    assert [file.path for file in client.list_artifacts(run.info.run_id)] == ["net", "notes"]
    assert artifact_text(run, "notes/last.txt") == "attempt 2"


def test_nested_runs_are_children_of_the_jobs_run(home, job):
    job("""
        with mlflow.start_run():
            mlflow.log_param("folds", 2)
            for fold in range(2):
                with mlflow.start_run(run_name=f"fold-{fold}", nested=True):
                    mlflow.log_metric("score", fold)
                    mlflow.log_text(str(fold), "fold.txt")
            mlflow.log_metric("mean", 0.5)
    """)

    _, parent, children = family(home)
    assert (parent.data.params, parent.data.metrics) == ({"folds": "2"}, {"mean": 0.5})
    assert [(run.info.run_name, run.data.metrics, artifact_text(run, "fold.txt")) for run in children] == [
        ("fold-0 abc123.1", {"score": 0}, "0"),
        ("fold-1 abc123.2", {"score": 1}, "1"),
    ]


def test_what_is_logged_before_during_and_after_a_fit_stays_with_that_fit(home, job):
    job("""
        for number in (1, 2):
            mlflow.start_run()
            mlflow.log_param("rate", number)
            if number == 1:
                mlflow.log_metric("baseline", 7)
            fit = attempt.events.of_fit(f"fit-{number}", "Net")
            fit.params({"rate": float(number)})
            for step in range(3):
                mlflow.log_metric("loss", number, step)
                fit.metrics({"loss": number}, step)
            fit.ended("succeeded")
            mlflow.end_run()
            mlflow.log_metric("eval_loss", number)
            mlflow.end_run()
    """)

    client, parent, children = family(home)
    assert not parent.data.metrics
    assert [run.data.metrics for run in children] == [
        {"baseline": 7, "loss": 1, "eval_loss": 1},
        {"loss": 2, "eval_loss": 2},
    ]
    assert [len(curve(client, run, "loss")) for run in children] == [3, 3]
    assert [run.data.params for run in children] == [{"rate": "1"}, {"rate": "2"}]


def test_logging_never_calls_the_jobs_server(job):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        uri = f"http://127.0.0.1:{silent.getsockname()[1]}"
        source = "mlflow.set_experiment('team'); mlflow.log_metric('loss', 1); mlflow.log_text('a', 'a.txt')"
        job(source, ships=False, MLFLOW_TRACKING_URI=uri, MLFLOW_EXPERIMENT_NAME="team")
        silent.setblocking(False)
        with pytest.raises(BlockingIOError):
            silent.accept()
    assert any('"loss": 1.0' in file.read_text() for file in job.folder.events.iterdir())


def test_the_jobs_server_still_answers_questions_and_keeps_models_and_other_experiments(home, job, server, tmp_path):
    client, _ = runs(home, server)
    team, other = (client.create_experiment(name, str(tmp_path / name)) for name in ("team", "other"))
    earlier = client.create_run(team, run_name="earlier").info.run_id
    source = f"""
        assert [run.info.run_id for run in mlflow.search_runs(output_format="list")] == ["{earlier}"]
        with mlflow.start_run():
            mlflow.log_metric("loss", 1)
            mlflow.initialize_logged_model("net")
        with mlflow.start_run(experiment_id="{other}", run_name="apart"):
            mlflow.log_metric("loss", 2)
    """
    job(source, MLFLOW_TRACKING_URI=server, MLFLOW_EXPERIMENT_NAME="team")

    assert {run.info.run_name: (run.info.experiment_id, run.data.metrics) for run in runs(home, server)[1]} == {
        "earlier": (team, {}),
        "job": (team, {"loss": 1}),
        "apart": (other, {"loss": 2}),
    }
    assert [model.name for model in client.search_logged_models([team])] == ["net"]


def test_a_script_that_names_a_store_of_its_own_keeps_it(home, job, server):
    job(f"os.environ['MLFLOW_TRACKING_URI'] = '{server}'; mlflow.log_metric('loss', 1)")

    assert [run.data.metrics for run in runs(home, server)[1]] == [{"loss": 1}]
    assert [run.data.metrics for run in runs(home)[1]] == [{}]


def test_a_compute_node_does_not_open_the_jobs_database(job, tmp_path):
    uri = f"sqlite:///{tmp_path}/shared.db"

    job("mlflow.set_experiment('a'); mlflow.log_metric('b', 1)", ships=False, MLFLOW_TRACKING_URI=uri, SLURM_JOB_ID="7")

    assert not (tmp_path / "shared.db").exists()
