"""The first release's own code stores each kind of data. Then it is upgraded in place, and the present code goes on."""

import json
import os
import subprocess
import sys
import textwrap
from importlib import import_module
from pathlib import Path

import pytest

from cumulus.moved import MODULES
from cumulus.storage.run_folder import RunFolder
from cumulus.tracking.events import has_saved
from cumulus_scheduler.jobs.timeline import read_timeline
from waiting import until
from warm import QUICK_START

ROOT = Path(__file__).parents[2]
RELEASE = "236ce11"
SOURCES = ("cumulus", "lightning_cumulus", "predictor", "scheduler")

WHICH = "import cumulus, os; print('old' if os.path.exists(cumulus.__path__[0] + '/job.py') else 'new', flush=True)"
COUNTS = f"""
    import pathlib, sys, time
    from cumulus import CumulusJob
    with CumulusJob() as job:
        job.state = {{"starts": job.checkpoint.get("starts", 0) + 1}}
        print(job.state["starts"], end=" ")
        {WHICH}
        while not pathlib.Path(sys.argv[1]).exists():
            time.sleep(0.05)
"""
PICKLES = """
    import os, signal, time
    from cumulus import CumulusClient, CumulusJob
    from cumulus.vram.profile import Profile
    from cumulus_predictor import Workload, estimate
    from cumulus_scheduler.placement import Request
    from cumulus_scheduler.reports import JobStatus

    workload, client = Workload(model="gpt2", batch_size=2), CumulusClient()
    objects = [workload, estimate(workload), Profile(gpu_name="T4", id="a", recorded_at=1), JobStatus.FAILED]
    objects += [Request(), client.home, client.folder("0" * 8), client.settings]
    with CumulusJob() as job:
        if job.is_resumed:
            saved, today = job.checkpoint["objects"], objects.pop(1)
            then = saved.pop(1).to_dict()  # Its learned part follows the release.
            is_whole = (then.keys(), then["allocated_bytes"]) == (today.to_dict().keys(), today.allocated_bytes)
            print(saved == objects and is_whole, estimate(saved[0]) == today)
        else:
            job.state = {"objects": objects}
            os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(60)
"""
FIT = """
    import os, signal, lightning, torch
    from cumulus_predictor import Workload
    from lightning_cumulus import CumulusCallback

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layers = torch.nn.Sequential(torch.nn.Dropout(), torch.nn.Linear(4, 1))
        def training_step(self, batch):
            if str(self.global_step) == os.environ.get("STOP_AT"):
                os.kill(os.getpid(), signal.SIGTERM)
            return self.layers(batch).square().mean()
        def on_save_checkpoint(self, checkpoint):
            checkpoint["workload"] = Workload(model="gpt2")
        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    lightning.seed_everything(0)
    model, data = Model(), torch.utils.data.DataLoader(torch.randn(32, 4), 4, shuffle=True)
    quiet = dict(logger=False, enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False)
    lightning.Trainer(max_epochs=2, callbacks=[CumulusCallback()], **quiet).fit(model, data)
    print(model.layers[1].weight.tolist())
"""


@pytest.fixture(scope="session")
def release(tmp_path_factory):
    archive = subprocess.run(["git", "archive", RELEASE, *SOURCES], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"needs a clone with commit {RELEASE}")
    folder = tmp_path_factory.mktemp("release")
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=folder, check=True)
    return folder


@pytest.fixture
def upgrade(release, tmp_path, monkeypatch):
    """New processes import the release until this is called."""
    installed = tmp_path / "installed"
    installed.symlink_to(release)
    folders = [str(installed / name) for name in ("", "predictor", "scheduler")]
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([*folders, QUICK_START]))
    assert python(tmp_path, WHICH).stdout == "old\n"

    def replace():
        installed.unlink()
        installed.symlink_to(ROOT)

    return replace


def python(folder, source, expect=0, **variables):
    (folder / "script.py").write_text(textwrap.dedent(source))
    environment = {**os.environ, **variables}
    result = subprocess.run([sys.executable, "script.py"], cwd=folder, env=environment, capture_output=True, text=True)
    assert result.returncode == expect, result.stderr
    return result


def test_every_module_of_the_release_still_imports_and_every_forwarding_is_of_one(release):
    paths = [path.relative_to(release).with_suffix("") for path in release.rglob("*.py")]
    names = {".".join(path.parts[path.parts[0] in SOURCES[2:] :]).removesuffix(".__init__") for path in paths}
    programs = ("__main__", "sitecustomize", "digits", "occupant")

    for name in sorted(names):
        if not name.endswith(programs):
            assert import_module(name).__name__ == MODULES.get(name, name)
    assert MODULES.keys() <= names


def test_a_loops_state_with_our_classes_in_it_resumes(upgrade, tmp_path, home):
    python(tmp_path, PICKLES, expect=75)
    upgrade()

    assert python(tmp_path, PICKLES).stdout == "True True\n"
    (folder,) = (RunFolder(path.parent) for path in home.runs.glob("*/events"))
    assert has_saved(folder, 1)
    assert "saved the state" in [moment.message for moment in read_timeline(folder)]


def test_a_fit_resumes_to_the_same_weights(upgrade, tmp_path):
    python(tmp_path, FIT, expect=75, STOP_AT="10")
    upgrade()

    resumed, undisturbed = python(tmp_path, FIT), python(tmp_path, FIT)
    assert "Resuming at epoch 1, batch 3" in resumed.stderr
    assert "Resuming" not in undisturbed.stderr
    assert resumed.stdout == undisturbed.stdout


def test_the_history_is_kept_and_learned_from_again(upgrade, cluster):
    def predicted(batch_size):
        return cluster.json("predict", "gpt2", "-b", batch_size, "-s", 512, "--gpu", "a100", "--no-advice")

    rows = [f"gpt2,a100,{size},512,{round(predicted(size)['allocated_bytes'] * 1.2)}" for size in range(1, 9)]
    cluster.script("\n".join(["model,gpu,batch_size,sequence_length,peak_allocated_bytes", *rows]), "rows.csv")
    untaught = predicted(12)
    cluster.command("history", "import", "rows.csv", "--no-train")
    cluster.command("train")
    before = predicted(12), predicted(4), cluster.json("history", "list")
    upgrade()

    assert cluster.json("history", "list") == before[2]
    assert (predicted(4)["method"], predicted(4)["allocated_bytes"]) == ("history", before[1]["allocated_bytes"])
    assert predicted(12)["required_bytes"] > 1.1 * untaught["required_bytes"]
    assert cluster.json("train", "--if-due")["adopted"]
    assert predicted(12)["allocated_bytes"] == pytest.approx(before[0]["allocated_bytes"], rel=0.03)
    assert before[0]["allocated_bytes"] > 1.05 * untaught["allocated_bytes"]


@pytest.mark.parametrize(
    ("fixture", "restarts"),
    [("cluster", True), ("cluster", False), pytest.param("login", False, marks=pytest.mark.xdist_group("slurm"))],
    ids=["with a new daemon", "with the old daemon", "on Slurm"],
)
def test_jobs_that_were_queued_and_requeued_start(request, upgrade, fixture, restarts):
    user = request.getfixturevalue(fixture)
    gate, jobs = user.folder / "gate", user.home.jobs

    def state(job_id):
        job = user.json("status", job_id)
        return job["status"], job["attempt"]

    flags = ["--array", 2, "--max-concurrent", 1, "--comment", "hi", "--json"]
    array = json.loads(user.command("submit", user.script(COUNTS), *flags, "--", gate).stdout)
    requeued, queued = array["task_ids"]
    user.command("hold", queued)
    until(lambda: "1 old" in "".join(log.read_text() for log in jobs.glob(f"{requeued}/logs/*")))
    user.command("hold", requeued)
    until(lambda: state(requeued) == ("pending", 1))
    if restarts:
        user.command("scheduler", "stop")
    upgrade()
    gate.touch()

    user.command("release", array["job_id"])
    user.finish(array["job_id"])
    assert (user.output(requeued).splitlines()[-1], user.output(queued)) == ("2 new", "1 new\n")
    assert json.loads((jobs / queued / "job.json").read_text())["spec"]["comment"] == "hi"
    user.run("print('a new job')")
    user.finish(user.client.submit(command=["true"], cwd=user.folder).job_id)
