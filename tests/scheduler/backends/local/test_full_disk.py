import errno
import shutil
from types import SimpleNamespace

import pytest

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
