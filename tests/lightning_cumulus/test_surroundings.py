"""Resuming among what launchers, Slurm and Hydra set up around a fit."""

import os
import signal
from pathlib import Path

import torch
import toy
from lightning.pytorch.plugins.environments import SLURMEnvironment

from lightning_cumulus import CumulusCallback

SHORT = {"trainer": {"max_epochs": 1}}


def test_slurms_requeue_signal_saves_on_one_device(runs):
    previous = signal.signal(signal.SIGUSR2, signal.SIG_IGN)  # A fault must not end the test's own process.
    config = {"trainer": {"max_epochs": 1, "plugins": [SLURMEnvironment(requeue_signal=signal.SIGUSR2)]}}
    try:
        assert runs.here(config, stop_at="train 0 2", SIGNAL="SIGUSR2") == 75
    finally:
        signal.signal(signal.SIGUSR2, previous)
    assert runs.saved_steps() == [3]


def test_an_earlier_handler_runs_once_after_the_save(runs):
    seen = []

    def handler(number, frame):
        seen.append((number, runs.saved_steps()))
        raise SystemExit(0)

    signal.signal(signal.SIGUSR1, handler)
    assert runs.here(SHORT, stop_at="train 0 2", SIGNAL="SIGUSR1") == 75
    assert seen == [(signal.SIGUSR1, [3])]


def test_one_command_with_hpc_serves_every_launch(runs):
    assert runs.here(SHORT, stop_at="train 0 2", CKPT_PATH="hpc") == 75
    assert runs.here(SHORT, CKPT_PATH="hpc") == 0
    assert runs.trace() == runs.uninterrupted(SHORT)


def test_the_best_model_is_kept_when_each_launch_has_a_folder_of_its_own(runs):
    best = []

    def script():
        toy.pl.seed_everything(1)
        keeper = toy.pl.callbacks.ModelCheckpoint(f"outputs/{os.environ['TIME']}", monitor="val_loss")
        trainer = toy.make_trainer({"trainer": {"enable_checkpointing": True}}, [CumulusCallback(), keeper])
        trainer.fit(toy.Model({"worsens": 1}), toy.Data({}))
        best.append(Path(keeper.best_model_path))

    assert runs.execute(script, stop_at="train 1 2", TIME="early") == 75
    assert runs.execute(script, TIME="late") == 0
    assert best == [runs.folder / "outputs/early/epoch=0-step=6.ckpt"]
    assert best[0].exists()


def test_a_reloaded_loader_is_built_from_the_state_that_it_had(runs):
    class Shards(toy.Data):
        shard = 0

        def train_dataloader(self):
            self.shard += 1
            return torch.utils.data.DataLoader(torch.utils.data.Subset(toy.Samples(99), range(self.shard, 99, 9)), 4)

        def state_dict(self):
            return {"shard": self.shard}

        def load_state_dict(self, state):
            self.shard = state["shard"]

    def script(protection=None):
        toy.pl.seed_everything(1)
        trainer = toy.make_trainer({"trainer": {"reload_dataloaders_every_n_epochs": 1}}, protection)
        trainer.fit(toy.Model({"scheduler": "one_cycle"}), Shards({}))

    assert runs.execute(lambda: script([]), "stock") == 0
    assert [runs.execute(script, stop_at=place) for place in ("train 0 0", "train 1 0", None)] == [75, 75, 0]
    assert runs.trace() == runs.trace("stock")
