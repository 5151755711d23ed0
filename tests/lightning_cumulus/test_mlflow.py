"""One MLflow run across restarts, whatever the server does."""

import socket
import threading

import pytest
import toy
from lightning.pytorch.loggers import CSVLogger, MLFlowLogger

import mlflow_runs
from cumulus.storage.run_folder import RunFolder
from cumulus.tracking import mlflow_store
from cumulus.tracking.shipper import ship
from mlflow_runs import curve
from waiting import until

LOGGED = {"trainer": {"log_every_n_steps": 1}}


class Tested(toy.Model):
    __test__ = False

    def test_step(self, batch, batch_idx):
        self.log("test_width", float(self.hparams.width))


def ship_standalone_runs(home):
    for events in home.runs.glob("*/events"):
        ship(home, RunFolder(events.parent))


def validation_losses(runs):
    return [(6 * line[1] + 5, line[2]) for line in runs.trace() if line[0] == "validation"]


def test_a_standalone_run_is_one_mlflow_run_with_each_logged_value_once(runs, home):
    mlflow_runs.prepare_database(home)
    for place in ("train 0 3", "validation 1 1"):
        assert runs.here(LOGGED, stop_at=place) == 75
    assert runs.here(LOGGED) == 0
    (folder,) = home.runs.glob("*/events")
    assert ship(home, RunFolder(folder.parent))

    client, (run,) = mlflow_runs.runs(home)
    assert (run.info.status, run.data.tags["cumulus.attempts"], run.data.params["width"]) == ("FINISHED", "3", "16")
    assert [step for step, _ in curve(client, run, "loss_step")] == list(range(18))
    assert curve(client, run, "val_loss") == validation_losses(runs)
    assert runs.saved_steps()[0] == 4
    assert runs.events("note")[0].fields["message"] == "resumed at epoch 0, batch 4 (step 4)"


def test_metrics_reach_the_event_log_while_the_fit_goes_on(runs, monkeypatch):
    monkeypatch.setattr("lightning_cumulus.tracking._FLUSH_SECONDS", 0)
    seen = []

    def look(module):
        seen.append(sum("val_loss" in event.fields["values"] for event in runs.events("metrics")))

    monkeypatch.setattr(toy.Model, "on_validation_start", look)
    assert runs.here({"trainer": {"num_sanity_val_steps": 0}}) == 0
    assert seen == [0, 1, 2]


def test_a_silent_server_holds_up_no_run_and_loses_no_event(runs):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        uri = f"http://127.0.0.1:{silent.getsockname()[1]}"
        assert runs.here(LOGGED, stop_at="train 1 1", MLFLOW_TRACKING_URI=uri) == 75
        assert runs.here(LOGGED, MLFLOW_TRACKING_URI=uri) == 0
        silent.setblocking(False)
        with pytest.raises(BlockingIOError):  # Only the shipping process ever calls it.
            silent.accept()
    steps = [event.fields["step"] for event in runs.events("metrics") if "loss_step" in event.fields["values"]]
    assert steps == list(range(18))


def test_the_scripts_own_logger_goes_on_in_its_run(runs, home):
    mlflow_runs.prepare_database(home)
    uri = mlflow_store.default_uri(home)

    def config():
        return {"trainer": {"log_every_n_steps": 1, "logger": MLFlowLogger("mine", tracking_uri=uri)}}

    assert runs.here(config(), stop_at="train 1 1") == 75
    assert [run.info.status for run in mlflow_runs.runs(home)[1]] == ["KILLED"]
    assert runs.here(config()) == 0
    client, (run,) = mlflow_runs.runs(home)
    assert run.info.status == "FINISHED"
    assert [step for step, _ in curve(client, run, "loss_step")] == list(range(18))


def test_the_scripts_own_logger_repeats_no_step_that_a_crash_made_the_fit_redo(runs, home):
    mlflow_runs.prepare_database(home)

    def config():
        own = MLFlowLogger("mine", tracking_uri=mlflow_store.default_uri(home), prefix="a")
        return {"cumulus": {"every_n_steps": 5}, "trainer": {"log_every_n_steps": 1, "logger": own}}

    with pytest.raises(RuntimeError, match="a bug"):
        runs.here(config(), stop_at="train 1 3", SIGNAL="raise")
    assert runs.here(config()) == 0

    assert len(runs.batches()) > 18
    client, (run,) = mlflow_runs.runs(home)
    assert [step for step, _ in curve(client, run, "a-loss_step")] == list(range(18))


def test_the_run_in_mlflow_run_id_gets_the_fit(runs, home):
    mlflow_runs.prepare_database(home)
    given = mlflow_store.open_client(home, None).create_run("0", run_name="launched").info.run_id

    assert runs.here(LOGGED, MLFLOW_RUN_ID=given) == 0
    ship_standalone_runs(home)

    client, (run,) = mlflow_runs.runs(home)
    assert (run.info.run_id, run.info.run_name, run.info.status) == (given, "launched", "FINISHED")
    assert len(curve(client, run, "loss_step")) == 18


def test_each_fit_has_its_name_its_seed_and_the_results_of_its_test(runs, home):
    mlflow_runs.prepare_database(home)

    def script():
        models = {}
        for seed, width in ((1, 4), (2, 8)):
            toy.pl.seed_everything(seed)
            models[width] = Tested(width=width)
            toy.make_trainer({"trainer": {"max_epochs": 1}}).fit(models[width], toy.Data({}))
        for model in (models[8], Tested(width=4), Tested(width=5)):
            toy.make_trainer({}).test(model, toy.make_loader({}, 4, train=False), verbose=False)

    assert runs.execute(script, arguments=["--lr", "0.1", "--api-key", "hunter2"]) == 0
    ship_standalone_runs(home)

    client, found = mlflow_runs.runs(home)
    assert {run.data.params["seed"]: curve(client, run, "test_width") for run in found} == {
        "1": [(0, 4)],
        "2": [(0, 8)],
    }
    for run in found:
        assert run.info.run_name == f"toy {run.data.tags['cumulus.run_id'][:8]} lr=0.1"
        assert run.data.tags["mlflow.source.name"] == toy.__file__


def test_a_logger_that_hangs_or_fails_does_not_change_the_exit(runs, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("lightning_cumulus.tracking._SECONDS_FOR_LOGGERS", 0.1)
    answer, answered = threading.Event(), []

    class Hanging(CSVLogger):
        def finalize(self, status):
            answered.append(answer.wait(60))

    class Failing(CSVLogger):
        def finalize(self, status):
            raise ConnectionError("no server")

    config = {"trainer": {"logger": [Hanging(tmp_path, "hanging"), Failing(tmp_path, "failing")]}}
    assert runs.here(config, stop_at="train 0 1") == 75
    assert not answered
    answer.set()
    until(lambda: "Failing could not be closed: no server" in caplog.text)
