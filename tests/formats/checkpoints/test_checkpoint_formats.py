"""Runs that `counting.py` left after three steps, in version 1 of each format, still resume.

Two ranks wrote the sharded one. The manifest in `with-marks` also says what its fit is known by.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch

from cumulus.errors import NewerFormatError
from cumulus.runs.standalone.last_run import LastRun
from lightning_cumulus import CumulusCheckpointIO
from mlflow_runs import prepare_database

HERE = Path(__file__).parent


@pytest.fixture(autouse=True)
def saved(tmp_path):
    shutil.copytree(HERE / "version-1", tmp_path, dirs_exist_ok=True)


def digits(store):
    return float(CumulusCheckpointIO().load_checkpoint(store, weights_only=False)["state_dict"]["digits"][1])


@pytest.mark.parametrize(("strategy", "left"), [("auto", 5), ("cumulus_sharded", 2)])
def test_an_interrupted_run_is_found_and_finished(warm, tmp_path, strategy, left):
    (store,) = tmp_path.glob(f"{strategy}/*/1/fit")
    before = digits(store)
    assert f"Resuming at epoch 0, batch {8 - left}" in warm.run(HERE / "counting.py", strategy).output
    new = str(int(digits(store) - before * 10**left))
    assert before > 100
    assert len(new) == len(set(new)) == left


def test_a_fit_is_still_known_by_the_marks_that_were_stored(warm, tmp_path):
    folder = shutil.copytree(HERE / "with-marks", tmp_path / "marked")
    output = warm.run(HERE / "counting.py", "auto", cwd=folder).output
    assert "Resuming at epoch 0, batch 3" in output
    assert "not exact" not in output


def test_the_records_in_the_runs_folder_are_read(warm, home):
    prepare_database(home)
    (record,) = home.runs.glob("*/fit-loggers.json")
    (run_id,) = json.loads(record.read_text())["runs"]
    (mark,) = home.runs.glob("*.unfinished")
    output = warm.run(HERE / "counting.py", "auto", env={"LOGGER_URI": f"sqlite:///{home.mlflow_database}"}).output
    assert f"Cannot continue MLflow run {run_id}" in output
    assert run_id not in record.read_text()
    assert not mark.exists()


def test_the_record_of_a_commands_last_run_is_read(home, caplog, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # The sample names its run relative to this.
    (record,) = home.runs.glob("*.last")
    LastRun(home, record.stem).explain_new_run({"seed": "1"})
    assert "differs in its seed" in caplog.text


def test_a_later_run_record_is_refused_and_left_alone(warm, tmp_path):
    (record,) = tmp_path.glob("auto/*/1/run.json")
    record.write_text('{"format_version": 2}')
    assert "has format version 2" in warm.run(HERE / "counting.py", "auto", expect=1).output
    assert record.read_text() == '{"format_version": 2}'


def test_a_later_checkpoint_is_refused(tmp_path):
    torch.save({"cumulus": {"format_version": 2}}, tmp_path / "later.ckpt")
    with pytest.raises(NewerFormatError):
        CumulusCheckpointIO().load_checkpoint(tmp_path / "later.ckpt")
