"""`cumulus submit --rehearse`. Jobs run in the submitter's Python, so here that is the one with the CUDA build."""

import json
import shutil
import sys
from pathlib import Path

import pytest

from cumulus.errors import InputError
from cumulus.profiles.history import History
from cumulus.profiles.profile import Profile
from cumulus.units import GIB

needs_cuda_build = pytest.mark.cuda_build

BY_WORLD = """
    import os, pathlib, sys, torch
    pathlib.Path(os.environ["CUMULUS_ARTIFACTS"], "result.txt").write_text("done")
    if torch.cuda.is_available():
        gib = int(os.environ.get("WINDOW_GIB", 4)) // int(os.environ.get("WORLD_SIZE", 1))
        torch.empty(gib * 2**30, dtype=torch.uint8, device="cuda")
"""


@pytest.fixture
def submit(cluster, cuda_python, monkeypatch):
    monkeypatch.setattr(sys, "executable", str(cuda_python or sys.executable))

    def run(*flags):
        process = cluster.start_command("submit", "train.py", "--json", *flags)
        answer, said = process.communicate()
        assert process.returncode == 0, said
        return json.loads(answer), said

    return run


@needs_cuda_build
def test_an_unchanged_trl_script_is_rehearsed_and_shares_a_gpu(cluster, submit, monkeypatch):
    monkeypatch.setenv("USE_HUB_KERNELS", "0")
    neighbour = cluster.occupy(vram_gb=12)
    shutil.copy(Path(__file__).parents[3] / "examples" / "trl_sft" / "train.py", cluster.folder)

    job, said = submit("--rehearse")
    assert job["sizing"].endswith("from a rehearsal"), said
    running = cluster.wait_until(job["job_id"], lambda job: job.status == "running")

    assert job["estimate"]["breakdown"]["optimizer state"] == pytest.approx(8 * 134_515_008, rel=0.05)
    assert running.vram_bytes == job["estimate"]["required_bytes"]
    assert running.gpus == cluster.client.get_job(neighbour).gpus
    cluster.finish(job["job_id"], timeout=500)
    assert "train_loss" in cluster.output(job["job_id"])
    assert History().profiles() == []
    cluster.dismiss(neighbour)


@needs_cuda_build
def test_the_setting_rehearses_once_until_something_changes(cluster, submit, monkeypatch):
    cluster.configure(rehearse=True, simulated_gpus=[24, 24])
    cluster.script(BY_WORLD)

    def size(*flags):
        plan, said = submit("--dry-run", *flags)
        return plan["estimate"] and plan["estimate"]["allocated_bytes"] / GIB, "Rehearsing" in said

    assert [size(), size(), size("--no-rehearse"), size("--vram-gb", 2)] == [
        (4, True),
        (4, False),
        *[(None, False)] * 2,
    ]
    assert size("--gpu-count", 2) == (2, True)
    monkeypatch.setenv("WINDOW_GIB", "6")
    assert size() == (6, True)


@needs_cuda_build
def test_on_slurm_the_setup_lines_come_first(cluster, cuda_python, monkeypatch):
    from cumulus_scheduler.backends.registry import JobOptions, Settings, open_backend
    from cumulus_scheduler.jobs.reports import GpuReport, NodeReport
    from cumulus_scheduler.submit.submission import Submission

    settings = Settings(backend="slurm", slurm_setup=f"source {cuda_python.with_name('activate')}")
    spec = JobOptions(cluster.script(BY_WORLD), rehearse=True, setup=["export WINDOW_GIB=8"], num_nodes=2)

    backend = open_backend(cluster.home, settings)
    gpus = [GpuReport(id=model, index=0, model=model, memory_bytes=None) for model in ("v100", "h100")]
    monkeypatch.setattr(backend, "nodes", lambda: [NodeReport(name="node", cpus=1, ram_bytes=GIB, gpus=gpus)])
    monkeypatch.setattr(backend, "check", lambda jobs: None)

    (job,) = Submission.prepare(spec, cluster.home, settings, backend).jobs

    assert job.estimate["allocated_bytes"] == 4 * GIB
    assert job.estimate["breakdown"]["CUDA context"] == 300 * 2**20
    assert job.request.vram_bytes == job.estimate["required_bytes"] > job.estimate["device_bytes"] + 400 * 2**20


def test_a_failed_rehearsal_takes_whole_gpus_and_says_why_without_the_jobs_secrets(cluster, submit):
    cluster.script("import os\nif 'STAND_IN_NAME' in os.environ:\n    raise KeyError(os.environ['TOKEN'])")

    job, said = submit("--rehearse", "--env", "TOKEN=hunter2-hunter2", "--model-architecture", "base_model=gpt2")
    cluster.finish(job["job_id"])

    assert job["sizing"].startswith("whole GPUs, since it could not be rehearsed")
    assert "KeyError" in job["sizing"]
    assert 'train.py", line 3' in said
    assert "hunter2" not in job["sizing"] + said
    assert "rehearse" not in json.loads((cluster.client.folder(job["job_id"]).path / "job.json").read_text())["spec"]


def test_a_job_that_was_measured_is_not_rehearsed(cluster):
    first = cluster.run("pass")
    fingerprint = cluster.client.folder(first).job().fingerprint
    History().add([Profile(gpu_name="L4", reserved_bytes=GIB, device_bytes=2 * GIB, fingerprint=fingerprint)])

    assert cluster.client.dry_run(cluster.script("pass"), rehearse=True).sizing.endswith("from its earlier runs")


def test_a_service_is_not_rehearsed_and_a_job_without_hints_hears_of_the_flag(cluster):
    script = cluster.script("pass")

    assert "depends on requests" in cluster.client.dry_run(script, rehearse=True, service_port=0).sizing
    assert "--rehearse" in cluster.client.dry_run(script).sizing


@pytest.mark.parametrize("options", [{"vram_gb": 4}, {"gpu_count": 0}])
def test_a_rehearsal_that_could_not_count_is_refused(cluster, options):
    with pytest.raises(InputError, match="Leave one of the two out"):
        cluster.submit("pass", rehearse=True, **options)


@needs_cuda_build
def test_a_command_is_rehearsed_with_the_ranks_that_its_launcher_will_start(cluster, submit):
    cluster.configure(simulated_gpus=[24, 24])
    cluster.script(BY_WORLD)
    cluster.script("torchrun train.py", "run.sh")

    plan = cluster.client.dry_run("run.sh", cwd=cluster.folder, gpu_count=2, rehearse=True)

    assert plan.estimate["allocated_bytes"] == 2 * GIB
