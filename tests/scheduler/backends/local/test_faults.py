import os
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing

import psutil
import pytest

from cumulus import CumulusError
from cumulus_scheduler.jobs.lifecycle import MOST_LOSSES_IN_A_ROW
from waiting import until


def kill_daemon(cluster):
    os.kill(cluster.daemon.pid(), signal.SIGKILL)
    until(lambda: cluster.daemon.pid() is None)


def test_a_job_outlives_its_daemon_and_the_next_daemon_keeps_its_share(cluster):
    job_id = cluster.occupy(vram_gb=16)
    kill_daemon(cluster)

    second = cluster.submit("", vram_gb=16)
    cluster.run("", vram_gb=8)

    assert cluster.client.get_status(second) == "pending"
    cluster.dismiss(job_id)
    cluster.finish(second)
    assert cluster.client.get_job(job_id).attempt == 1


def test_a_job_that_ends_while_no_daemon_runs_has_succeeded_once(cluster):
    job_id = cluster.occupy()
    supervisor = cluster.supervisor(job_id)
    kill_daemon(cluster)

    cluster.open_gate(job_id)
    until(lambda: supervisor not in cluster.processes())

    cluster.finish(job_id)
    assert cluster.output(job_id).count("started") == 1


def test_a_killed_supervisors_job_is_ended_before_it_runs_again(cluster):
    source = """
        import fcntl, os, time
        lock = open("only-one", "w")
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        print("started")
        time.sleep(600 if os.environ["CUMULUS_ATTEMPT"] == "1" else 0)
    """
    job_id = cluster.submit(source)
    cluster.wait_for_output(job_id, "started")

    cluster.supervisor(job_id).kill()

    cluster.finish(job_id)
    assert cluster.client.get_job(job_id).attempt == 2


def test_the_supervisor_that_is_kept_ready_may_be_killed_and_ends_with_its_daemon(cluster):
    daemon = psutil.Process(cluster.daemon.start())
    (first,) = until(daemon.children)
    first.kill()
    until(lambda: not first.is_running())

    assert cluster.client.get_job(cluster.run("")).attempt == 1
    (ready,) = until(lambda: len(children := daemon.children()) == 1 and children)
    job_id = cluster.occupy()
    assert cluster.supervisor(job_id) == ready

    cluster.dismiss(job_id)
    kill_daemon(cluster)
    until(lambda: not cluster.processes())


def test_after_a_reboot_the_next_command_sets_everything_going_again(cluster):
    running, waiting = cluster.occupy(), cluster.submit("")

    cluster.kill_everything()

    cluster.wait_for_output(running, "started", count=2)
    cluster.dismiss(running)
    cluster.finish(waiting)


def test_a_cancellation_survives_a_reboot(cluster):
    job_id = cluster.submit("import signal, time; signal.signal(15, signal.SIG_IGN); print('up'); time.sleep(600)")
    cluster.wait_for_output(job_id, "up")
    cluster.client.cancel(job_id, wait=False)

    cluster.kill_everything()

    cluster.finish(job_id, "cancelled")
    assert cluster.client.get_job(job_id).attempt == 1


def test_a_killed_job_runs_again_but_not_for_ever(cluster):
    job = cluster.client.get_job(cluster.run("import os; os.kill(os.getpid(), 9)", expect="failed"))

    assert (job.attempt, job.reason) == (MOST_LOSSES_IN_A_ROW, "was killed by SIGKILL, 10 times in a row")


def test_a_job_whose_folder_is_damaged_fails_with_the_cause_and_stops_no_other(cluster):
    blocker, damaged, sound = cluster.occupy(), cluster.submit(""), cluster.submit("")
    (cluster.client.folder(damaged).path / "job.json").write_text("{")

    cluster.dismiss(blocker)

    cluster.finish(sound)
    cluster.finish(damaged, "failed")
    assert "job.json is damaged" in cluster.client.get_job(damaged).reason


@pytest.mark.parametrize("name", ["job.json", "events/scheduler.jsonl", "attempts/1/node-0/stop.json", "attempts"])
def test_no_damage_to_a_running_jobs_folder_holds_up_the_others(cluster, name):
    damaged = cluster.occupy(vram_gb=8)
    path = cluster.client.folder(damaged).path / name
    if path.suffix == ".json":
        path.write_text('{"format_version": 1}')
    elif path.is_dir():
        path.rename(path.with_name("moved"))
        path.touch()
    else:
        path.unlink()
        path.mkdir()

    cluster.client.cancel(damaged, wait=False)
    cluster.open_gate(damaged)

    cluster.finish(cluster.submit(""), timeout=20)
    assert cluster.client.get_status(damaged).is_final
    assert cluster.daemon.log.read_text().count("Ready") == 1


def test_twenty_clients_that_submit_at_once_get_one_daemon_and_each_job_runs_once(cluster, tmp_path):
    script = cluster.script("import os; print(os.environ['CUMULUS_JOB_ID'], file=open(os.environ['LEDGER'], 'a'))")
    code = (
        "import sys; from cumulus import CumulusClient; client = CumulusClient(); print(flush=True); input();"
        "print(client.submit(sys.argv[1], vram_gb=6, env={'LEDGER': sys.argv[2]}).job_id)"
    )
    argv = [sys.executable, "-c", code, script, tmp_path / "ledger"]
    clients = [subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) for _ in range(20)]
    for client in clients:
        client.stdout.readline()
    for client in clients:
        print(file=client.stdin, flush=True)

    job_ids = [client.communicate()[0].strip() for client in clients]

    for job_id in job_ids:
        cluster.finish(job_id)
    assert sorted((tmp_path / "ledger").read_text().split()) == sorted(set(job_ids))
    assert cluster.daemon.log.read_text().count("Ready") == 1


def test_a_queue_that_is_moved_away_under_its_daemon_is_begun_again(cluster, tmp_path):
    cluster.run("")

    cluster.home.queue.rename(tmp_path / "old.db")
    until(lambda: not cluster.daemon.lock.is_held())

    cluster.run("")


def test_a_queue_from_a_later_release_is_refused_and_left_alone(cluster):
    with closing(sqlite3.connect(cluster.home.queue)) as database:
        database.execute("PRAGMA user_version = 99")
    before = cluster.home.queue.read_bytes()

    with pytest.raises(CumulusError, match=r"format version 99.*Upgrade Cumulus"):
        cluster.submit("")

    assert cluster.home.queue.read_bytes() == before
    assert list(cluster.home.jobs.glob("*")) == []
