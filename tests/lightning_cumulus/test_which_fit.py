"""A script's fits never get each other's checkpoints, whatever the script passes over."""

import json
import textwrap

import pytest

from cumulus.runs.attempt import Attempt
from cumulus.storage.run_folder import RunFolder

PREAMBLE = """
import json, os, pathlib, signal, time
import lightning as L, torch
from lightning_cumulus import CumulusCallback

class Net(L.LightningModule):
    def __init__(self, **settings):
        super().__init__()
        self.save_hyperparameters(settings)
        self.layer = torch.nn.Linear(4, 1)
    def training_step(self, batch):
        with open(os.environ["TRACE"], "a") as steps:
            print(current, self.global_step, file=steps)
        if f"{current} {self.global_step}" == os.environ["STOP_AT"]:
            os.kill(os.getpid(), signal.SIGTERM)
        return (self.layer(batch) - batch.sum(1, keepdim=True).sin()).square().mean()
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.hparams.get("rate", 0.05))

def is_done(name):
    return os.path.exists(f"{os.environ['TRACE']}-{name}")

def fit(name, data=0, **settings):
    global current
    current, net = name, Net(**settings)
    rows = torch.randn(16, 4, generator=torch.Generator().manual_seed(data))
    quiet = dict(logger=False, enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False)
    callbacks = [] if os.environ.get("STOCK") else [CumulusCallback()]
    L.Trainer(max_epochs=1, callbacks=callbacks, **quiet).fit(net, torch.utils.data.DataLoader(rows, 4))
    pathlib.Path(f"{os.environ['TRACE']}-{name}").write_text(json.dumps(net.layer.weight.tolist()))
"""
SCRIPTS = {
    "folds": """
        for fold in range(3):
            if not is_done(fold):
                L.seed_everything(0)
                fit(fold, data=fold)
    """,
    "a sweep that looks up what is left": """
        list(map(lambda place: L.seed_everything(1) and fit(place, rate=place / 10 + 0.1), [
            place for place in range(3) if not is_done(place)
        ]))
    """,
    "an unseeded ensemble": """
        torch.seed()
        member = 0
        while member < 3:
            is_done(member) or fit(member)
            member += 1
    """,
    "unseeded stages": """
        torch.seed()
        is_done(0) or fit(0)
        is_done(1) or fit(1)
        is_done(2) or fit(2)
    """,
}


@pytest.fixture
def execute(runs, tmp_path):
    def run(source, name="run", *, attempt=None, **options):
        (tmp_path / "script.py").write_text(PREAMBLE + textwrap.dedent(source))
        if attempt is not None:
            job = Attempt(folder=RunFolder(tmp_path / "job"), number=attempt, checkpoint_url=str(tmp_path / "store"))
            options |= job.to_environment()
        return runs.process({}, name, script=tmp_path / "script.py", **options).output

    return run


def steps(folder):
    return [tuple(map(int, line.split())) for line in (folder / "run").read_text().splitlines()]


@pytest.mark.parametrize(("script", "in_job"), [("folds", False), *((name, True) for name in SCRIPTS)])
def test_a_script_that_passes_over_finished_fits_resumes_the_interrupted_one(execute, tmp_path, script, in_job):
    def results(name):
        return [json.loads((tmp_path / f"{name}-{place}").read_text()) for place in range(3)]

    execute(SCRIPTS[script], stop_at="1 1", expect=75, attempt=1 if in_job else None)
    execute(SCRIPTS[script], attempt=2 if in_job else None)

    assert steps(tmp_path) == [(place, step) for place in range(3) for step in range(4)]
    if "unseeded" not in script:
        execute(SCRIPTS[script], "stock", STOCK=1)
        assert results("run") == results("stock")


def test_a_job_compares_hyperparameters_but_not_the_time_in_them(execute, tmp_path):
    source = "fit(0, rate=float(os.environ['RATE']), folder=f\"outputs/2026-03-01/10-00-0{os.environ['SECOND']}\")"
    execute(source, stop_at="0 1", expect=75, attempt=1, RATE=0.1, SECOND=1)
    assert "differs in its hyperparameters" in execute(source, stop_at="0 0", expect=75, attempt=2, RATE=0.2, SECOND=2)
    execute(source, attempt=3, RATE=0.1, SECOND=3)
    assert [step for _, step in steps(tmp_path)] == [0, 1, 0, 2, 3]


def test_the_same_command_on_other_data_is_another_run(execute, tmp_path):
    source = "L.seed_everything(0); fit(0, data=int(os.environ['FOLD']))"
    execute(source, stop_at="0 1", expect=75, FOLD=0)
    assert "differs in its samples" in execute(source, FOLD=1)
    assert [step for _, step in steps(tmp_path)] == [0, 1, 0, 1, 2, 3]
