"""Jobs as they are compared in MLflow."""

import re
import socket
import urllib.request
from contextlib import ExitStack, suppress

from playwright.sync_api import expect

from cumulus.tracking.backlog import ship_all
from mlflow_runs import commit_all, curve, family, prepare_database, runs
from waiting import until

MULTIRUN = """
    import hydra, lightning as L, torch
    from lightning.pytorch.loggers import MLFlowLogger
    from lightning_cumulus import CumulusCallback

    class Net(L.LightningModule):
        def __init__(self, optimizer):
            super().__init__()
            self.save_hyperparameters(logger=False)
            self.layer = torch.nn.Linear(1, 1)

        def training_step(self, batch):
            self.log("rate", self.hparams.optimizer.keywords["lr"])
            return self.layer(batch).sum()

        def test_step(self, batch):
            self.log("test/rate", self.hparams.optimizer.keywords["lr"])

        def configure_optimizers(self):
            return self.hparams.optimizer(self.parameters())

    @hydra.main(version_base=None, config_path=".", config_name="config")
    def main(config):
        L.seed_everything(3)
        model, rows = Net(hydra.utils.instantiate(config.optimizer)), torch.utils.data.DataLoader(torch.ones(4, 1))
        logger = MLFlowLogger() if config.optimizer.lr == 0.5 else False
        trainer = L.Trainer(max_epochs=1, log_every_n_steps=1, logger=logger, callbacks=[CumulusCallback()],
                            enable_checkpointing=False, accelerator="cpu")
        trainer.fit(model, rows)
        trainer.test(model, rows)

    main()
    raise ValueError("the export failed")
"""

REPORTING = """
    import os, signal, torch, transformers as T

    class Kill(T.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.global_step == 3 and os.environ["CUMULUS_ATTEMPT"] == "1":
                os.kill(os.getpid(), signal.SIGKILL)

    rows = [dict(input_ids=torch.arange(4), labels=torch.arange(4))] * 4
    model = T.GPT2LMHeadModel(T.GPT2Config(vocab_size=4, n_embd=4, n_layer=1, n_head=1))
    options = dict(max_steps=5, logging_steps=1, learning_rate=0.5, seed=7, use_cpu=True, save_strategy="no")
    T.Trainer(model, T.TrainingArguments(report_to="mlflow", **options), train_dataset=rows, callbacks=[Kill()]).train()
"""


def ship_jobs(cluster):
    prepare_database(cluster.home)
    _, failed = ship_all(cluster.home, [cluster.client.folder(job.job_id) for job in cluster.client.list_jobs()])
    assert not failed


def test_a_hydra_multirun_has_a_child_for_each_fit(cluster):
    cluster.script("optimizer: {_target_: torch.optim.SGD, _partial_: true, lr: 1}", "config.yaml")
    job_id = cluster.run(MULTIRUN, "failed", args=["--multirun", "optimizer.lr=0.5,0.25"], include_patterns=["*.yaml"])
    assert "the export failed" in cluster.output(job_id)
    ship_jobs(cluster)

    client, parent, children = family(cluster.home)
    assert (parent.info.run_name, parent.info.status, parent.data.metrics) == (f"train {job_id}", "FAILED", {})
    for number, (child, rate) in enumerate(zip(children, (0.5, 0.25), strict=True), 1):
        assert (child.info.run_name, child.info.status) == (f"Net {job_id}.{number} optimizer.lr={rate}", "FINISHED")
        assert (child.data.params["optimizer/lr"], child.data.params["seed"]) == (str(rate), "3")
        assert curve(client, child, "rate") == [(step, rate) for step in range(4)]
        assert curve(client, child, "test/rate") == [(4, rate)]


def test_a_trainer_that_reports_to_mlflow_and_is_killed_has_each_step_once_in_the_jobs_run(cluster):
    job_id = cluster.run(REPORTING, attach=False, env={"MODE": "learning"})
    ship_jobs(cluster)

    client, (run,) = runs(cluster.home)
    assert (run.data.tags["cumulus.run_id"], run.data.tags["cumulus.attempts"]) == (job_id, "2")
    assert (run.data.params["learning_rate"], run.data.params["seed"]) == ("0.5", "7")
    assert [step for step, _ in curve(client, run, "learning_rate")] == [1, 2, 3, 4, 5]
    work = cluster.client.folder(job_id).work
    assert not [*work.rglob("*.db"), *work.rglob("mlruns")]


def test_jobs_have_names_that_differ_and_the_commit_that_they_were_submitted_from(cluster, monkeypatch):
    monkeypatch.chdir(cluster.folder)
    script = cluster.script("pass", "training.py")
    commit = commit_all(cluster.folder)
    clean = cluster.client.submit(
        script, args=["--key", "abc", "--note=hunter2"], env={"A": "hunter2", "B": "training"}
    )
    script.write_text("pass  # Changed.")
    sweep = cluster.client.submit(script, sweep={"--lr": ["1", "2"]})
    cluster.finish(clean.job_id)
    again = cluster.client.rerun(clean.job_id)
    ship_jobs(cluster)

    found = {run.info.run_name: run.data.tags for run in runs(cluster.home)[1]}
    assert {name: tags["mlflow.source.git.dirty"] for name, tags in found.items()} == {
        f"training {clean.job_id}": "false",
        f"training {again.job_id}": "false",
        f"training {sweep.job_id}_0 lr=1": "true",
        f"training {sweep.job_id}_1 lr=2": "true",
    }
    assert {(tags["mlflow.source.name"], tags["mlflow.source.git.commit"]) for tags in found.values()} == {
        ("training.py", commit)
    }
    (params,) = [run.data.params for run in runs(cluster.home)[1] if clean.job_id in run.info.run_name]
    assert (params["job.script"], params["job.workload_type"]) == ("training.py", "training")
    assert "hunter2" not in params["job.args"]


def test_the_tasks_of_an_array_are_children_of_the_given_run(cluster):
    prepare_database(cluster.home)
    given = runs(cluster.home)[0].create_run("0").info.run_id
    job_id = cluster.run("pass", array=2, env={"MLFLOW_RUN_ID": given})

    cluster.command("sync")

    _, parent, children = family(cluster.home)
    assert parent.info.run_id == given
    assert [child.info.run_name for child in children] == [f"train {job_id}_0", f"train {job_id}_1"]


def test_the_bare_address_of_the_ui_opens_on_the_training_runs(cluster, tab):
    job_id = cluster.run("pass")
    ship_jobs(cluster)
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"http://127.0.0.1:{(port := free.getsockname()[1])}"

    def answers():
        with suppress(OSError):
            return urllib.request.urlopen(f"{address}/health").read()

    with cluster.start_command("ui", "--port", port), ExitStack() as stack:
        stack.callback(cluster.kill_everything)
        until(answers, "MLflow's UI", timeout=200)
        tab.goto(address)

        expect(tab.get_by_role("link", name=f"train {job_id}")).to_be_visible(timeout=120_000)
        expect(tab).to_have_url(re.compile(r"/runs\?.*workflowType=machine_learning"))
        expect(tab.get_by_text("Evaluation runs")).to_have_count(0)
