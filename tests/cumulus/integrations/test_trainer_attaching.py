"""In a preemptible job, a transformers script that has no callback is looked after all the same."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from cumulus.runs.attempt import Attempt
from cumulus.storage.run_folder import RunFolder
from cumulus.tracking.events import read_events
from cumulus.vram import STARTUP_FOLDER

SHORT = {"args": {"max_steps": 4}}
OLD_LOOP = "import cumulus.integrations.transformers.loop as loop; loop._NEEDED += ('_of_another_release',)"
# A warm process has imported transformers already, so this calls what the import would.
ATTACHED = """
import runpy, sys
from transformers import Trainer
from cumulus.integrations.transformers.attaching import attach
{change}
attach()
sys.path.insert(0, {folder!r})
runpy.run_path({script!r}, run_name="__main__")
"""


class Job:
    def __init__(self, toy, folder):
        self._toy, self._script, self._attempts = toy, toy.script, 0
        self.folder, self.store = RunFolder(folder / "job"), folder / "store"
        toy.script = folder / "attached.py"

    def environment(self):
        self._attempts += 1
        attempt = Attempt(folder=self.folder, number=self._attempts, checkpoint_url=str(self.store))
        return {**attempt.to_environment(), "CUMULUS_ATTACH": "1", "STOCK": "1"}

    def attempt(self, config, *, change="", **options):
        source = ATTACHED.format(change=change, folder=str(self._script.parent), script=str(self._script))
        self._toy.script.write_text(source)
        return self._toy.run(config, **self.environment() | options)

    @property
    def timeline(self):
        return "\n".join(str(event.fields.get("message")) for event in read_events(self.folder))


@pytest.fixture
def job(trainer, tmp_path):
    return Job(trainer, tmp_path)


def steps(trainer):
    return [int(place.split()[1]) for place in trainer.places() if place.startswith("step")]


def test_the_scripts_own_checkpoints_know_nothing_of_it(trainer, job, tmp_path):
    config = {"args": {"max_steps": 4, "save_strategy": "steps", "save_steps": 3}}
    job.attempt(config, expect=75, STOP_AT="step 1")
    job.attempt(config)
    assert steps(trainer) == [1, 2, 3, 4]
    assert job.timeline.count("attached to the Trainer of transformers") == 2
    files = list(tmp_path.glob("run-output/checkpoint-3/*"))
    assert files
    assert not [file for file in files if b"umulus" in file.read_bytes().replace(os.fsencode(tmp_path), b"")]


def test_outside_a_job_and_when_turned_off_nothing_is_imported(job):
    look = "import sys, transformers.trainer; print('cumulus.integrations.transformers.callback' in sys.modules)"
    path = {"PYTHONPATH": f"{STARTUP_FOLDER}{os.pathsep}{os.environ['PYTHONPATH']}"}
    started = [
        subprocess.Popen([sys.executable, "-c", look], env=os.environ | path | more, stdout=subprocess.PIPE, text=True)
        for more in ({"CUMULUS_ATTACH": "1"}, job.environment() | {"CUMULUS_ATTACH": "0"})
    ]
    assert [process.communicate()[0] for process in started] == ["False\n"] * 2


@pytest.mark.parametrize("obstacle", ["version", "folder"])
def test_a_trainer_that_cannot_be_attached_to_runs_as_before(trainer, job, obstacle):
    if obstacle == "folder":
        job.store.write_text("a file")
    job.attempt(SHORT, change=OLD_LOOP if obstacle == "version" else "")
    assert steps(trainer) == [1, 2, 3, 4]
    assert "could not attach" in job.timeline
    assert {"version": "is not supported", "folder": "cannot be written"}[obstacle] in job.timeline


def test_a_state_that_cannot_be_saved_does_not_end_the_job(trainer, job):
    job.attempt(SHORT, change="Trainer._save_rng_state = lambda *_: 1 / 0")
    assert steps(trainer) == [1, 2, 3, 4]
    assert "Could not save step 4: division by zero" in job.timeline
    assert not list(Path(job.store).rglob("*.safetensors"))


def test_a_checkpoint_that_cannot_be_restored_makes_the_job_start_again_unattached(trainer, job):
    broken = "Trainer._load_from_checkpoint = lambda *_: 1 / 0"
    job.attempt(SHORT, expect=75, STOP_AT="step 1")
    job.attempt(SHORT, change=broken, expect=75)
    job.attempt(SHORT, change=broken)
    assert steps(trainer) == [1, 1, 2, 3, 4]
    assert "could not be restored (ZeroDivisionError" in job.timeline


def test_a_script_that_resumes_by_itself_keeps_doing_so(trainer, job):
    config = {"resumes": True, "args": {"max_steps": 6, "save_strategy": "steps", "save_steps": 2}}
    job.attempt(config, expect=-9, STOP_AT="step 3", SIGNAL="SIGKILL")
    job.attempt(config)
    assert steps(trainer) == [1, 2, 3, 3, 4, 5, 6]
    assert "the script resumed by itself at step 2" in job.timeline
