"""The runs here are made up: each takes what was rehearsed, and so many bytes outside the allocator."""

import pytest

from cumulus.profiles.history import History
from cumulus.profiles.profile import Profile
from cumulus.units import GIB
from cumulus_predictor import Workload, estimate, refit_if_due
from cumulus_predictor.correction.site import current_site_model

pytestmark = pytest.mark.cuda_build

SCRIPT = "import sys, torch; torch.empty(int(sys.argv[1]) * 2**30, dtype=torch.uint8, device='cuda')"


def test_the_runs_of_rehearsed_jobs_correct_later_rehearsals_for_that_gpu_and_nothing_else(project):
    def rehearsed(gib, gpu="l40s", **options):
        return project.rehearse(["python", "-c", SCRIPT, str(gib)], gpu=gpu, **options)

    described = Workload(model="distilgpt2", batch_size=1, sequence_length=64, gpu="l40s")
    before = estimate(described)
    jobs = {f"job{gib}": rehearsed(gib, fingerprint=f"job{gib}") for gib in (2, 4, 8)}
    runs = [
        Profile(gpu_name="NVIDIA L40S", fingerprint=name, device_bytes=job.device_bytes + GIB)
        for name, job in [*jobs.items()] * 2
    ]
    History().add(runs)

    assert refit_if_due().adopted
    assert "share of CUDA context" in current_site_model().features
    later = rehearsed(4)
    assert later.device_bytes - jobs["job4"].device_bytes == pytest.approx(GIB, rel=0.02)
    assert later.required_bytes > jobs["job4"].required_bytes
    assert set(later.learned_from) == {run.id for run in runs}
    assert rehearsed(4, gpu="h100").learned_from == ()
    assert estimate(described) == before
