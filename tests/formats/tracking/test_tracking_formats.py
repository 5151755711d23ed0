"""What `two_fits.py` left for MLflow: version 2 of a destination and of a shipment's progress, and a script's mark."""

import shutil
from pathlib import Path

import pytest

from cumulus.errors import NewerFormatError
from cumulus.storage.run_folder import RunFolder
from cumulus.tracking.events import read_events
from cumulus.tracking.progress import Shipped
from cumulus.tracking.shipper import ship
from mlflow_runs import curve, family, prepare_database


@pytest.fixture
def sample(home):
    prepare_database(home)
    return lambda name: RunFolder(shutil.copytree(Path(__file__).with_name(name), home.runs / name))


def test_only_what_came_after_the_last_shipment_is_left_to_send(sample):
    progress = Shipped.load(folder := sample("job"))
    assert [event.fields["status"] for event in read_events(folder, progress.cursor)] == ["cancelled"]
    assert len({progress.mlflow_run_id, *(child.mlflow_run_id for child in progress.children.values())}) == 3
    assert [child.last_steps["score"][1:] for child in progress.children.values()] == [[1, "1.0"], [1, "2.0"]]


def test_a_jobs_fits_become_children_in_the_experiment_of_that_id(sample, home):
    (folder := sample("job")).shipped.unlink()
    ship(home, folder)
    client, parent, children = family(home)
    assert (parent.info.experiment_id, parent.info.status) == ("0", "KILLED")
    assert [run.info.status for run in children] == ["FINISHED", "FINISHED"]
    assert [curve(client, run, "score") for run in children] == [[(0, 1), (1, 1)], [(0, 2), (1, 2)]]


def test_a_script_that_was_killed_after_its_fit_is_known_by_its_mark(sample, home):
    ship(home, sample("standalone"))
    client, run, _ = family(home)
    assert run.info.status == "KILLED"
    assert curve(client, run, "score") == [(0, 2), (1, 2)]


@pytest.mark.parametrize("name", ["destination.json", "shipped.json", "script-running.json"])
def test_a_newer_version_is_refused_and_left_untouched(sample, home, name):
    (record := (folder := sample("standalone")).path / name).write_text('{"format_version": 3}')
    with pytest.raises(NewerFormatError):
        ship(home, folder)
    assert record.read_text() == '{"format_version": 3}'
