"""What MLflow is told of a script outside the scheduler."""

import subprocess
import sys

import pytest

from cumulus.storage.run_folder import RunFolder
from cumulus.tracking.shipper import ship
from cumulus.tracking.source import git_tags
from mlflow_runs import commit_all, prepare_database, runs

SCRIPT = """
import os, signal, sys
from cumulus import CumulusJob

for _ in range(2):
    with CumulusJob():
        pass
"""


def shipped(home):
    prepare_database(home)
    for events in home.runs.glob("*/events"):
        ship(home, RunFolder(events.parent))
    return sorted(runs(home)[1], key=lambda run: run.info.start_time)


@pytest.mark.parametrize(
    ("ending", "status", "reason"),
    [
        ("sys.exit(0)", "FINISHED", "finished"),
        ("1 / 0", "FAILED", "the script failed with ZeroDivisionError"),
        ("sys.exit(3)", "FAILED", "the script exited with status 3"),
        ("os.kill(os.getpid(), signal.SIGKILL)", "KILLED", "the script was killed"),
    ],
)
def test_the_last_run_ends_as_its_script_does(home, tmp_path, ending, status, reason):
    (tmp_path / "train.py").write_text(SCRIPT + ending)
    subprocess.run([sys.executable, tmp_path / "train.py"], capture_output=True)

    first, last = shipped(home)
    assert (first.info.status, last.info.status) == ("FINISHED", status)
    assert last.data.tags["cumulus.reason"].startswith(reason)


def test_runs_have_names_of_their_own_and_the_commit_of_their_script(home, tmp_path):
    (project := tmp_path / "project").mkdir()
    (project / "train.py").write_text(SCRIPT)
    commit = commit_all(project)
    subprocess.run([sys.executable, project / "train.py"], cwd=tmp_path, check=True)

    found = shipped(home)
    assert len({run.info.run_name for run in found}) == 2
    assert {run.data.tags["mlflow.source.git.commit"] for run in found} == {commit}


def test_a_repository_is_dirty_if_the_commit_lacks_some_of_the_code(tmp_path):
    def dirty(*code):
        return git_tags(tmp_path, [tmp_path / name for name in code]).get("mlflow.source.git.dirty")

    (tmp_path / "train.py").touch()
    assert dirty("train.py") is None
    commit_all(tmp_path)
    (tmp_path / "new").mkdir()
    (tmp_path / "new" / "model.py").touch()
    assert (dirty("train.py"), dirty("new/model.py")) == ("false", "true")
    (tmp_path / "train.py").write_text("changed")
    assert dirty() == "true"
