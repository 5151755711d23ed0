"""From Slurm 23.11 a site can let a job's shards span GPUs. The test site's Slurm is older, and is made to seem so."""

import os
import shutil

import pytest

from cumulus.units import GIB
from cumulus_scheduler.backends.slurm.drafts import BatchDraft
from cumulus_scheduler.backends.slurm.inventory import Inventory
from cumulus_scheduler.backends.slurm.ledger import Ledger
from cumulus_scheduler.placement import Request

pytestmark = pytest.mark.xdist_group("slurm")


def executable(path, text):
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return path


@pytest.mark.parametrize(
    ("asked", "option"),
    [
        (Request(vram_bytes=10 * GIB), "--tres-per-task=gres/shard:a30:10"),
        (Request(), "--tres-per-task=gres/shard:a30:24"),
        (Request(gpu_count=2), "--gres=gpu:a30:2"),
    ],
)
def test_where_shards_may_span_they_are_asked_for_the_task(login, tmp_path, monkeypatch, asked, option):
    ledger = Ledger(login.client.folder(login.submit("pass", sbatch_options={"begin": "now+600"})))
    edited = f'{shutil.which("scontrol")} "$@" | sed "/^SelectTypeParameters/s/$/,MULTIPLE_SHARING_GRES_PJ/"'
    monkeypatch.setenv("PATH", str(executable(tmp_path / "bin/scontrol", edited).parent), prepend=os.pathsep)

    options = BatchDraft.make(ledger.folder.job(), ledger.plan(), Inventory.read({}), asked, 5, set()).options([ledger])

    assert [each for each in options if each.startswith(("--gres", "--tres"))] == [option]
    assert "--ntasks-per-node=1" in options


def test_a_job_whose_shards_were_spread_does_not_start_and_is_submitted_again(login, tmp_path):
    mark = tmp_path / "spread"
    prolog = executable(tmp_path / "prolog", f"mkdir {mark} && echo export CUDA_VISIBLE_DEVICES=0,1; true")
    source = "import os; print(*map(os.getenv, ['CUMULUS_ATTEMPT', 'CUDA_VISIBLE_DEVICES', 'CUDA_DEVICE_ORDER']))"
    job_id = login.submit(source, vram_gb=10, srun_options={"task-prolog": str(prolog)})
    first = login.slurm_id(job_id)

    login.finish(job_id)

    assert login.output(job_id).splitlines()[-1] == "2 0 PCI_BUS_ID"
    assert Ledger(login.client.folder(job_id)).exits()[0].message == "Slurm spread its shards over 2 GPUs"
    assert login.slurm_id(job_id) != first
