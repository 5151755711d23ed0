"""Needs 12 GiB on a stand-in GPU that is as large as its share, and gets PyTorch's own error with less."""

import os
import subprocess
import sys
from pathlib import Path

import witness  # type: ignore[import-not-found]  # noqa: F401

from cumulus_predictor.catalogue.gpus import require_gpu
from cumulus_predictor.rehearsal.machine import StandInMachine

ALLOCATES = "import torch; torch.empty(12 * 2**30, dtype=torch.uint8, device='cuda')"

if __name__ == "__main__":
    gpu, ledger = require_gpu("RTX-4090"), Path(os.environ["CHAOS_LEDGER"])
    share = int(os.environ["CUMULUS_VRAM_LIMIT_BYTES"] or gpu.usable_bytes)
    own = ledger / f"machine-{os.environ['CUMULUS_JOB_ID']}-{os.environ['CUMULUS_ATTEMPT']}"
    outside = {name: os.environ[name] for name in ("PATH", "HOME", "CUMULUS_HOME", "CUMULUS_JOB_ID")}
    machine = StandInMachine(gpu=gpu, capacity_bytes=share, computes=True)
    environment = machine.environment(outside, own, ledger / "cache")
    if status := subprocess.call([os.environ["CUDA_PYTHON"], "-c", ALLOCATES], env=environment):
        os.kill(os.getpid(), -status) if status < 0 else sys.exit(status)
    Path("result.txt").write_text(sys.argv[1])
