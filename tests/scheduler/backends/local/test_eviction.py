import pytest

from cumulus import InputError
from cumulus.units import GIB
from cumulus_scheduler.jobs.timeline import read_timeline

COUNTER = """
    import os, pathlib, time
    from cumulus import CumulusJob

    with CumulusJob() as job:
        seen = job.checkpoint.get("seen", [])
        for epoch in range(job.start_epoch, 6):
            if epoch == 3 and not job.is_resumed:
                pathlib.Path("best.txt").write_text("from before the eviction")
                pathlib.Path(os.environ["CUMULUS_ARTIFACTS"], "curve.txt").write_text("also from before")
                print("in a long epoch")
                time.sleep(600)
            seen.append(epoch)
            job.state = {"epoch": epoch, "seen": seen}
    print("saw", seen)
"""

STUBBORN = """
    import os, signal, subprocess, sys, time
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    # A grandchild with no parent, in a session of its own.
    subprocess.run([sys.executable, "-c", "import os, time; os.setsid(); os.fork() or time.sleep(600)"])
    print("started")
    time.sleep(600)
"""


def test_jobs_share_a_gpu_while_they_fit_and_the_next_says_why_it_waits(cluster):
    first, second = cluster.occupy(vram_gb=10), cluster.occupy(vram_gb=10)
    third = cluster.occupy(wait=False, vram_gb=10)

    waiting = cluster.wait_until(third, lambda job: "10.0 GiB" in job.reason)
    (gpu,) = cluster.client.list_nodes()[0].gpus
    assert (waiting.status, gpu.reserved_bytes, gpu.job_ids) == ("pending", 20 * GIB, [first, second])
    cluster.dismiss(first, third, second)


def test_an_urgent_job_evicts_only_the_lowest_which_resumes_with_its_state_and_files(cluster):
    neighbour = cluster.occupy(vram_gb=8, priority=4)
    victim = cluster.submit(COUNTER, vram_gb=8, priority=2)
    cluster.wait_for_output(victim, "in a long epoch")

    urgent = cluster.occupy(vram_gb=12, priority=8)
    assert cluster.client.get_status(victim) == "pending"
    cluster.dismiss(urgent)
    cluster.finish(victim)

    assert "saw [0, 1, 2, 3, 4, 5]" in cluster.output(victim)
    assert sorted(cluster.client.get_results(victim)) == ["artifacts/curve.txt", "best.txt"]
    story = [moment for moment in read_timeline(cluster.client.folder(victim)) if moment.status]
    assert [moment.status for moment in story] == ["pending", "running", "preempted", "pending", "running", "succeeded"]
    assert urgent in story[2].message
    assert "it saved a checkpoint" in story[2].message
    assert cluster.client.get_job(neighbour).attempt == 1


def test_a_rank_that_starts_late_does_not_resume_from_its_own_attempt(cluster):
    cluster.configure(simulated_gpus=[24, 24])
    source = """
        import os, time
        from cumulus import CumulusJob

        while os.environ["RANK"] == "1" and not os.path.exists("saved"):
            time.sleep(0.02)
        with CumulusJob() as job:
            print(job.is_resumed)
            job.state = {"epoch": 0}
        open("saved", "w")
    """

    assert cluster.client.folder(cluster.run(source, gpu_count=2)).log(1).read_text() == "False\n"


def test_exit_0_on_the_signal_does_not_count_as_finishing(cluster):
    victim = cluster.submit(
        """
        import os, signal, time
        signal.signal(signal.SIGTERM, lambda *_: exit(0))
        print("started")
        time.sleep(600 if os.environ["CUMULUS_ATTEMPT"] == "1" else 0)
        print("all done")
        """,
        priority=1,
    )
    cluster.wait_for_output(victim, "started")

    cluster.run("", priority=9)
    cluster.finish(victim)

    assert "all done" in cluster.output(victim)


@pytest.mark.parametrize(
    ("resident", "priority"), [({"priority": 1, "preemptible": False}, 10), ({"priority": 7}, 9), ({"priority": 5}, 5)]
)
def test_some_jobs_do_not_yield(cluster, resident, priority):
    job_id = cluster.occupy(**resident)
    newcomer = cluster.submit("", priority=priority)
    cluster.wait_until(newcomer, lambda job: "Not yet seen" not in job.reason)

    cluster.dismiss(job_id)
    cluster.finish(newcomer)
    assert cluster.client.get_job(job_id).attempt == 1


def test_a_job_that_is_back_from_an_eviction_gets_its_minimum_run_time(cluster):
    cluster.configure(minimum_run_seconds=3600)
    victim = cluster.occupy(priority=1)
    cluster.run("", priority=9)
    cluster.wait_for_output(victim, "started", count=2)

    second = cluster.submit("", priority=9)
    cluster.wait_until(second, lambda job: "Not yet seen" not in job.reason)
    cluster.dismiss(victim)

    assert cluster.client.get_job(victim).evictions == 1


@pytest.mark.parametrize("how", ["cancel", "evict"])
def test_a_job_that_ignores_the_signal_leaves_no_process_behind(cluster, how):
    cluster.configure(grace_seconds=0.3)
    job_id = cluster.submit(STUBBORN, priority=1)
    cluster.wait_for_output(job_id, "started")
    assert len(cluster.processes(job_id)) == 2

    if how == "cancel":
        assert cluster.client.cancel(job_id) == "cancelled"
    else:
        cluster.occupy(priority=9)

    assert cluster.processes(job_id) == []


def test_cancelling_a_waiting_job_is_at_once_and_an_ended_one_stays_as_it_is(cluster):
    ended, _ = cluster.run(""), cluster.occupy()
    waiting = cluster.submit("")

    assert cluster.client.cancel(waiting, wait=False) == "cancelled"
    assert cluster.client.cancel(ended) == "succeeded"
    with pytest.raises(InputError, match="has ended"):
        cluster.client.hold(ended)


def test_a_held_job_gives_way_until_it_is_released(cluster):
    job_id = cluster.occupy()

    cluster.client.hold(job_id)
    cluster.run("")
    cluster.run("")

    held = cluster.client.get_job(job_id)
    assert (held.status, held.held, held.attempt) == ("pending", True, 1)
    cluster.client.release(job_id)
    cluster.dismiss(job_id)


def test_a_raised_priority_takes_effect_at_once(cluster):
    resident, waiting = cluster.occupy(), cluster.submit("", priority=1)

    cluster.client.set_priority(waiting, 9)

    cluster.finish(waiting)
    assert cluster.client.get_job(resident).evictions == 1


def test_a_gpu_that_leaves_allowed_gpus_lets_a_job_that_is_not_preemptible_finish(cluster):
    protected, other = cluster.occupy(vram_gb=8, preemptible=False), cluster.occupy(vram_gb=8)

    cluster.configure(simulated_gpus=[24], allowed_gpus=[1])

    cluster.wait_until(other, lambda job: job.status == "pending")
    cluster.dismiss(protected)
    assert cluster.client.get_job(protected).evictions == 0


def test_a_drained_gpus_job_moves_to_another_or_waits_for_undrain(cluster):
    cluster.configure(simulated_gpus=[24, 24])
    job_id = cluster.occupy()
    (first,) = cluster.client.get_job(job_id).gpus

    cluster.client.drain(first)
    assert cluster.wait_until(job_id, lambda job: job.attempt == 2).gpus != [first]
    cluster.client.drain()
    cluster.wait_until(job_id, lambda job: job.status == "pending" and "drained" in job.reason)
    cluster.client.undrain()
    cluster.dismiss(job_id)


def test_the_workers_of_a_script_that_launches_its_own_get_the_signal_and_time_to_save(cluster):
    worker = cluster.script(COUNTER, "worker.py")
    job_id = cluster.submit("import subprocess, sys; subprocess.run([sys.executable, sys.argv[1]])", args=[str(worker)])
    cluster.wait_for_output(job_id, "in a long epoch")

    cluster.client.hold(job_id)

    cluster.wait_until(job_id, lambda job: job.status == "pending")
    assert any("it saved a checkpoint" in moment.message for moment in read_timeline(cluster.client.folder(job_id)))
