"""Which run a command continues, and when it starts a new one."""

import os
import signal

import pytest
import torch
import toy
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.tuner import Tuner

from cumulus.errors import CumulusError, InputError
from cumulus.runs.attempt import Attempt
from cumulus.storage.run_folder import RunFolder
from lightning_cumulus import CumulusCallback

SHORT = {"trainer": {"max_epochs": 1}}
EPOCH = [(0, batch) for batch in range(6)]


def files(home):
    return {path: path.read_bytes() for path in home.checkpoints.rglob("*") if path.is_file()}


class Tunable(toy.Model):
    def __init__(self, lr: float = 0.01, batch_size: int = 4, width: int = 8):
        super().__init__(width=width)
        self.lr, self.batch_size = lr, batch_size

    def train_dataloader(self):
        return torch.utils.data.DataLoader(toy.Samples(24), self.batch_size, shuffle=True)

    def val_dataloader(self):
        return torch.utils.data.DataLoader(toy.Samples(4), 4)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.lr)


@pytest.mark.parametrize(
    ("config", "change"),
    [
        ({"width": 8}, {}),
        ({"batch_norm": True}, {}),
        ({"seed": 8}, {}),
        ({"trainer": {"max_epochs": 1, "gradient_clip_val": 0.5}}, {}),
        ({"cumulus": {"resume": False}}, {}),
        ({}, {"CUMULUS_RESUME": 0}),
        ({}, {"arguments": ["--fold", "2"]}),
        ({}, {"SLURM_ARRAY_TASK_ID": 2}),
    ],
    ids=str,
)
def test_another_run_starts_fresh_and_destroys_nothing(runs, home, config, change):
    assert runs.here(SHORT, stop_at="train 0 2") == 75
    before = files(home)
    assert runs.here(SHORT | config, "other", **change) == 0
    assert runs.batches("other") == EPOCH
    assert before.items() <= files(home).items()


def test_a_new_run_says_what_sets_it_apart_from_the_interrupted_one(runs, caplog):
    assert runs.here(SHORT, stop_at="train 0 2") == 75
    assert runs.here(SHORT | {"seed": 8, "width": 8}) == 0
    assert runs.here(SHORT | {"seed": 9}) == 0
    assert caplog.text.count("Starting a new run") == 1
    assert "differs in its parameter shapes and hyperparameters and seed." in caplog.text


def test_a_finished_run_is_not_resumed_and_is_kept(runs, home, caplog):
    assert runs.here(SHORT) == 0
    assert [folder.stat().st_mode & 0o077 for folder in (home.runs, home.checkpoints)] == [0, 0]
    before = files(home)
    assert runs.here(SHORT) == 0
    assert runs.batches() == EPOCH * 2
    assert before.items() <= files(home).items()
    assert "Resuming" not in caplog.text


def test_a_run_that_was_passed_over_is_not_resumed_later(runs):
    assert runs.here(SHORT, "given up", stop_at="train 0 2") == 75
    assert runs.here(SHORT, CUMULUS_RESUME=0) == 0
    assert runs.here(SHORT) == 0
    assert runs.batches() == EPOCH * 2


def test_a_hyperparameter_that_is_only_an_attribute_counts(runs):
    def script(lr):
        return lambda: toy.make_trainer(SHORT).fit(Tunable(lr))

    assert runs.execute(script(0.1), stop_at="train 0 2") == 75
    assert runs.execute(script(0.2), "other") == 0
    assert runs.execute(script(0.1)) == 0
    assert runs.batches() == runs.batches("other") == EPOCH


def test_a_model_that_is_built_late_and_has_changed_starts_fresh(runs):
    class Late(toy.Model):
        def configure_model(self):
            self.extra = torch.nn.Parameter(torch.zeros(int(os.environ["EXTRA"])))

    def script():
        toy.make_trainer(SHORT).fit(Late(), toy.Data({}))

    assert runs.execute(script, stop_at="train 0 2", EXTRA=1) == 75
    assert runs.execute(script, "other", stop_at="train 0 0", EXTRA=2) == 75
    assert runs.execute(script, EXTRA=1) == 0
    assert (runs.batches(), runs.batches("other")) == (EPOCH, EPOCH[:1])


def test_a_crash_resumes_from_the_last_periodic_checkpoint(runs):
    config = {**SHORT, "cumulus": {"every_n_steps": 2}}
    with pytest.raises(RuntimeError, match="a bug"):
        runs.here(config, stop_at="train 0 3", SIGNAL="raise")
    assert runs.here(config, "again") == 0
    assert runs.batches("again") == EPOCH[2:]


def test_ckpt_path_is_where_a_run_starts_and_later_progress_stands(runs, tmp_path):
    assert runs.here(SHORT, "first", stock=True) == 0
    for name in ("start", "elsewhere"):
        runs.trainer.save_checkpoint(tmp_path / f"{name}.ckpt")
    assert runs.here({}, "stock", stock=True, CKPT_PATH="start.ckpt") == 0
    assert runs.here({}, stop_at="train 1 3", CKPT_PATH="start.ckpt") == 75
    assert runs.here({}, "other", stop_at="train 1 0", CKPT_PATH="elsewhere.ckpt") == 75
    assert runs.here({}, CKPT_PATH="start.ckpt") == 0
    assert runs.trace() == runs.trace("stock")
    assert (runs.batches()[0], runs.batches("other")) == ((1, 0), [(1, 0)])


def test_a_copy_of_the_callbacks_checkpoint_resumes_exactly_as_ckpt_path(runs, tmp_path):
    expected = runs.uninterrupted({})
    assert runs.here({}, stop_at="train 1 2") == 75
    (tmp_path / "copy.ckpt").write_bytes(runs.stores()[0].latest().open("checkpoint.ckpt").read())
    assert runs.here({}, CKPT_PATH="copy.ckpt", CUMULUS_HOME=tmp_path / "another machine") == 0
    assert runs.trace() == expected


@pytest.mark.parametrize("in_job", [False, True])
@pytest.mark.parametrize("same_trainer", [False, True])
def test_two_fits_in_a_script_each_resume_and_neither_is_repeated(runs, tmp_path, in_job, same_trainer):
    def script(protected=True):
        toy.pl.seed_everything(1)
        model, trainer = toy.Model(), toy.make_trainer(SHORT, None if protected else [])
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("STOP_AT", os.environ.get("STOP_FIRST", ""))
            trainer.fit(model, toy.Data({}))
        trainer = trainer if same_trainer else toy.make_trainer({}, None if protected else [])
        trainer.fit_loop.max_epochs = 2
        trainer.fit(model, toy.Data({}))
        toy.Witness().write(trainer, "end", toy.checksum(model.state_dict().values()))

    def job(number):
        attempt = Attempt(folder=RunFolder(tmp_path / "job"), number=number, checkpoint_url=str(tmp_path / "store"))
        return attempt.to_environment() if in_job else {}

    assert runs.execute(lambda: script(protected=False), "stock") == 0
    assert runs.execute(script, STOP_FIRST="train 0 3", **job(1)) == 75
    assert runs.execute(script, stop_at="train 1 1", **job(2)) == 75
    assert runs.execute(script, stop_at="train 1 3", **job(3)) == 75
    assert runs.execute(script, **job(4)) == 0
    assert runs.trace() == runs.trace("stock")


def test_the_tuners_trials_leave_no_run_and_the_fit_after_them_resumes(runs):
    def script(protection=None):
        toy.pl.seed_everything(1)
        trainer, model = toy.make_trainer({"trainer": {"max_epochs": 2}}, protection), Tunable()
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("STOP_AT", "")
            patch.setenv("TRACE", "trials")
            Tuner(trainer).scale_batch_size(model, max_trials=1, steps_per_trial=1)
            Tuner(trainer).lr_find(model, num_training=14, max_lr=0.1)
        trainer.fit(model)
        toy.Witness().write(trainer, "end", toy.checksum(model.state_dict().values()))

    assert runs.execute(lambda: script([]), "stock") == 0
    assert runs.execute(script, stop_at="train 1 1") == 75
    assert runs.execute(script) == 0
    assert runs.trace() == runs.trace("stock")
    assert len(runs.stores()) == 1


def test_fast_dev_run_neither_resumes_nor_saves(runs, home):
    assert runs.here({}, stop_at="train 0 2") == 75
    before = files(home)
    assert runs.here({"trainer": {"fast_dev_run": True}}, "trial") == 0
    assert runs.batches("trial") == [(0, 0)]
    assert files(home) == before


def test_two_copies_at_once_are_two_runs_and_each_is_resumed_once(runs):
    first = runs.start(SHORT, "first", stop_at="train 0 1", SIGNAL="wait")
    first.wait_for_output("waiting")
    runs.process(SHORT, "second", stop_at="train 0 3", expect=75)
    first.send_signal(signal.SIGTERM)
    (runs.folder / "first.go").touch()
    assert first.wait() == 75
    runs.process(SHORT, "second")
    runs.process(SHORT, "first")
    assert runs.batches("first") == runs.batches("second") == EPOCH


def test_ctrl_c_saves_and_does_not_pass_for_a_preemption(runs):
    config = {**SHORT, "workers": 1}
    process = runs.process(config, stop_at="train 0 2", SIGNAL="SIGINT", WHOLE_GROUP=1, expect=1)
    assert "Interrupted. Saved step 3. Run the same command again" in process.output
    runs.process(config)
    assert runs.trace() == runs.uninterrupted(config)


def test_lightning_cli_takes_the_callback_from_yaml(runs, tmp_path):
    (tmp_path / "run.yaml").write_text(
        """
        seed_everything: 3
        model: {lr: 0.05}
        trainer:
          max_epochs: 1
          accelerator: cpu
          logger: false
          callbacks:
            - class_path: toy.Witness
            - class_path: lightning_cumulus.CumulusCallback
              init_args: {checkpoint_dir: saved, every_n_steps: 2, keep_epochs: [0], skip_parameters: []}
        """
    )
    arguments = ["fit", "--config", "run.yaml"]
    assert runs.execute(lambda: LightningCLI(Tunable), stop_at="train 0 2", arguments=arguments) == 75
    assert runs.execute(lambda: LightningCLI(Tunable), arguments=arguments) == 0
    assert runs.batches() == EPOCH
    assert list(tmp_path.glob("saved/*/1/fit/*/checkpoint.ckpt"))


@pytest.mark.parametrize(
    ("state", "environment", "requeued"),
    [
        ("RUNNING", {}, ["7"]),
        ("RUNNING", {"SLURM_ARRAY_JOB_ID": 7, "SLURM_ARRAY_TASK_ID": 3}, ["7_3"]),
        ("COMPLETING", {}, []),
    ],
)
def test_a_plain_batch_job_requeues_itself_unless_it_was_cancelled(runs, tmp_path, state, environment, requeued):
    scontrol = tmp_path / "scontrol"
    scontrol.write_text(f'#!/bin/sh\n[ "$1" = show ] && echo "JobState={state} BatchFlag=1" || echo "$2" >> requeued\n')
    scontrol.chmod(0o755)
    (tmp_path / "requeued").touch()
    config = {**SHORT, "cumulus": {"resume": False}}
    environment = {**environment, "SLURM_JOB_ID": 7, "PATH": f"{tmp_path}:{os.environ['PATH']}"}
    assert runs.here(config, stop_at="train 0 2", **environment) == 75
    assert (tmp_path / "requeued").read_text().split() == requeued
    assert runs.here(config, SLURM_RESTART_COUNT=1, **environment) == 0
    assert runs.batches() == EPOCH


def test_a_batch_job_that_is_requeued_after_its_fit_does_not_train_again(runs):
    assert runs.here(SHORT, SLURM_JOB_ID=7) == 0
    assert runs.here(SHORT, "requeued", SLURM_JOB_ID=7, SLURM_RESTART_COUNT=1) == 0
    assert runs.trace("requeued") == runs.trace()[-1:]
    assert runs.here(SHORT, "another job", SLURM_JOB_ID=8, SLURM_RESTART_COUNT=2) == 0
    assert runs.batches("another job") == EPOCH


def test_the_standalone_package_of_lightning_is_served_too(runs):
    import pytorch_lightning

    seen = []

    class Model(pytorch_lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(()))

        def training_step(self, batch):
            seen.append(int(batch))
            if len(seen) == 3:
                signal.raise_signal(signal.SIGTERM)
            return self.weight * batch

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    def script():
        trainer = pytorch_lightning.Trainer(max_epochs=1, accelerator="cpu", callbacks=[CumulusCallback()])
        trainer.fit(Model(), torch.utils.data.DataLoader(range(8), shuffle=True))

    assert [runs.execute(script), runs.execute(script)] == [75, 0]
    assert sorted(seen) == list(range(8))


@pytest.mark.parametrize(
    "options",
    [
        *({"checkpoint_dir": " "}, {"name": ""}, {"every_n_steps": 0}, {"every_n_steps": "5"}, {"every_seconds": -1}),
        *({"keep_last": 0}, {"keep_epochs": [-1]}, {"skip_parameters": [1]}, {"resume": "no"}),
    ],
    ids=str,
)
def test_a_bad_option_is_refused_by_name(options):
    with pytest.raises(InputError, match=next(iter(options))):
        CumulusCallback(**options)


def test_an_unknown_lightning_is_refused_before_training(runs, monkeypatch):
    monkeypatch.setattr(toy.pl, "__version__", "2.60.0")
    with pytest.raises(CumulusError, match=r"Lightning 2\.60\.0 is not supported"):
        runs.here({})
    assert runs.trace() == []
