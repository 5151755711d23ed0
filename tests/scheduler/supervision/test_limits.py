import os

import pytest

from cumulus.profiles.history import History
from cumulus.tracking.events import read_profiles
from cumulus.units import GIB
from cumulus_scheduler.jobs.timeline import read_timeline
from nvidia_driver import USE_GPU

OUT_OF_MEMORY_BELOW = """
    import os, sys
    if int(os.environ["CUMULUS_VRAM_LIMIT_BYTES"] or 24 * 2**30) < float(sys.argv[1]) * 2**30:
        raise RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB")
"""


def story(cluster, job_id):
    return "\n".join(moment.message for moment in read_timeline(cluster.client.folder(job_id)))


def test_the_time_limit_ends_a_job_for_good(cluster):
    job_id = cluster.run("import time; time.sleep(600)", expect="failed", time_limit="1s", retries=3)

    job = cluster.client.get_job(job_id)
    assert (job.attempt, job.reason) == (1, "ran past its time limit of 1s")


def test_the_memory_limit_counts_child_processes(cluster):
    source = "import os, time; os.fork(); data = os.urandom(2**20) * 150; time.sleep(600)"

    job_id = cluster.run(source, expect="failed", memory_limit="200Mi")

    assert "above its memory_limit of 200Mi" in cluster.client.get_job(job_id).reason


def test_after_running_out_of_gpu_memory_a_job_gets_more_until_it_fits(cluster):
    job = cluster.client.get_job(cluster.run(OUT_OF_MEMORY_BELOW, args=[8], vram_gb=4))

    assert (job.attempt, job.vram_bytes) == (3, 9 * GIB)


def test_a_job_that_no_share_satisfies_fails_after_a_try_on_the_whole_gpu(cluster):
    job = cluster.client.get_job(cluster.run(OUT_OF_MEMORY_BELOW, "failed", args=[100], vram_gb=1))

    assert (job.attempt, job.vram_bytes) == (4, 24 * GIB)
    assert "ran out of GPU memory, and cannot be given more" in job.reason


def test_a_job_over_its_share_is_stopped_and_returns_with_enough_and_its_neighbour_stays(cluster, real_gpus):
    neighbour = cluster.occupy(vram_gb=8)
    source = USE_GPU + "    use(6); time.sleep(600 if os.environ['CUMULUS_ATTEMPT'] == '1' else 0)"

    job_id = cluster.run(source, vram_gb=4)

    assert "used 6.0 GiB of GPU memory, above its share of 4.0 GiB; requeued with 9.0 GiB" in story(cluster, job_id)
    assert cluster.client.get_job(neighbour).attempt == 1
    first = next(iter(History(cluster.home.history).profiles()))
    assert (first.oom, first.device_bytes, first.limit_bytes) == (True, 6 * GIB, 4 * GIB)


def test_a_job_without_hints_gets_a_whole_gpu_once_and_then_what_it_measured(cluster, real_gpus):
    source = USE_GPU + "    use(5); time.sleep(3)"

    first = cluster.run(source)
    again = cluster.client.dry_run(cluster.script(source))
    other = cluster.client.dry_run(cluster.script(source), args=["--bigger"])

    assert cluster.client.get_job(first).vram_bytes == 24 * GIB
    assert 5 * GIB <= again.estimate["required_bytes"] < 6.5 * GIB
    assert "from its earlier runs" in again.sizing
    assert "whole GPUs" in other.sizing


def test_after_runs_at_two_batch_sizes_another_gets_a_share(cluster, real_gpus):
    source = USE_GPU + "    import sys; use(2 + int(sys.argv[2]) // 4); time.sleep(3)"

    for size in ("4", "20"):
        cluster.run(source, args=["--batch-size", size])
    between = cluster.client.dry_run(cluster.script(source), args=["--batch-size", "12"])

    assert 5 * GIB <= between.estimate["required_bytes"] < 6.5 * GIB
    assert "runs with other arguments" in between.sizing


def test_simulated_gpus_teach_the_predictor_nothing(cluster, driver):
    cluster.run(USE_GPU + "    use(5); time.sleep(1)")

    assert not cluster.home.history.exists()


def test_a_stand_in_gpus_figures_are_marked_and_teach_the_predictor_nothing(cluster, driver, real_gpus):
    driver.plug(24, name="NVIDIA RTX-4090 (stand-in)")
    source = USE_GPU + "    use(6); time.sleep(600 if os.environ['CUMULUS_ATTEMPT'] == '1' else 0)"

    job_id = cluster.run(source, vram_gb=4)

    assert read_profiles(cluster.client.folder(job_id))[0].is_stand_in
    assert not cluster.home.history.exists()
    status, shown = cluster.json("status", job_id), cluster.command("status", job_id).stdout
    assert (status["measured"], status["stand_in"]) == (None, {"device_bytes": 6 * GIB})
    assert "stand-in   6.0 GiB device (not measurements)" in shown
    assert "used 6.0 GiB of GPU memory (stand-in), above" in shown


def test_a_job_is_promised_its_predicted_cache_only_in_a_share_that_covers_the_prediction(cluster):
    source = "from cumulus.runs.attempt import Attempt; print(Attempt.from_environment().promised_reserved_bytes)"

    sized = cluster.run(source, model_architecture={"base_model": "gpt2"})
    squeezed = cluster.run(source, model_architecture={"base_model": "gpt2"}, vram_gb=0.5)

    assert int(cluster.output(sized)) == cluster.client.folder(sized).job().estimate["reserved_bytes"]
    assert cluster.output(squeezed) == "None\n"


def test_the_out_of_memory_error_of_cuda_malloc_async_brings_a_larger_share(cluster):
    source = OUT_OF_MEMORY_BELOW.replace("CUDA out of memory. Tried to allocate 2.00 GiB", "Allocation on device ")

    assert cluster.client.get_job(cluster.run(source, args=[6], vram_gb=4)).attempt == 2


@pytest.mark.parametrize(("has_mps", "words"), [(True, "enforced by MPS"), (False, "counted in placement only")])
def test_status_says_whether_sm_percent_is_enforced(cluster, tmp_path, has_mps, words):
    if has_mps:
        (tmp_path / "nvidia-cuda-mps-control.pid").write_text(str(os.getpid()))
    source = "import os; print(os.environ['CUDA_MPS_ACTIVE_THREAD_PERCENTAGE'])"

    job_id = cluster.run(source, sm_percent=30, env={"CUDA_MPS_PIPE_DIRECTORY": str(tmp_path)})

    assert f"sm_percent 30 is {words}" in story(cluster, job_id)
    assert cluster.output(job_id) == "30\n"


@pytest.mark.parametrize("options", [{"gpu_type": ["16 GiB"]}, {"gpu_count": 2}], ids=str)
def test_a_job_is_not_requeued_for_more_memory_than_its_kind_of_gpus_has(cluster, options):
    cluster.configure(simulated_gpus=[16, 80])

    job_id = cluster.submit(OUT_OF_MEMORY_BELOW, args=[100], vram_gb=16, **options)

    job = cluster.wait_until(job_id, lambda job: job.status.is_final or (job.attempt and job.status == "pending"))
    assert "cannot be given more" in job.reason


def test_a_job_that_needs_more_waits_for_what_another_program_holds(cluster, driver, real_gpus):
    program = driver.start_program(16)
    job_id = cluster.submit(OUT_OF_MEMORY_BELOW, args=[10], vram_gb=8)
    cluster.wait_until(job_id, lambda job: job.attempt and job.status == "pending")

    program.kill()

    cluster.finish(job_id)


def test_an_out_of_memory_error_that_the_script_got_over_is_not_blamed_for_a_later_failure(cluster):
    source = "print('CUDA out of memory. Halving the batch.'); open('missing.csv')"

    job = cluster.client.get_job(cluster.run(source, "failed", vram_gb=4))

    assert (job.attempt, "FileNotFoundError" in job.reason) == (1, True)
