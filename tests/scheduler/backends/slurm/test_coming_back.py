"""Jobs return from whatever stops them, unless somebody cancelled them."""

import signal
from dataclasses import replace

import psutil
import pytest

import mlflow_runs
from cumulus.profiles.history import History
from cumulus.tracking.shipper import ship
from cumulus.units import GIB
from cumulus_scheduler.backends.slurm import reconciliation, sbatch
from cumulus_scheduler.backends.slurm.commands import OutageError
from cumulus_scheduler.backends.slurm.ledger import Ledger
from cumulus_scheduler.jobs.attempts import Exit
from cumulus_scheduler.jobs.lifecycle import MOST_LOSSES_IN_A_ROW
from cumulus_scheduler.jobs.timeline import read_timeline
from nvidia_driver import USE_GPU
from waiting import until

pytestmark = pytest.mark.xdist_group("slurm")


def story(login, job_id):
    return [moment.message for moment in read_timeline(login.client.folder(job_id)) if moment.status]


def test_a_preempted_job_resumes_elsewhere_unattended_as_one_mlflow_run_until_scancel(login, site):
    job_id = login.count(vram_gb=4)
    ((_, first),) = login.starts(job_id)
    slurm_id = login.slurm_id(job_id)
    site.block("--partition=high", f"--nodelist={first}", "--cpus-per-task=16")
    login.unattended_output(job_id, "counting", 2)
    count, second = login.starts(job_id)[1]
    assert (count > 0, second != first, login.slurm_id(job_id)) == (True, True, slurm_id)
    assert "preempted by Slurm; it saved a checkpoint" in story(login, job_id)

    site.run("scancel", slurm_id)
    login.unattended(job_id, lambda entry: entry.ended_at or entry.attempt > 2)
    report = login.client.get_job(job_id)
    assert (report.status, report.attempt, report.evictions) == ("cancelled", 2, 1)
    (request, *_) = (login.home.shipping / "outbox").iterdir()
    assert request.resolve() == login.client.folder(job_id).path
    mlflow_runs.prepare_database(login.home)
    ship(login.home, login.client.folder(job_id))
    _, (run,) = mlflow_runs.runs(login.home)
    assert (run.info.status, run.data.tags["slurm.job_id"]) == ("KILLED", slurm_id)


def test_one_task_of_an_array_is_requeued_without_its_siblings(login, site):
    array = login.count(wait=False, vram_gb=2, array=3, max_concurrent=3)
    tasks = [f"{array}_{index}" for index in range(3)]
    for task in tasks:
        login.wait_for_output(task, "counting")
    # The last task has the array's own id. It puts itself back, and the first is put back from outside.
    site.run("scancel", "--signal=USR1", login.slurm_id(tasks[2]))
    site.run("scontrol", "requeue", login.slurm_id(tasks[0]))
    for task in tasks[::2]:
        login.unattended_output(task, "counting", 2)
        assert login.starts(task)[1][0] > 0
    login.dismiss(array)
    assert [(job.attempt, job.evictions) for job in login.client.list_jobs(array)] == [(2, 1), (1, 0), (2, 1)]
    assert site.show(login.slurm_id(tasks[1]), "ArrayTaskID") == "1"


def test_at_the_time_limit_only_a_job_that_saved_goes_on(login, site):
    assert "#SBATCH --signal=TERM@60\n" in login.client.dry_run(login.script("pass"), time_limit="1h").placement
    plain, saver = login.occupy(vram_gb=2, time_limit="1h"), login.count(vram_gb=2, time_limit="1h")
    # The hour passes, and the warning comes. Slurm would send it only at its next check, up to 30 s later.
    for slurm_id in map(login.slurm_id, (saver, plain)):
        site.run("scontrol", "update", f"JobId={slurm_id}", "TimeLimit=2")
        site.run("scancel", "--signal=TERM", f"{slurm_id}.0")
    login.unattended_output(saver, "counting", 2)
    assert "reached its time limit; it saved a checkpoint" in story(login, saver)
    assert login.starts(saver)[1][0] > 0
    login.finish(plain, "failed")
    assert "saved no checkpoint" in login.client.get_job(plain).reason


def test_a_stale_copy_on_a_lost_node_is_stopped_and_harms_nothing(login, site):
    job_id = login.count(vram_gb=4)
    ((_, lost),) = login.starts(job_id)
    stale = [process for process in login.processes() if "SLURM_JOB_ID" in process.environ()]
    # Cut off from the controller, it would hear nothing of what follows.
    deaf = [process for process in stale if process.name() == "srun" or ".slurm.batch" in " ".join(process.cmdline())]
    for process in deaf:
        process.suspend()
    with site.without(lost):
        site.set_state(lost, "DOWN")
        login.unattended_output(job_id, "counting", 2)
        count, node = login.starts(job_id)[1]
        assert (count > 0, node != lost) == (True, True)
        (script,) = login.processes(job_id)
        assert script not in stale
        for process in deaf:
            process.resume()
        assert not psutil.wait_procs(deaf, timeout=90)[1]
    login.dismiss(job_id)
    assert login.client.get_job(job_id).attempt == 2


def test_out_of_memory_brings_a_larger_share_and_then_a_larger_card(login, driver):
    driver.plug(24, 24)
    source = f"""{USE_GPU}
    print(os.environ["SLURMD_NODENAME"], os.environ["CUMULUS_VRAM_LIMIT_BYTES"] or "whole")
    if os.environ["CUMULUS_ATTEMPT"] == "1":
        use(14.5)
        time.sleep(999)
    if os.environ["SLURMD_NODENAME"] != "n3":
        raise RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB")
    """
    job_id = login.submit(source, vram_gb=14)
    login.unattended(job_id, lambda entry: entry.ended_at)
    shares = [line.split()[1] for line in login.output(job_id).splitlines() if line[:2] in ("n1", "n2", "n3")]
    assert shares == [str(14 * GIB), str(22 * GIB), "whole"]
    assert not login.home.history.exists()
    report = login.client.get_job(job_id)
    assert (report.status, report.vram_bytes) == ("succeeded", 80 * GIB)
    assert [(each.oom, each.device_bytes) for each in History(login.home.history).profiles()] == [(True, 14.5 * GIB)]


def test_crash_loops_end(login, site):
    retried = login.submit("raise SystemExit(3)", gpu_count=0, retries=1)
    killed = login.occupy(gpu_count=0)
    # Eight earlier losses are written in, since Slurm takes seconds over each.
    ledger, now = Ledger(login.client.folder(killed)), login.entry(killed)
    for attempt in range(MOST_LOSSES_IN_A_ROW - 2):
        ledger.create(replace(now, attempt=-attempt, exit=Exit("lost", "was killed")))
    ledger.create(now)
    for count in (1, 2):
        login.unattended_output(killed, "started", count)
        login.supervisor(killed).kill()
    for job_id, words in ((retried, "status 3"), (killed, "10 times in a row")):
        login.finish(job_id, "failed")
        report = login.client.get_job(job_id)
        assert (report.attempt, words in report.reason) == (2, True)
    until(lambda: not site.queue())


def test_cancelled_jobs_leave_slurm_and_stay_away(login, site):
    running = login.count(vram_gb=30)
    waiting, dropped = (login.occupy(wait=False, vram_gb=30) for _ in range(2))
    site.run("scancel", login.slurm_id(dropped))
    assert [login.client.cancel(job_id) for job_id in (waiting, running)] == ["cancelled"] * 2
    login.finish(dropped, "cancelled")
    until(lambda: not site.queue())
    assert [login.client.get_job(job_id).attempt for job_id in (running, waiting, dropped)] == [1, 0, 0]
    assert not login.processes(running)


def test_hold_and_drain_evict_and_the_job_goes_on_elsewhere(login, site):
    job_id = login.count(vram_gb=4)
    ((_, first),) = login.starts(job_id)
    waiting = login.occupy(wait=False, vram_gb=4, sbatch_options={"begin": "now+600"})
    place = login.slurm_id(waiting)
    login.client.drain(first)
    assert (login.slurm_id(waiting), site.excluded(place)) == (place, first)
    login.unattended_output(job_id, "counting", 2)
    assert login.starts(job_id)[1][1] != first
    login.client.undrain(first)
    assert site.excluded(place) == ""

    login.client.hold(job_id)
    login.wait_until(job_id, lambda job: job.status == "pending" and job.held)
    until(lambda: "JobHeldUser" in site.queue("%r", "PD"))
    login.client.release(job_id)
    login.unattended_output(job_id, "counting", 3)
    login.dismiss(job_id)
    counts = [count for count, _ in login.starts(job_id)]
    assert counts[0] < counts[1] < counts[2]


def test_jobs_outlast_a_controller_restart(login, site):
    finishing, stopped, cancelled = (login.count(wait=False, vram_gb=2) for _ in range(3))
    for job_id in (finishing, stopped, cancelled):
        login.wait_for_output(job_id, "counting")
    supervisor = login.supervisor(stopped)
    with site.without("slurmctld"):
        login.open_gate(finishing)
        supervisor.send_signal(signal.SIGTERM)
        login.unattended(finishing, lambda entry: entry.status == "succeeded")
        login.client.cancel(cancelled, wait=False)
        report = login.client.get_job(stopped)
        assert (report.status, "Unable to contact slurm controller" in report.reason) == ("running", True)
    login.unattended_output(stopped, "counting", 2)
    login.dismiss(stopped)
    login.finish(cancelled, "cancelled")
    assert [job.attempt for job in login.client.list_jobs()] == [1, 2, 1]


@pytest.mark.parametrize("has_arrived", [True, False])
def test_a_submit_that_gets_no_answer_runs_once(login, site, monkeypatch, has_arrived):
    real = sbatch.run

    def unanswered(*argv, **options):
        if has_arrived:
            real(*argv, **options)
        raise OutageError("Slurm says: sbatch: error: Socket timed out on send/recv operation")

    site.set_state("n3", "DRAIN")
    with monkeypatch.context() as patch:
        patch.setattr(sbatch, "run", unanswered)
        job_id = login.submit("print('ran')", vram_gb=30)
    login.client.get_job(job_id)
    assert len(site.queue()) == has_arrived
    monkeypatch.setattr(reconciliation, "DOUBT_SECONDS", 0)
    login.wait_until(job_id, lambda job: job.reason.startswith("Slurm job"))
    assert site.queue() == [login.slurm_id(job_id)]

    # Even a copy that does get in runs nothing.
    (script,) = site.queue("%o")
    copy = site.run("sbatch", "--parsable", "--gres=none", "--constraint=ib", script)
    until(lambda: site.show(copy, "State") == "COMPLETED")
    assert login.output(job_id) == ""
    site.set_state("n3", "RESUME")
    login.finish(job_id)
    assert login.output(job_id) == "ran\n"


def test_jobs_that_slurm_has_forgotten_are_settled_from_their_folders(login, site):
    done, running = login.run("pass", gpu_count=0), login.count(vram_gb=30)
    waiting = login.occupy(wait=False, vram_gb=30)
    site.run("scancel", login.slurm_id(waiting))
    until(lambda: "saved the state" in [moment.message for moment in read_timeline(login.client.folder(running))])
    login.kill_everything()
    with site.without("slurmctld", "-c"):
        pass
    login.wait_for_output(running, "counting", 2)
    assert login.starts(running)[1][0] > 0
    login.dismiss(running)
    assert [login.client.get_status(job_id) for job_id in (done, waiting)] == ["succeeded", "cancelled"]
    assert "most likely through scancel" in login.client.get_job(waiting).reason
