"""A script's runs at some sizes bound it at others. The figures are made up."""

import random
import shutil
from pathlib import Path

import pytest

from cumulus.profiles.history import History
from cumulus.profiles.profile import Profile
from cumulus.units import GIB
from cumulus_predictor.experience.scripts import ScriptHistory
from cumulus_scheduler.jobs.spec import JobSpec
from cumulus_scheduler.submit.sizing import fingerprint, remember, size_job


def measure(key, gib, **more):
    profile = Profile(gpu_name="H100", gpu_total_bytes=80 * GIB, device_bytes=round(gib * GIB), fingerprint=key, **more)
    History().add([profile])
    return profile.id


@pytest.fixture
def script(home):
    def submit(line, gib=None, code="code", **more):
        spec = JobSpec("train.py", args=line.split())
        key = fingerprint(spec, code)
        sizing = size_job(spec, key, home, code_digest=code)
        if gib is None:
            return sizing
        remember(home, [(key, sizing)])
        return measure(key, gib, **more)

    return submit


def test_a_new_batch_size_gets_a_share_and_names_the_runs(script):
    ids = [script("--batch-size 8 --lr 0.1", 6)]
    assert script("--batch-size 16 --lr 0.1").request.vram_bytes is None
    ids.append(script("--batch-size 32 --lr 0.2", 18))
    between = script("--batch-size=16 --lr 0.3")
    assert between.estimate["device_bytes"] == pytest.approx(10 * GIB)
    assert 10 * GIB < between.request.vram_bytes < 12 * GIB
    assert between.estimate["learned_from"] == ids
    assert "runs with other arguments" in between.explanation
    assert 26 * GIB < script("--batch-size 48 --lr 0.3").request.vram_bytes < 32 * GIB


def test_what_the_runs_do_not_cover_gets_whole_gpus(script):
    script("--bs 8 --layers 2", 6)
    script("--bs 16 --layers 2", 10)
    script("--bs 40 --layers 2", 20, oom=True)
    assert script("--bs 12 --layers 2").request.vram_bytes
    for line in ("--bs 12 --layers 3", "--bs 12 --layers 2 --ema", "--bs 41 --layers 2", "--bs auto --layers 2"):
        assert script(line).request.vram_bytes is None
    assert script("--bs 12 --layers 2", code="edited").request.vram_bytes is None


@pytest.mark.parametrize(("first", "second", "size"), [(30, 50, 32), (2, 3, 200), (2, 30, 12)])
def test_a_size_too_large_or_too_far_or_runs_that_disagree_give_whole_gpus(script, first, second, size):
    script("--bs 8", first)
    script("--bs 16", second)
    assert script(f"--bs {size}").request.vram_bytes is None


def test_the_estimate_holds_wherever_the_peak_changes_phase(home):
    draw, answered = random.Random(0), 0
    for number in range(40):
        resting, stepping, linear, square = (draw.uniform(0, top) for top in (5, 10, 0.3, 0.1))

        def gib(batch, seq_len, terms=(resting, stepping, linear, square)):
            return 0.6 + terms[0] + max(terms[1], batch * seq_len * (terms[2] + terms[3] * seq_len))

        *seen, new = ({"batch": draw.randint(1, 32), "seq_len": draw.choice([1, 1, 2])} for _ in range(4))
        for index, sizes in enumerate(seen):
            ScriptHistory(home, str(number)).remember(f"{number}/{index}", sizes)
            measure(f"{number}/{index}", gib(**sizes))
        if result := ScriptHistory(home, str(number)).estimate(new):
            answered += 1
            assert result.device_bytes >= 0.98 * gib(**new) * GIB
    assert answered > 30


def test_a_version_1_record_of_a_script_opens(home):
    (home.predictor / "scripts").mkdir(parents=True)
    shutil.copy(Path(__file__).parents[2] / "formats/predictor/script-v1.jsonl", home.predictor / "scripts")
    measure("first", 5)
    measure("second", 7)
    assert ScriptHistory(home, "script-v1").estimate({"batch_size": 6}).device_bytes == 6 * GIB
