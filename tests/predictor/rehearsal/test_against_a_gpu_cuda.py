"""A rehearsal beside the same script run on the GPU. On the stand-in, that run computes every value."""

import json
import subprocess
import sys

import pytest
import torch

from cumulus_predictor.catalogue.gpus import find_gpu

pytestmark = pytest.mark.cuda

STEPS = 4
RUN = f"""
import json, os, runpy, sys, torch
from cumulus.vram.nvml import read_gpus
from torch.optim.optimizer import register_optimizer_step_post_hook

steps = []
def count(*_):
    steps.append(torch.cuda.synchronize())
    if len(steps) == {STEPS}:
        held = max(gpu.process_bytes.get(os.getpid()) or 0 for gpu in read_gpus())
        peaks = [torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved(), held]
        print("\\n" + json.dumps(peaks), flush=True)
        os._exit(0)

register_optimizer_step_post_hook(count)
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


@pytest.mark.parametrize("script", ["plain_loop.py plain", "hf_trainer.py lora --output_dir out"])
def test_a_rehearsal_foretells_the_run(project, script):
    gpu = find_gpu(torch.cuda.get_device_name().removesuffix("(stand-in)"))
    rehearsed = project.rehearse([sys.executable, *script.split()], gpu=gpu and gpu.name, steps=STEPS)

    first_gpu = ["env", "CUDA_VISIBLE_DEVICES=0"]
    output = subprocess.check_output([*first_gpu, sys.executable, "-c", RUN, *script.split()], cwd=project.folder)
    allocated, reserved, device = json.loads(output.splitlines()[-1])

    print(f"{script} on {torch.cuda.get_device_name()}: {allocated, reserved, device}, against {rehearsed}")
    assert rehearsed.allocated_bytes == pytest.approx(allocated, rel=0.02)
    assert rehearsed.reserved_bytes == pytest.approx(reserved, rel=0.15)
    assert max(reserved, device) <= rehearsed.required_bytes
