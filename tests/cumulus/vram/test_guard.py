import os
import subprocess
import sys
from types import SimpleNamespace

import pytest

from cumulus.runs.attempt import Attempt
from cumulus.storage.run_folder import RunFolder
from cumulus.units import MIB
from cumulus.vram import STARTUP_FOLDER, meter
from cumulus.vram.shares import TOLERANCE_BYTES, allocator_bytes


def test_a_script_that_imports_torch_gets_the_guard_and_keeps_its_own_sitecustomize(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('theirs')")
    search_path = [STARTUP_FOLDER, tmp_path, os.environ["PYTHONPATH"]]
    attempt = Attempt(folder=RunFolder(tmp_path), number=1, checkpoint_url=str(tmp_path))
    environment = {**os.environ, **attempt.to_environment(), "PYTHONPATH": os.pathsep.join(map(str, search_path))}
    code = (
        "import sys; print('torch' in sys.modules); import torch;"
        "print(torch.cuda.is_initialized(), torch.cuda._queued_calls[-1][0].__module__)"
    )

    result = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)

    assert (result.stdout.split(), result.stderr) == (["theirs", "False", "False", "cumulus.vram.guard"], "")


@pytest.mark.parametrize(
    ("share", "generation", "nccl", "outside", "promised", "cap"),
    [
        pytest.param(8000, 8, False, None, None, 7500, id="the usual context"),
        pytest.param(8000, 10, True, None, None, 6700, id="the usual context and NCCL"),
        pytest.param(8000, 99, False, None, None, 7200, id="an unknown generation"),
        pytest.param(600, 8, False, None, None, 300, id="a tiny share"),
        pytest.param(8000, 8, False, 300, None, 7700, id="less outside than usual"),
        pytest.param(8000, 8, True, 1500, None, 6500, id="more outside than usual"),
        pytest.param(8000, 8, True, 500, None, 7000, id="NCCL is still to come"),
        pytest.param(8000, 10, True, None, 7200, 7200, id="the prediction beats the usual"),
        pytest.param(8000, 10, True, 700, 7200, 7200, id="and the room for NCCL"),
        pytest.param(8000, 8, False, 900, 7200, 7200, id="and a little too much outside"),
        pytest.param(8000, 8, False, 2000, 7200, 6128, id="but not the watchdog"),
        pytest.param(8000, 8, False, 9000, None, 0, id="nothing is left"),
    ],
)
def test_the_allocator_gets_what_is_left_of_the_share(share, generation, nccl, outside, promised, cap):
    sizes = {"outside_bytes": outside and outside * MIB, "promised_bytes": promised and promised * MIB}
    assert allocator_bytes(share * MIB, major_capability=generation, uses_nccl=nccl, **sizes) == cap * MIB


@pytest.mark.parametrize("gpu", ["T4", "A100", "H100", "B200"])
@pytest.mark.parametrize("ranks", [{}, {"gpu_count": 2, "sharding": "ddp"}], ids=str)
def test_a_job_in_its_predicted_share_gets_its_predicted_cache_and_is_not_stopped_for_a_full_one(gpu, ranks):
    from cumulus_predictor import estimate
    from cumulus_predictor.catalogue.gpus import require_gpu
    from cumulus_predictor.kinds.workload import Workload
    from cumulus_predictor.memory.footprint import NCCL_BYTES

    card, predicted = require_gpu(gpu), estimate(Workload(model="gpt2", gpu=gpu, **ranks))
    share, outside = predicted.required_bytes, card.context_bytes + NCCL_BYTES * bool(ranks)
    terms = {"major_capability": card.capability[0], "uses_nccl": bool(ranks)}
    for seen in (None, card.context_bytes, outside):
        cap = allocator_bytes(share, **terms, outside_bytes=seen, promised_bytes=predicted.reserved_bytes)
        assert predicted.reserved_bytes <= cap <= share + TOLERANCE_BYTES - outside


@pytest.mark.parametrize(
    ("release", "older", "settings"),
    [("2.10.0", "old", "old"), ("2.10.0", "", None), ("2.10.0+cu128", None, "new"), ("2.6.0", None, None)],
)
def test_the_allocators_variables_are_read_as_torch_reads_them(monkeypatch, release, older, settings):
    monkeypatch.setattr(meter, "sys", SimpleNamespace(modules={"torch": SimpleNamespace(__version__=release)}))
    monkeypatch.setenv("PYTORCH_ALLOC_CONF", "new")
    monkeypatch.delenv("PYTORCH_CUDA_ALLOC_CONF", raising=False)
    if older is not None:
        monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", older)
    assert meter.allocator_settings() == settings
