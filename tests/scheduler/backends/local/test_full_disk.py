import errno
import os
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path
from types import SimpleNamespace

import pytest

import cluster as cluster_module
from cumulus_scheduler.jobs.attempts import Exit
from cumulus_scheduler.supervision.disk import Disk


def test_only_a_failure_soon_after_a_full_disk_is_put_down_to_it(tmp_path, monkeypatch):
    disk, failure, success = Disk(tmp_path), Exit("failed", "exited with status 120"), Exit("succeeded", "finished")
    assert disk.explain(failure) == failure

    with monkeypatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=2**30, free=0))
        disk.look()

    assert disk.explain(failure) == Exit("lost", "exited with status 120 (its disk was full)")
    assert disk.explain(success) == success


def test_a_record_waits_for_room_but_not_for_a_permission(tmp_path):
    errors = [OSError(errno.EACCES, "denied"), OSError(errno.ENOSPC, "full")]

    def write():
        raise errors.pop()

    with pytest.raises(PermissionError):
        Disk(tmp_path).insist(write)


def test_a_script_that_finds_no_room_on_a_disk_that_looks_fine_gets_one_more_try(cluster):
    job = cluster.client.get_job(cluster.run("open('/dev/full', 'wb', 0).write(b'x')", "failed", retries=1))

    assert job.attempt == 3
    assert job.reason.endswith("No space left on device")


ON_A_SMALL_DISK = """
import shutil, subprocess, sys
from pathlib import Path
from cluster import Cluster
from cumulus.storage.home import Home
from waiting import until

root = Path(sys.argv[1])
subprocess.run(["mount", "-t", "tmpfs", "-o", "size=48m,mode=700", "small", root / "home"], check=True)
cluster = Cluster(Home(root / "home"), root / "project")
try:
{}
finally:
    cluster.close()
"""
WRITES = """
import contextlib, os, sys, time
out = 1 if sys.argv[1] == "log" else os.open("filling", os.O_WRONLY | os.O_CREAT)
while True:
    with contextlib.suppress(OSError):
        os.write(out, b"x" * 65536)
        continue
    time.sleep(0.05)
"""


def on_a_small_disk(home, source):
    home.create()
    script = ON_A_SMALL_DISK.format(textwrap.indent(textwrap.dedent(source), "    "))
    path = os.pathsep.join([str(Path(cluster_module.__file__).parent), os.environ["PYTHONPATH"]])
    command = ["unshare", "--user", "--map-root-user", "--mount", sys.executable, "-c", script, home.root.parent]
    result = subprocess.run(command, env={**os.environ, "PYTHONPATH": path}, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("has_daemon", [True, False])
def test_a_job_that_keeps_the_disk_full_can_be_cancelled_and_cleaned_away(home, has_daemon):
    on_a_small_disk(
        home,
        f"""
        other = cluster.occupy(vram_gb=1)
        cluster.submit("", array=3, vram_gb=24, priority=1)
        writer = cluster.submit({WRITES!r}, args=["file"], vram_gb=1)
        until(lambda: shutil.disk_usage(root / "home").free == 0)
        if not {has_daemon}:
            cluster.daemon.stop()
        cluster.dismiss(other)
        assert "cancelled" in cluster.command("cancel", writer).stdout
        assert {{writer, other}}.isdisjoint(cluster.client.list_nodes()[0].gpus[0].job_ids)
        assert writer in cluster.json("clean", "--force", "--older-than", "0")
        assert shutil.disk_usage(root / "home").free > 30 * 2**20
        cluster.run("")
        """,
    )


def test_a_log_that_fills_the_disk_is_cut_and_its_job_goes_on(home):
    on_a_small_disk(
        home,
        f"""
        writer = cluster.submit("print('first', flush=True)" + {WRITES!r}, args=["log"])
        until(lambda: "since the disk was full" in cluster.command("status", writer).stdout)
        assert cluster.client.cancel(writer) == "cancelled"
        assert cluster.client.get_job(writer).attempt == 1
        assert cluster.output(writer).startswith("first")
        """,
    )


def test_a_log_past_the_limit_keeps_its_beginning_and_its_end(cluster):
    job_id = cluster.run("import os; print('first', flush=True); os.truncate(1, 2**30); print('last')")

    output = cluster.output(job_id)
    assert (output[:6], output[-5:], len(output) // 2**20) == ("first\n", "last\n", 32)
    assert "out of the middle of rank-0.log, since it had passed 1.0 GiB" in output
