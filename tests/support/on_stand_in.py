"""`on_stand_in.py COMMAND...` runs it on two stand-in GPUs that compute real values, as `make test-cuda` does."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from cumulus_predictor.catalogue.gpus import require_gpu
from cumulus_predictor.rehearsal.machine import StandInMachine

if __name__ == "__main__":
    gpu = require_gpu("RTX-4090")
    machine = StandInMachine(gpu=gpu, gpu_count=2, capacity_bytes=gpu.usable_bytes, computes=True)
    with tempfile.TemporaryDirectory(prefix="stand-in-") as folder:
        environment = machine.environment(os.environ, Path(folder, "machine"), Path(folder, "cache"))
        sys.exit(subprocess.call(sys.argv[1:], env=environment))
