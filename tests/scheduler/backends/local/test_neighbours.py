import fcntl
import os
import stat
import subprocess
import sys
import tempfile
import textwrap
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from cluster import Cluster
from cumulus.storage.home import Home
from cumulus.units import GIB
from cumulus_scheduler.backends.local.daemon import Daemon
from cumulus_scheduler.backends.local.queue import Queue
from cumulus_scheduler.backends.local.reservations import Compute, Reservations, Wish
from cumulus_scheduler.backends.local.turns import NEXT_TURN
from nvidia_driver import USE_GPU
from waiting import until


@pytest.fixture
def colleague(real_gpus, tmp_path):
    other = Cluster(Home(tmp_path / "other-home"), tmp_path / "other-project")
    real_gpus(other)
    yield other
    other.close()


def gpus(cluster):
    return cluster.client.list_nodes()[0].gpus


def test_jobs_see_only_their_own_allowed_gpu(cluster, driver, real_gpus):
    driver.plug(24, 24, 24)
    real_gpus(allowed_gpus=[2])

    job_id = cluster.run(
        "import os; print(*map(os.getenv, ['CUMULUS_GPUS', 'CUDA_VISIBLE_DEVICES', 'CUDA_DEVICE_ORDER']))",
        env={"CUDA_DEVICE_ORDER": "FASTEST_FIRST"},
    )

    assert cluster.output(job_id) == "GPU-2 2 PCI_BUS_ID\n"
    assert [gpu.id for gpu in gpus(cluster)] == ["GPU-2"]


@pytest.mark.parametrize("view", [{}, {"size_shown": False}, {"shown_pid": 2**22 + 5}], ids=str)
def test_memory_that_another_program_uses_is_not_offered(cluster, driver, real_gpus, view):
    program = driver.start_program(16, **view)

    large = cluster.submit("", vram_gb=10)
    cluster.run("", vram_gb=8)

    assert cluster.client.get_status(large) == "pending"
    assert gpus(cluster)[0].foreign_bytes == 16 * GIB
    program.kill()
    cluster.finish(large)


def test_what_our_own_job_uses_is_not_counted_twice(cluster, real_gpus):
    job_id = cluster.submit(USE_GPU + "    use(11); print('started'); time.sleep(600)", vram_gb=12)
    cluster.wait_for_output(job_id, "started")

    (gpu,) = gpus(cluster)
    assert (gpu.used_bytes, gpu.reserved_bytes, gpu.foreign_bytes) == (11 * GIB, 12 * GIB, 0)
    cluster.run("", vram_gb=12)


def test_a_workstations_owner_gets_the_gpu_back_and_the_job_returns_after(cluster, driver, real_gpus):
    real_gpus(yield_to_owner=True, owner_idle_seconds=0.5)
    job_id = cluster.occupy(vram_gb=2)

    game = driver.start_program(3)
    cluster.wait_until(job_id, lambda job: job.status == "pending")
    assert gpus(cluster)[0].unavailable == "in use by its owner"

    game.kill()
    cluster.dismiss(job_id)


def test_the_job_of_a_gpu_that_falls_off_the_bus_moves_to_another(cluster, driver, real_gpus):
    driver.plug(24, 24)
    job_id = cluster.occupy(preemptible=False)
    (first,) = cluster.client.get_job(job_id).gpus

    driver.lose(first.removeprefix("GPU-"))

    assert cluster.wait_until(job_id, lambda job: job.attempt == 2).gpus != [first]
    cluster.dismiss(job_id)


def test_one_failed_reading_of_the_driver_evicts_nothing(cluster, driver, real_gpus):
    job_id = cluster.occupy()
    cluster.daemon.stop()

    with Queue(cluster.home) as queue:
        daemon = Daemon(cluster.home, queue)
        driver.lose(0)
        daemon.run_pass()
        driver.plug(24)
        daemon.run_pass()

    cluster.dismiss(job_id)
    assert cluster.client.get_job(job_id).attempt == 1


def test_a_crash_that_a_lost_gpu_caused_is_not_the_scripts_failure(cluster, driver, real_gpus):
    driver.plug(24, 24)
    source = """
        import os
        if os.environ["CUMULUS_ATTEMPT"] == "1":
            print("lost", os.environ["CUMULUS_GPUS"][-1], file=open(os.environ["NVML_STAND_IN"], "a"))
            raise RuntimeError("CUDA error: unspecified launch failure")
    """

    assert cluster.client.get_job(cluster.run(source)).attempt == 2


def test_another_users_share_holds_even_while_their_daemon_is_down(cluster, colleague, tmp_path):
    theirs = colleague.occupy(vram_gb=16, name="secret-project", priority=1)
    colleague.daemon.stop()

    ours = cluster.submit("", vram_gb=16, priority=10)
    cluster.run("", vram_gb=8)

    assert cluster.client.get_status(ours) == "pending"
    published = [path for path in (tmp_path / "shares").glob("*-share-*") if str(16 * GIB) in path.read_text()]
    assert [stat.S_IMODE(path.stat().st_mode) for path in published] == [0o644]
    assert not any(word in published[0].name + published[0].read_text() for word in ("secret", theirs, "home"))
    colleague.dismiss(theirs)
    cluster.finish(ours)


def test_two_daemons_that_race_never_book_the_same_memory(cluster, colleague, tmp_path):
    source = """
        import fcntl, os, time
        with open(os.environ["THE_GPU"], "w") as gpu:
            fcntl.flock(gpu, fcntl.LOCK_EX | fcntl.LOCK_NB)
            time.sleep(0.1)
    """

    def run_array(user):
        return user.run(source, array=4, vram_gb=16, env={"THE_GPU": str(tmp_path / "the-gpu")})

    with ThreadPoolExecutor() as pool:
        arrays = list(pool.map(run_array, [cluster, colleague]))

    assert [cluster.client.get_status(arrays[0]), colleague.client.get_status(arrays[1])] == ["succeeded"] * 2


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to become another user")
def test_another_user_sees_a_share_but_can_neither_change_it_nor_enter_the_home():
    with tempfile.TemporaryDirectory(dir="/tmp") as name:
        folder = Path(name)
        folder.chmod(0o1777)
        home = Home(folder / "home").create()
        descriptor = Reservations(folder, home).publish({"GPU-0": 5})
        (share,) = folder.glob("cumulus-share-*")
        code = f"""
            import os, pathlib, pytest
            from cumulus.storage.home import Home
            from cumulus_scheduler.backends.local.reservations import Reservation, Reservations
            os.setgroups([]); os.setgid(65534); os.setuid(65534)
            share, home = pathlib.Path({str(share)!r}), pathlib.Path({str(home.root)!r})
            assert Reservations(share.parent, Home(home)).read() == [Reservation({{"GPU-0": 5}}, None, False)]
            for forbidden in (share.unlink, lambda: share.write_text(""), lambda: os.listdir(home)):
                pytest.raises(PermissionError, forbidden)
        """
        result = subprocess.run([sys.executable, "-c", textwrap.dedent(code)], capture_output=True, text=True)
        os.close(descriptor)

    assert result.returncode == 0, result.stderr


def test_a_share_ends_with_its_holder_and_rubbish_in_the_folder_is_passed_over(home, tmp_path):
    folder = tmp_path / "shares"
    reservations = Reservations(folder, home)
    descriptor = reservations.publish({"GPU-0": 5})
    os.mkfifo(folder / "cumulus-share-pipe")
    (folder / "cumulus-share-folder").mkdir()
    with (folder / "cumulus-share-rubbish").open("w") as rubbish:
        fcntl.flock(rubbish, fcntl.LOCK_EX)
        print('{"format_version": 1, "gpu_bytes": [1]}', file=rubbish, flush=True)

        assert [share.gpu_bytes for share in reservations.read()] == [{"GPU-0": 5}]

    os.close(descriptor)
    until(lambda: reservations.read() == [])


@pytest.mark.parametrize("size", [{}, {"vram_gb": 20}, {"gpu_count": 0, "cpus": len(os.sched_getaffinity(0))}], ids=str)
def test_users_take_turns(cluster, colleague, size):
    first = cluster.occupy(**size)
    tasks = cluster.submit("", array=3, **size)
    theirs = [colleague.submit("", **size) for _ in range(2)]
    colleague.wait_until(theirs[1], lambda job: job.reason.startswith("Needs"))
    until(lambda: NEXT_TURN in cluster.client.get_job(f"{tasks}_0").reason)

    cluster.dismiss(first)
    cluster.finish(tasks)
    colleague.finish(theirs[1])

    jobs = [*cluster.client.list_jobs(tasks), *map(colleague.client.get_job, theirs)]
    order = [job.job_id in theirs for job in sorted(jobs, key=lambda job: job.started_at)]
    assert order == [True, False, True, False, False]


@pytest.mark.parametrize(
    ("size", "words"),
    [
        ({"sm_percent": 60}, "a share of the compute"),
        ({"cpus": len(os.sched_getaffinity(0))}, "CPU core"),
        ({"memory_request": str(psutil.virtual_memory().total * 3 // 5)}, "of RAM"),
    ],
    ids=["compute", "cores", "RAM"],
)
def test_nothing_is_booked_twice_across_users(cluster, colleague, size, words):
    ours = cluster.occupy(vram_gb=1, **size)
    theirs = colleague.submit("", vram_gb=1, **size)

    assert words in colleague.wait_until(theirs, lambda job: "other people hold" in job.reason).reason.split("hold")[1]
    colleague.run("", vram_gb=1)
    cluster.dismiss(ours)
    colleague.finish(theirs)


@pytest.mark.parametrize(("age", "silence", "is_kept"), [(0, 0, True), (0, 100, False), (4000, 0, False)])
def test_room_is_not_kept_for_a_stuck_daemon_or_for_ever(cluster, driver, real_gpus, tmp_path, age, silence, is_kept):
    driver.plug(24, 24)
    cluster.occupy(preemptible=False)
    times = {"last_start": 0, "since": time.time() - age, "renewed_at": time.time() - silence}
    wish = Wish(gpu_count=2, gpu_ids=["GPU-0", "GPU-1"], gpu_bytes=None, compute=Compute(), **times)
    descriptor = Reservations(tmp_path / "shares", Home(tmp_path / "other-home")).publish_wish(wish)

    job_id = cluster.submit("")
    if is_kept:
        cluster.wait_until(job_id, lambda job: NEXT_TURN in job.reason)
    else:
        cluster.finish(job_id, timeout=50)
    os.close(descriptor)
