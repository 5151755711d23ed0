import os
import subprocess
import sys

import pytest

from cumulus.attempt import Attempt
from cumulus.run_folder import RunFolder
from cumulus.tracking.events import read_profiles
from cumulus.units import GIB
from cumulus.vram import STARTUP_FOLDER
from cumulus.vram.nvml import read_gpus

pytestmark = pytest.mark.cuda


def allocate(tmp_path, gib):
    """Run a script that knows nothing of Cumulus, as a job with a share of 2 GiB."""
    folder = RunFolder(tmp_path)
    attempt = Attempt(folder=folder, number=1, checkpoint_url=str(tmp_path), vram_limit_bytes=2 * GIB)
    environment = {
        **os.environ,
        **attempt.to_environment(),
        "PYTHONPATH": f"{STARTUP_FOLDER}{os.pathsep}{os.environ['PYTHONPATH']}",
        "CUDA_VISIBLE_DEVICES": read_gpus()[0].uuid,
    }
    code = f"import torch; torch.ones({gib} * 2**30, dtype=torch.uint8, device='cuda')"
    result = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)
    return result, read_profiles(folder)


def test_an_unchanged_script_is_profiled(tmp_path):
    result, (profile,) = allocate(tmp_path, 1)

    assert result.returncode == 0, result.stderr
    assert (profile.allocated_bytes, profile.complete, profile.gpu_name) == (GIB, True, read_gpus()[0].name)
    assert profile.device_bytes is None or profile.device_bytes > profile.reserved_bytes


def test_an_unchanged_script_cannot_take_more_than_its_share(tmp_path):
    result, (profile,) = allocate(tmp_path, 3)

    assert "CUDA out of memory" in result.stderr
    assert (profile.oom, profile.limit_bytes) == (True, 2 * GIB)
