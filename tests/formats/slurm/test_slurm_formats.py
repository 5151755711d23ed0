"""What version 1 of the Slurm backend left of a job that was retried once. The files must never be made again."""

import shutil
from pathlib import Path

import pytest

from cumulus import CumulusClient
from cumulus.errors import NewerFormatError
from cumulus.units import GIB
from cumulus_scheduler.backends.slurm.drains import drained_nodes
from cumulus_scheduler.backends.slurm.ledger import Ledger
from cumulus_scheduler.backends.slurm.reconciliation import Watch
from cumulus_scheduler.jobs.folder import JobFolder

JOB = "1e9eb871"
READERS = {
    f"jobs/{JOB}/slurm/journal.jsonl": lambda home: CumulusClient().get_job(JOB),
    f"jobs/{JOB}/slurm/plan.json": lambda home: Ledger(JobFolder.of(home, JOB)).plan(),
    "scheduler/slurm/drained.json": drained_nodes,
    "scheduler/slurm/last-look.json": lambda home: Watch(home, 30).catch_up(),
}


@pytest.fixture(autouse=True)
def stored(home, tmp_path, monkeypatch):
    shutil.copytree(Path(__file__).with_name("home"), home.root)
    monkeypatch.setenv("CUMULUS_BACKEND", "slurm")
    monkeypatch.setenv("PATH", str(tmp_path))  # An ended job needs no Slurm.


def test_an_ended_job_opens_whole(home):
    report, ledger = CumulusClient().get_job(JOB), Ledger(JobFolder.of(home, JOB))
    assert (report.status, report.attempt, report.nodes, report.vram_bytes) == ("succeeded", 2, ["n2"], 2 * GIB)
    assert [exit.kind for exit in ledger.exits()] == ["failed", "succeeded"]
    assert ledger.plan().settings.priority_terms(10) == {"partition": "high"}
    assert drained_nodes(home) == {"n1"}


@pytest.mark.parametrize("name", READERS)
def test_a_newer_version_is_refused_and_left_alone(home, name):
    path = home.root / name
    newer = path.read_text().replace('"format_version": 1', '"format_version": 2')
    path.write_text(newer)
    with pytest.raises(NewerFormatError):
        READERS[name](home)
    assert path.read_text() == newer


def test_one_damaged_job_does_not_hide_the_others(home, caplog):
    damaged = shutil.copytree(home.jobs / JOB, home.jobs / "0badc0de")
    (damaged / "job.json").write_text("{")

    assert [job.job_id for job in CumulusClient().list_jobs()] == [JOB]
    assert "job.json is damaged" in caplog.text
