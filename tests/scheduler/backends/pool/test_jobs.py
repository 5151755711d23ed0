"""What works on one machine, in a pool. The contract suite has the rest."""

import os
import shutil
from functools import partial

import pytest

from cluster import Cluster
from cumulus import CumulusClient
from cumulus.profiles.history import History
from cumulus.tracking import outbox
from cumulus.units import GIB
from cumulus_scheduler.backends.pool.daemons import Daemons
from cumulus_scheduler.jobs.timeline import read_timeline
from mlflow_runs import curve, prepare_database, runs
from nvidia_driver import USE_GPU
from waiting import until

pytestmark = [pytest.mark.xdist_group("pool"), pytest.mark.system]


def story(user, job_id):
    return "\n".join(moment.message for moment in read_timeline(user.client.folder(job_id)))


def test_a_job_that_runs_out_of_memory_moves_to_a_worker_with_a_larger_gpu(member):
    source = """
        import os
        if int(os.environ["CUMULUS_VRAM_LIMIT_BYTES"] or 2**40) < 25 * 2**30:
            raise RuntimeError("CUDA out of memory")
    """
    with member.pool.further_worker("large", "simulated_gpus = [8, 48]"):
        job = member.client.get_job(member.run(source, vram_gb=20))

    assert (job.attempt, job.nodes, job.gpus, job.vram_bytes) == (2, ["large"], ["sim-1"], 30 * GIB)


def test_an_owners_program_on_a_lent_gpu_evicts_the_job_whose_profile_then_teaches_everybody(
    member, other, driver, tmp_path
):
    driver.plug(40, 40)
    settings = f'allowed_gpus = ["1"]\nowner_idle_seconds = 1\nreservations_folder = "{tmp_path / "shares"}"\n'
    source = f"""{USE_GPU}
    use(5)
    print("started", os.environ["CUMULUS_GPUS"], flush=True)
    time.sleep(3 if os.environ["CUMULUS_ATTEMPT"] == "2" else 600)
    """
    with member.pool.further_worker("real", settings):
        driver.start_program(10, gpu=0)
        job_id = member.submit(source, vram_gb=30, preemptible=False)
        member.wait_for_output(job_id, "started GPU-1")

        owners = driver.start_program(2, gpu=1)
        member.wait_until(
            job_id, lambda job: job.reason == "Waits for a worker: real is in use by its owner, on the GPU."
        )
        owners.kill()
        owners.wait()
        member.finish(job_id)

    assert "Evicted: real is in use by its owner, on the GPU" in story(member, job_id)
    other.run("")
    for home in (member.pool.head.home, member.home, other.home):
        history = History(home.history)
        (profile,) = until(lambda history=history: [each for each in history.profiles() if each.complete])
        assert (profile.run_id, profile.device_bytes) == (job_id, 5 * GIB)


def test_the_owners_own_cumulus_job_takes_the_machine_back(member):
    with member.pool.further_worker("own", "simulated_gpus = [48]\nowner_idle_seconds = 0") as worker:
        job_id = member.occupy(vram_gb=40)
        owner = Cluster(worker.home, member.folder / "owner")
        owner.configure(simulated_gpus=[48], owner_idle_seconds=0)
        owner.run("", vram_gb=40)
        owner.daemon.stop()

        member.wait_for_output(job_id, "started", count=2)
        member.dismiss(job_id)
    assert "own is in use by its owner, on the GPU" in story(member, job_id)


def test_a_member_who_has_nothing_running_gets_half_of_the_pool_from_one_who_has_all(member, other):
    hogs = [member.occupy(vram_gb=12, priority=priority) for priority in (10, 9)]

    other.run("", vram_gb=12, priority=1)

    member.wait_for_output(hogs[1], "started", count=2)
    assert [member.client.get_job(job_id).evictions for job_id in hogs] == [0, 1]
    assert f"Evicted for a job of {other.name}" in story(member, hogs[1])


def test_an_evicted_job_becomes_one_mlflow_run_without_being_asked_for(member, monkeypatch):
    monkeypatch.setenv("CUMULUS_AUTO_SYNC", "1")
    prepare_database(member.home)
    source = """
        import mlflow, os, time
        from cumulus import CumulusJob

        with CumulusJob() as job:
            attempt = int(os.environ["CUMULUS_ATTEMPT"])
            mlflow.log_metric("loss", 1 / attempt, step=attempt)
            print("started", flush=True)
            time.sleep(600 if attempt == 1 else 0)
    """
    pool, job_id = member.pool, member.submit(source)
    member.wait_for_output(job_id, "started")
    until(outbox.follower_lock(member.client.folder(job_id)).is_held, "the shipper to be told to stay")
    pool.command(pool.worker, "pause")
    member.wait_until(job_id, lambda job: job.status == "pending")
    until(lambda: not any((pool.worker.path / "execute").iterdir()), "HTCondor to let go of the attempt")
    pool.command(pool.worker, "resume")

    until(lambda: [run.info.status for run in runs(member.home)[1]] == ["FINISHED"], timeout=180)

    client, (run,) = runs(member.home)
    assert curve(client, run, "loss") == [(1, 1), (2, 0.5)]
    assert run.data.tags["cumulus.run_id"] == job_id
    assert "cumulus.simulated" in run.data.tags
    until(lambda: not outbox.shipper_lock(member.home).is_held(), "the shipper to end")


def test_a_sweep_installs_its_requirements_on_the_worker_and_keeps_a_files_mode(member, wheel):
    url = f"{wheel('greeting', '1.0').parent}"
    tool = member.script("#!/bin/sh\nexec python -c 'import greeting, os; print(os.environ[\"WORD\"])'\n", "run.sh")
    tool.chmod(0o755)
    given = {name: os.environ[name] for name in ("PIP_CONFIG_FILE", "PIP_NO_INDEX")} | {"PIP_FIND_LINKS": url}

    job = member.client.submit(
        command=["./run.sh"],
        cwd=member.folder,
        requirements=["greeting"],
        env=given,
        sweep={"WORD": ["a", "b"]},
        vram_gb=2,
    )

    member.finish(job.job_id)
    assert [member.output(task).splitlines()[-1] for task in job.task_ids] == ["a", "b"]


def test_a_job_runs_in_its_image(member, image_root):
    source = "import os, pathlib; pathlib.Path('/artifacts/where').write_text(os.environ['CUMULUS_ARTIFACTS'])"
    settings = 'simulated_gpus = [48]\ncontainer_runtime = "apptainer"\ncontainer_options = ["--no-privs"]'

    with member.pool.further_worker("boxes", settings):
        job_id = member.run(source, worker_image=str(image_root), vram_gb=40)

    assert member.client.get_results(job_id, "artifacts/where").read_text() == "/artifacts"


def test_data_that_a_worker_lacks_is_named(member, tmp_path, caplog):
    (data := tmp_path / "data").mkdir()
    first = member.occupy()
    job_id = member.submit("", data=[data])
    data.rmdir()
    member.dismiss(first)

    member.finish(job_id, "failed")

    assert f"{data} does not travel" in caplog.text
    assert f"could not start on desk: its data {data} is not there" in member.client.get_job(job_id).reason


def test_the_head_drains_a_worker_and_a_stopped_one_comes_back(member):
    pool, job_id = member.pool, member.occupy()
    keeper = CumulusClient(home=pool.head.home.root)
    keeper.drain("desk")
    member.wait_until(job_id, lambda job: job.reason == "Waits for a worker: desk is drained.")
    keeper.undrain()
    member.wait_for_output(job_id, "started", count=2)

    (stale := pool.worker.path / "execute" / "dir_1").mkdir()  # As of an attempt whose end HTCondor has missed.
    pool.command(pool.worker, "stop")
    shutil.rmtree(stale, ignore_errors=True)
    member.wait_until(job_id, lambda job: job.evictions == 2)
    pool.command(pool.worker, "start")

    member.wait_for_output(job_id, "started", count=3)
    member.dismiss(job_id)


def test_a_job_outlasts_the_time_after_which_htcondor_takes_a_silent_daemon_to_hang(member, request):
    of_head = member.pool.head.path / "condor_config"
    request.addfinalizer(partial(of_head.write_text, of_head.read_text()))
    of_head.write_text(f"{of_head.read_text()}SHADOW_NOT_RESPONDING_TIMEOUT = 15\n")
    with member.pool.further_worker("patient", "simulated_gpus = [48]") as worker:
        with (worker.path / "condor_config").open("a") as settings:
            settings.write("NOT_RESPONDING_TIMEOUT = 15\n")
        (startd,) = (each for each in Daemons(worker).master().children() if each.name() == "condor_startd")
        startd.kill()  # Its successor reads that.

        job_id = member.submit("import time; print('started', flush=True); time.sleep(25)", vram_gb=40)
        member.wait_until(job_id, lambda job: job.status.is_final or member.output(job_id).count("started") > 1)

    assert member.output(job_id).count("started") == 1
    assert "failed to send DC_CHILDALIVE" not in (member.pool.head.logs / "ShadowLog").read_text()


def test_a_broken_worker_does_not_swallow_jobs(member):
    settings = 'simulated_gpus = [24]\npool_folder = "/proc/none"'
    with member.pool.further_worker("broken", settings):
        job = member.client.submit(member.script(""), array=2, vram_gb=20)
        member.finish(job.job_id)

    assert {task.nodes[0] for task in member.client.list_jobs(job.job_id)} == {"desk"}
    assert any("was lost on broken" in story(member, task) for task in job.task_ids)


def test_a_job_moves_when_its_gpu_is_no_longer_lent_and_a_large_array_is_cancelled_whole(member):
    with member.pool.further_worker("two", 'simulated_gpus = [48, 48]\nallowed_gpus = ["0"]') as worker:
        job_id = member.occupy(vram_gb=40)
        array = member.submit("", vram_gb=40, array=1000, priority=1)

        worker.home.settings.write_text('simulated_gpus = [48, 48]\nallowed_gpus = ["1"]')

        member.wait_until(job_id, lambda job: (job.attempt, job.gpus) == (2, ["sim-1"]))
        assert member.client.cancel(array) == "cancelled"
        member.dismiss(job_id)
    assert "Evicted: two no longer lends that GPU" in story(member, job_id)
