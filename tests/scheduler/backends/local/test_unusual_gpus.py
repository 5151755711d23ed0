"""GPUs that are divided, lost, exclusive or without memory of their own, on one machine."""

import os

import psutil
import pytest

from cluster import Cluster
from cumulus import InputError
from cumulus.storage.home import Home
from cumulus.tracking.events import read_events
from cumulus.units import GIB
from cumulus_scheduler.supervision.devices import UncertainGpuError, as_numbers, as_uuids

SHOW = "import os; print(os.environ['CUDA_VISIBLE_DEVICES'])"


@pytest.fixture
def mps(tmp_path, monkeypatch):
    (tmp_path / "nvidia-cuda-mps-control.pid").write_text(str(os.getpid()))
    monkeypatch.setenv("CUDA_MPS_PIPE_DIRECTORY", str(tmp_path))


def notes(cluster, job_id):
    events = read_events(cluster.client.folder(job_id), metrics=False)
    return " ".join(event.fields["message"] for event in events if event.kind == "note")


def test_doctor_nodes_and_a_refusal_all_say_which_gpu_is_left_out_and_why(cluster, driver, real_gpus):
    driver.plug(80, 24, 24)
    driver.divide(0)
    driver.set_compute_mode(1, "PROHIBITED")

    with pytest.raises(InputError) as refused:
        cluster.submit("", vram_gb=40)
    doctor = cluster.start_command("doctor", "--json").communicate()[0]
    for said in (str(refused.value), doctor, cluster.command("nodes").stdout):
        assert "GPU 0 (NVIDIA GeForce RTX 4090) is left out: it is divided by MIG" in said
        assert "GPU 1 (NVIDIA GeForce RTX 4090) is left out: its compute mode admits no process" in said
    assert cluster.client.get_job(cluster.occupy()).gpus == ["GPU-2"]


def test_with_no_gpu_left_the_refusal_blames_the_gpu_and_not_the_settings(cluster, driver, real_gpus):
    driver.plug(24, 24)
    driver.hide_memory(0)
    driver.divide(1)
    real_gpus(allowed_gpus=[0])

    with pytest.raises(InputError, match=r"no GPU to use\. GPU 0 .* does not tell its memory") as refused:
        cluster.submit("")
    assert "GPU 1" not in str(refused.value)


def test_a_gpu_that_shares_the_machines_ram_runs_jobs(cluster, driver, real_gpus):
    driver.plug(0, name="NVIDIA GB10")
    driver.hide_memory(0)

    assert cluster.output(cluster.run(SHOW, vram_gb=0.1)) == "0\n"
    (gpu,) = cluster.client.list_nodes()[0].gpus
    assert 0.5 <= gpu.memory_bytes / psutil.virtual_memory().total < 0.9


def test_an_exclusive_gpu_has_one_job_at_a_time_whoever_owns_it(cluster, driver, real_gpus, tmp_path, request):
    driver.set_compute_mode(0, "EXCLUSIVE_PROCESS")
    colleague = Cluster(Home(tmp_path / "other-home"), tmp_path / "other-project")
    request.addfinalizer(colleague.close)
    real_gpus(colleague)
    first = cluster.occupy(vram_gb=0.5)

    later = [(user, user.submit("", vram_gb=2)) for user in (cluster, colleague)]

    for user, job_id in later:
        assert user.wait_until(job_id, lambda job: job.reason.startswith("Needs")).status == "pending"
    assert cluster.client.get_job(first).vram_bytes == 24 * GIB
    assert "one job at a time" in cluster.command("nodes").stdout
    cluster.dismiss(first)
    for user, job_id in later:
        user.finish(job_id)


def test_the_smallest_program_keeps_jobs_off_an_exclusive_gpu(cluster, driver, real_gpus):
    driver.set_compute_mode(0, "EXCLUSIVE_PROCESS")
    program = driver.start_program(0.2)

    job_id = cluster.submit("", vram_gb=2)

    cluster.wait_until(job_id, lambda job: "other people hold" in job.reason)
    program.kill()
    cluster.finish(job_id)


def test_under_mps_an_exclusive_gpu_is_shared_and_named_by_uuid(mps, cluster, driver, real_gpus):
    driver.set_compute_mode(0, "EXCLUSIVE_PROCESS")
    driver.start_program(0.03)  # The server.
    cluster.occupy(vram_gb=2)

    job_id = cluster.run(SHOW, vram_gb=2)

    assert cluster.output(job_id) == "GPU-0\n"
    assert "MPS is running" in notes(cluster, job_id)


def test_a_job_leaves_a_gpu_that_becomes_prohibited(cluster, driver, real_gpus):
    job_id = cluster.occupy()

    driver.set_compute_mode(0, "PROHIBITED")

    cluster.wait_until(job_id, lambda job: job.status == "pending")
    driver.plug(24)
    cluster.dismiss(job_id)


def test_behind_a_lost_gpu_a_job_gets_a_uuid_and_is_told_why(cluster, driver, real_gpus):
    driver.plug(24, 24)
    driver.lose(0)

    job_id = cluster.run(SHOW)

    assert cluster.output(job_id) == "GPU-1\n"
    assert "GPU 0 is left out: it does not answer" in notes(cluster, job_id)


@pytest.mark.parametrize(
    ("change", "numbers"),
    [
        (lambda driver: None, ["2", "1"]),
        (lambda driver: driver.move_to_bus(0, 9), ["1", "0"]),
        (lambda driver: driver.deny(0), ["1", "0"]),
        (lambda driver: driver.set_compute_mode(0, "PROHIBITED"), ["2", "1"]),
        (lambda driver: driver.lose(3), ["2", "1"]),
    ],
    ids=["plain", "not in bus order", "outside the cgroup", "prohibited", "lost after them"],
)
def test_numbers_count_the_gpus_that_cuda_does(driver, change, numbers):
    driver.plug(24, 24, 24, 24)
    change(driver)

    assert as_numbers(["GPU-2", "GPU-1"]) == numbers
    assert as_uuids(numbers) == ["GPU-2", "GPU-1"]


@pytest.mark.parametrize(
    ("change", "doubt"),
    [
        (lambda driver: driver.lose(0), "GPU is lost"),
        (lambda driver: driver.divide(2), "divided by MIG"),
        (lambda driver: driver.plug(24), "does not show GPU"),
        (lambda driver: driver.state.unlink(), "Driver Not Loaded"),
    ],
)
def test_no_number_is_guessed(driver, change, doubt):
    driver.plug(24, 24, 24)
    change(driver)

    for translate, gpu_id in ((as_numbers, "GPU-1"), (as_uuids, "1")):
        with pytest.raises(UncertainGpuError, match=doubt):
            translate([gpu_id])
    assert as_numbers(["MIG-a"]) == as_uuids(["MIG-a"]) == ["MIG-a"]
