import os
import subprocess
import sys
import textwrap

import pytest

from cumulus.runs.attempt import Attempt
from cumulus.storage.run_folder import RunFolder
from cumulus.tracking.events import read_profiles
from cumulus.units import GIB
from cumulus.vram import STARTUP_FOLDER
from cumulus.vram.nvml import read_gpus
from gpu import HOLDINGS, ON_STAND_IN

pytestmark = pytest.mark.cuda

SHARE = 4 * GIB
ALLOCATORS = ["native", "cudaMallocAsync"]


def run_as_job(tmp_path, source, *, gpus=1, allocator="native", expect=0):
    """Run a script that knows nothing of the guard. Returns its errors and its profiles."""
    folder = RunFolder(tmp_path)
    attempt = Attempt(folder=folder, number=1, checkpoint_url=str(tmp_path), vram_limit_bytes=SHARE)
    environment = {
        **os.environ,
        **attempt.to_environment(),
        "PYTHONPATH": f"{STARTUP_FOLDER}{os.pathsep}{os.environ['PYTHONPATH']}",
        "CUDA_VISIBLE_DEVICES": ",".join(gpu.uuid for gpu in read_gpus()[:gpus]),
        "PYTORCH_CUDA_ALLOC_CONF": f"backend:{allocator}",
    }
    (script := tmp_path / "script.py").write_text(textwrap.dedent(HOLDINGS) + textwrap.dedent(source))
    result = subprocess.run([sys.executable, script], env=environment, capture_output=True, text=True)
    assert result.returncode == expect, result.stderr
    return result.stderr, read_profiles(folder)


def test_an_unchanged_script_is_profiled(tmp_path):
    _, (profile,) = run_as_job(tmp_path, "torch.empty(2**30, dtype=torch.uint8, device='cuda')")

    assert (profile.allocated_bytes, profile.complete, profile.gpu_name) == (GIB, True, read_gpus()[0].name)
    assert profile.device_bytes is None or profile.device_bytes > profile.reserved_bytes
    assert profile.is_stand_in == ON_STAND_IN


@pytest.mark.parametrize("allocator", ALLOCATORS)
def test_an_unchanged_script_cannot_take_more_than_its_share(tmp_path, allocator):
    source = f"torch.empty({SHARE}, dtype=torch.uint8, device='cuda')"

    errors, (profile,) = run_as_job(tmp_path, source, allocator=allocator, expect=1)

    assert "OutOfMemoryError" in errors
    assert (profile.oom, profile.complete, profile.limit_bytes) == (True, False, SHARE)


@pytest.mark.usefixtures("listed_processes")
def test_the_cap_follows_what_is_held_outside_the_allocator_until_the_script_sets_its_own(tmp_path):
    source = f"""
        torch.empty(1, device="cuda")
        cuda_malloc(2**30)
        wait_until(lambda: abs(cap_bytes() + held_bytes() - torch.cuda.memory_reserved() - {SHARE}) < 2**20)

        from cumulus.vram import cap

        torch.cuda.set_per_process_memory_fraction(0.01)
        own = cap_bytes()
        cuda_malloc(2**28)
        readings, read = [], cap.process_bytes
        cap.process_bytes = lambda uuid: readings.append(uuid) or read(uuid)
        wait_until(lambda: len(readings) > 1)
        assert cap_bytes() == own
    """

    _, (profile,) = run_as_job(tmp_path, source)

    assert profile.device_bytes > GIB > profile.reserved_bytes


@pytest.mark.usefixtures("two_gpus")
@pytest.mark.parametrize(("allocator", "start_method"), [("native", "spawn"), ("cudaMallocAsync", "fork")])
def test_ranks_that_a_script_starts_are_capped_and_keep_off_each_others_gpus(tmp_path, allocator, start_method):
    source = f"""
        def work(rank):
            torch.cuda.set_device(rank)
            torch.empty(1, device="cuda")
            wait_until(lambda: cap_bytes(rank) < {SHARE})
            with open(f"{tmp_path}/{{rank}}", "w") as report:
                print(rank, [torch._C._cuda_hasPrimaryContext(device) for device in (0, 1)], file=report)

        if __name__ == "__main__":
            torch.multiprocessing.start_processes(work, nprocs=2, start_method="{start_method}")
    """

    run_as_job(tmp_path, source, gpus=2, allocator=allocator)

    assert [(tmp_path / rank).read_text() for rank in "01"] == ["0 [True, False]\n", "1 [False, True]\n"]
