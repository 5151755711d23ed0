"""A home as version 1 of every format left it. The files in scheduler/ must never be edited or made again."""

import fcntl
import json
import shutil
import sys
from pathlib import Path

import pytest

from cumulus.errors import NewerFormatError
from cumulus.runs.attempt import Attempt
from cumulus.tracking.destination import Destination
from cumulus.tracking.progress import Shipped, has_news
from cumulus.units import GIB
from cumulus_scheduler.backends.local.reservations import Reservations
from cumulus_scheduler.jobs.attempts import AttemptFiles
from cumulus_scheduler.jobs.folder import JobFolder
from cumulus_scheduler.jobs.timeline import read_timeline

STORED = Path(__file__).with_name("scheduler")
READERS = {
    "job.json": lambda folder: folder.job(),
    "environment.json": lambda folder: folder.environment(),
    "destination.json": Destination.load,
    "events/scheduler.jsonl": read_timeline,
    "attempts/1/outcome.json": lambda folder: Attempt(folder=folder, number=1, checkpoint_url="").outcome(),
    "attempts/1/node-0/launch.json": lambda folder: AttemptFiles(folder, 1).launch(),
    "attempts/1/node-0/stop.json": lambda folder: AttemptFiles(folder, 1).stop_request(),
    "attempts/1/node-0/exit.json": lambda folder: AttemptFiles(folder, 1).exit(),
}


@pytest.fixture
def jobs(cluster):
    shutil.copytree(STORED / "home", cluster.home.root, dirs_exist_ok=True)
    for record in cluster.home.jobs.glob("*/job.json"):
        record.write_text(json.dumps({**json.loads(record.read_text()), "python": sys.executable}))
    return {job.name: job for job in cluster.client.list_jobs()}


def test_a_finished_job_opens_whole(cluster, jobs):
    report = jobs["finished"]
    folder = cluster.client.folder(report.job_id)

    assert (report.status, report.gpus, report.exit_code) == ("succeeded", ["sim-0"], 0)
    assert cluster.client.get_results(report.job_id).output == "hello\n"
    assert cluster.client.get_results(report.job_id, "model.txt").read_text() == "weights"
    assert [moment.status for moment in read_timeline(folder)] == ["pending", "running", "succeeded"]
    assert folder.job().estimate["required_bytes"] == report.vram_bytes
    assert (folder.environment()["NOTE"], Destination.load(folder).secrets) == ("an example", ["an example"])
    assert len(Shipped.load(folder).mlflow_run_id) == 32
    assert not has_news(folder)


def test_an_evicted_job_resumes_from_its_stored_state(cluster, jobs):
    report = jobs["evicted"]
    assert (report.status, report.held, report.priority, report.vram_bytes) == ("pending", True, 3, 4 * GIB)

    cluster.client.release(report.job_id)

    cluster.finish(report.job_id)
    assert "resumed with {'epoch': 4, 'loss': 0.25}" in cluster.output(report.job_id)


@pytest.mark.parametrize("name", READERS)
def test_a_newer_version_is_refused_and_left_untouched(cluster, jobs, name):
    folder = cluster.client.folder(jobs["evicted"].job_id)
    assert READERS[name](folder)
    newer = (folder.path / name).read_text().replace('"format_version": 1', '"format_version": 99')
    (folder.path / name).write_text(newer)

    with pytest.raises(NewerFormatError, match=r"format version 99.*Upgrade Cumulus"):
        READERS[name](folder)

    assert (folder.path / name).read_text() == newer


def test_a_share_that_an_earlier_release_holds_is_respected(home, tmp_path):
    with Path(shutil.copy(STORED / "cumulus-share-example", tmp_path)).open() as share:
        fcntl.flock(share, fcntl.LOCK_EX)

        assert [held.gpu_bytes for held in Reservations(tmp_path, home).read()] == [{"sim-0": 4 * GIB}]


def test_a_command_that_was_stored_as_version_2_opens_whole():
    job = JobFolder(STORED.with_name("job-2")).job()

    assert (job.spec.command, job.spec.after) == (["python", "-m", "src.train"], ["0123abcd"])
    assert (job.start_folder, job.project_root, job.backend_options) == (
        "tools",
        "/home/me/project",
        {"partition": "gpu"},
    )
