"""In a preemptible job, a script that has no callback is looked after all the same."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch
import toy
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.tuner import Tuner

from cumulus.runs.attempt import Attempt
from cumulus.storage.run_folder import RunFolder
from cumulus.tracking.events import read_events
from cumulus.vram import STARTUP_FOLDER
from lightning_cumulus import CumulusCallback

SHORT = {"trainer": {"max_epochs": 1}}
EPOCH = [(0, batch) for batch in range(6)]
PLAIN = """
    import os, pickle, signal, sys, torch
    import {package} as pl

    class Net(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(1, 1)
        def training_step(self, batch):
            print("step", self.global_step, flush=True)
            if self.global_step == 1 and os.environ["CUMULUS_ATTEMPT"] == "1":
                os.kill(os.getpid(), signal.SIGTERM)
            return self.layer(batch).sum()
        def on_save_checkpoint(self, checkpoint):
            checkpoint["own callbacks"] = pickle.dumps(self.trainer.callbacks)
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    if __name__ == "__main__":
        options = dict(logger=False, enable_progress_bar=False, enable_model_summary=False, **{options})
        pl.Trainer(max_epochs=1, accelerator="cpu", **options).fit(Net(), torch.utils.data.DataLoader(torch.ones(4, 1)))
"""


class Job:
    def __init__(self, folder):
        self.folder, self.store, self.attempts = RunFolder(folder / "job"), folder / "store", 0

    def next_attempt(self):
        self.attempts += 1
        attempt = Attempt(folder=self.folder, number=self.attempts, checkpoint_url=str(self.store))
        return {**attempt.to_environment(), "CUMULUS_ATTACH": "1"}

    @property
    def timeline(self):
        return "\n".join(str(event.fields.get("message")) for event in read_events(self.folder))


@pytest.fixture
def job(tmp_path):
    return Job(tmp_path)


def run_plain(folder, job, package, expect, **options):
    """In a new interpreter, which finds Cumulus as a job's does."""
    (folder / "plain.py").write_text(textwrap.dedent(PLAIN.format(package=package, options=options)))
    path = os.pathsep.join([str(STARTUP_FOLDER), str(folder), os.environ["PYTHONPATH"]])
    environment = {**os.environ, **job.next_attempt(), "PYTHONPATH": path, "GLOO_SOCKET_IFNAME": "lo"}
    result = subprocess.run([sys.executable, "plain.py"], cwd=folder, env=environment, capture_output=True, text=True)
    assert result.returncode == expect, result.stderr
    return [int(line.split()[1]) for line in result.stdout.splitlines() if line.startswith("step")]


def test_a_script_with_the_standalone_package_alone_resumes_and_its_checkpoints_know_nothing_of_it(job, tmp_path):
    (tmp_path / "lightning.py").write_text("raise SystemExit('This is not Lightning.')")
    assert run_plain(tmp_path, job, "pytorch_lightning", 75) == [0, 1]
    assert run_plain(tmp_path, job, "pytorch_lightning", 0) == [2, 3]
    assert job.timeline.count("attached to Lightning's Trainer") == 2
    (own,) = tmp_path.glob("checkpoints/*.ckpt")
    assert b"umulus" not in own.read_bytes().replace(os.fsencode(tmp_path), b"")


def test_a_submitted_script_is_attached_to_unless_that_is_turned_off_or_nothing_can_evict_it(cluster):
    cluster.script(PLAIN.format(package="lightning", options={}))

    def submitted(*flags):
        job_id = cluster.json("submit", *flags, "train.py")["job_id"]
        cluster.client.wait_for_completion(job_id, 240)
        steps = [int(line.split()[1]) for line in cluster.output(job_id).splitlines() if line.startswith("step")]
        return steps, "attached to Lightning's Trainer" in cluster.command("status", job_id).stdout

    assert submitted() == ([0, 1, 2, 3], True)
    # Lightning's own handler has the signal, and the script ends there.
    assert submitted("--no-attach") == submitted("--no-preemptible") == ([0, 1], False)


def test_spawned_ranks_are_attached_to(job, tmp_path):
    assert run_plain(tmp_path, job, "lightning", 75, strategy="ddp_spawn", devices=1) == [0, 1]
    assert run_plain(tmp_path, job, "lightning", 0) == [2, 3]


def test_an_import_that_fails_leaves_the_job_as_it_was(job, tmp_path):
    (tmp_path / "lightning_cumulus.py").write_text("import a_missing_package")
    job.next_attempt()
    assert run_plain(tmp_path, job, "lightning", 0) == [0, 1, 2, 3]
    assert "could not attach" in job.timeline
    assert "a_missing_package" in job.timeline


def test_an_attached_fit_resumes_exactly_and_nothing_attaches_outside_a_job(runs, job):
    config = {"callbacks": ["best"], "workers": 1}
    assert runs.here(config, "outside", stock=True, CUMULUS_ATTACH=1) == 0
    assert runs.stores() == []
    for stale in runs.folder.glob("checkpoints/*"):
        stale.unlink()
    assert runs.here(config, stock=True, stop_at="train 1 2", **job.next_attempt()) == 75
    assert runs.here(config, stock=True, **job.next_attempt()) == 0
    assert runs.trace() == runs.trace("outside")


def test_a_module_that_brings_the_callback_gets_no_second(runs, job, monkeypatch):
    monkeypatch.setattr(toy.Model, "configure_callbacks", lambda _: CumulusCallback(every_n_steps=2), raising=False)
    assert runs.here(SHORT, stock=True, stop_at="train 0 2", **job.next_attempt()) == 75
    assert "attached" not in job.timeline
    assert job.timeline.count("saved step 2") == 1


@pytest.mark.parametrize("obstacle", ["version", "strategy", "folder"])
def test_a_fit_that_cannot_be_attached_to_runs_as_before(runs, job, monkeypatch, obstacle):
    class Unknown(toy.pl.strategies.ParallelStrategy):
        root_device = torch.device("cpu")
        model_to_device = barrier = lambda *_: None
        reduce = broadcast = lambda self, value, *_, **__: value

    def config():
        return {"trainer": {"max_epochs": 1, "strategy": Unknown() if obstacle == "strategy" else "auto"}}

    reason = {"version": "2.60.0", "strategy": "Unknown", "folder": "cannot be written"}[obstacle]
    expected = runs.uninterrupted(SHORT)
    if obstacle == "version":
        monkeypatch.setattr(toy.pl, "__version__", "2.60.0")
    elif obstacle == "folder":
        job.store.write_text("a file")
    assert runs.here(config(), stock=True, **job.next_attempt()) == 0
    assert runs.trace() == expected
    assert "could not attach" in job.timeline
    assert reason in job.timeline
    # Lightning's own handler has the signal, and exits with no status.
    assert runs.here(config(), "signalled", stock=True, stop_at="train 0 2", **job.next_attempt()) is None


def test_a_state_that_cannot_be_saved_does_not_end_the_job(runs, job, monkeypatch):
    monkeypatch.setattr(toy.Model, "on_save_checkpoint", lambda *_: 1 / 0)
    assert runs.here(SHORT, stock=True, **job.next_attempt()) == 0
    assert runs.batches() == EPOCH
    assert "Could not save step 6" in job.timeline


def test_a_checkpoint_that_cannot_be_restored_makes_the_job_start_again_unattached(runs, job, monkeypatch):
    monkeypatch.setattr(toy.Model, "on_load_checkpoint", lambda *_: 1 / 0)
    assert runs.here(SHORT, "first", stock=True, stop_at="train 0 2", **job.next_attempt()) == 75
    assert [runs.here(SHORT, stock=True, **job.next_attempt()) for _ in range(2)] == [75, 0]
    assert runs.batches() == EPOCH
    assert "could not be restored (ZeroDivisionError" in job.timeline


@pytest.mark.parametrize("looks_up", [False, True])
def test_a_script_that_resumes_by_itself_goes_on_from_the_later_checkpoint(runs, job, tmp_path, looks_up):
    def script():
        toy.pl.seed_everything(1)
        trainer, last = toy.make_trainer({"callbacks": ["by_steps"]}, []), Path("by_steps/last.ckpt")
        trainer.fit(toy.Model(), toy.Data({}), ckpt_path=(last if last.exists() else None) if looks_up else "last")

    assert runs.execute(script, stop_at="train 1 0", **job.next_attempt()) == 75
    with pytest.raises(RuntimeError, match="a bug"):
        runs.execute(script, stop_at="train 1 5", SIGNAL="raise", **job.next_attempt())
    assert runs.execute(script, "last", **job.next_attempt()) == 0

    assert [line[3] for line in runs.trace() if line[0] == "train"] == list(range(11))
    assert [line[3] for line in runs.trace("last") if line[0] == "train"] == list(range(10, 18))
    assert "resumed at step 10 from the script's own" in job.timeline


class Tuned(toy.Model):
    def __init__(self, lr: float = 0.01, width: int = 8):
        super().__init__(width=width)
        self.lr = lr

    def train_dataloader(self):
        return toy.make_loader({}, toy.SAMPLES, train=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.lr)


def test_lightning_cli_and_the_tuner_work_as_before(runs, job):
    def script():
        defaults = {"max_epochs": 1, "accelerator": "cpu", "logger": False, "callbacks": [toy.Witness()]}
        cli = LightningCLI(Tuned, trainer_defaults=defaults, run=False, save_config_callback=None)
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("STOP_AT", "")
            patch.setenv("TRACE", "trials")
            Tuner(cli.trainer).lr_find(cli.model, num_training=14, max_lr=0.1)
        cli.trainer.fit(cli.model)

    assert runs.execute(script, "stock") == 0
    assert runs.execute(script, stop_at="train 0 2", **job.next_attempt()) == 75
    assert runs.execute(script, **job.next_attempt()) == 0
    assert runs.trace() == runs.trace("stock")
