import json
import pickle
import subprocess
import sys

import pytest

from cumulus.units import GIB, MIB
from cumulus_predictor import RehearsalError

pytestmark = pytest.mark.cuda_build

HOLDING = """
    import sys, torch
    kept = torch.empty(2**30, dtype=torch.uint8, device="cuda")
    weight = torch.nn.Parameter(torch.ones(8, 8, device="cuda"))
    optimizer = torch.optim.SGD([weight])
    for step in range(10**9):
        loss = (weight @ weight).sum()
        scratch = torch.empty(int(sys.argv[1]) * 2**30, dtype=torch.uint8, device="cuda")
        del scratch
        loss.backward()
        optimizer.step()
"""


@pytest.fixture
def cumulus(project):
    def run(line, expect=0):
        argv = [sys.executable, "-m", "cumulus_scheduler", *line.split()]
        result = subprocess.run(argv, cwd=project.folder, capture_output=True, text=True)
        assert result.returncode == expect, result.stdout + result.stderr
        return result

    return run


def test_the_answer_names_the_lines_and_comes_with_its_files(project, cumulus):
    project.write(HOLDING)

    text = cumulus("rehearse --gpu 4090 --snapshot memory.pickle --plot memory.png -- python train.py 3").stdout

    assert "by rehearsal, peak in the forward phase" in text
    assert text.index("3.0 GiB  train.py:7  scratch = ") < text.index("1.0 GiB  train.py:2  kept = ")
    assert "RTX-4090 (23.7 GiB usable): fits" in text
    assert (project.folder / "memory.png").read_bytes().startswith(b"\x89PNG")
    snapshot = pickle.loads((project.folder / "memory.pickle").read_bytes())
    assert 3 * GIB in [entry["size"] for entry in snapshot["device_traces"][0]]


def test_a_script_that_is_too_large_for_the_card_gets_its_full_size(project, cumulus):
    project.write(HOLDING)

    answer = json.loads(cumulus("rehearse --gpu t4 --json -- python train.py 200", expect=1).stdout)

    assert (answer["verdict"], answer["method"], answer["gpus"]["B200"]) == ("too small", "rehearsal", "too small")
    assert answer["allocated_bytes"] == pytest.approx(201 * GIB, abs=32 * MIB)
    assert any("runs out of memory on T4" in note for note in answer["notes"])


@pytest.mark.parametrize("allocator", ["", "expandable_segments:True"])
def test_a_full_card_gives_its_cache_back_before_it_is_called_too_small(project, allocator):
    source = """
        import torch
        for size in (9, 10, 11):
            torch.empty(size * 2**30, dtype=torch.uint8, device="cuda")
    """
    result = project.rehearse_script(source, gpu="12Gi", env={"PYTORCH_CUDA_ALLOC_CONF": allocator})

    assert result.verdict(12 * GIB) != "too small"
    assert result.allocated_bytes == pytest.approx(11 * GIB, abs=MIB)


def test_the_largest_value_fits_and_the_next_does_not(project, cumulus):
    project.write(HOLDING)

    answer = json.loads(cumulus("rehearse --gpu 4090 --largest --json -- python train.py {}").stdout)

    value, tried = answer["largest"], answer["tried"]
    assert answer["required_bytes"] == tried[str(value)] <= answer["usable_bytes"] < tried[str(value + 1)]
    assert len(tried) <= 6


def test_a_script_that_fails_shows_its_own_traceback_and_none_of_ours(project, cumulus):
    project.write("import torch\ntorch.ones(2, 3, device='cuda') @ torch.ones(2, 3, device='cuda')\n")

    error = cumulus("rehearse -- python train.py", expect=2).stderr

    assert 'train.py", line 2, in <module>' in error
    assert "shapes cannot be multiplied" in error
    assert (error.count("Traceback"), error.count("File ")) == (1, 1)


def test_a_shell_script_may_count_gpus_reset_the_search_path_and_run_a_module(project):
    project.write(HOLDING)
    script = """
        #!/bin/bash
        set -e
        export PYTHONPATH=$PWD CUDA_VISIBLE_DEVICES=5
        [[ $(nvidia-smi --query-gpu=memory.total --format=csv,noheader,nounits | head -n 1) -gt 80000 ]]
        cd /
        python -m train "$(nvidia-smi -L | wc -l)"
    """
    project.write(script, "launch.sh").chmod(0o755)

    assert project.rehearse("./launch.sh", gpu_count=3).allocated_bytes == pytest.approx(4 * GIB, abs=32 * MIB)


def test_steps_reach_a_validation_that_settling_does_not(project):
    source = HOLDING + "        if step == 7:\n            torch.empty(2**33, dtype=torch.uint8, device='cuda')\n"
    project.write(source)

    early, late = (project.rehearse("python train.py 1", steps=steps) for steps in (None, 10))

    assert (early.steps, late.steps) == (4, 10)
    assert (round(early.allocated_bytes / GIB), round(late.allocated_bytes / GIB)) == (2, 9)


def test_a_script_that_resets_its_peak_or_leaks_is_seen_through(project):
    result = project.rehearse_script("""
        import torch
        torch.empty(2**32, dtype=torch.uint8, device="cuda")
        torch.cuda.reset_peak_memory_stats()
        weight = torch.nn.Parameter(torch.ones(8, device="cuda"))
        optimizer, kept = torch.optim.SGD([weight]), []
        while True:
            kept.append(torch.empty(2**20, dtype=torch.uint8, device="cuda"))
            weight.sum().backward()
            optimizer.step()
    """)

    assert (result.allocated_bytes, result.peak_phase) == (4 * GIB, "load")
    assert any("Each step kept 1 MiB" in note for note in result.notes)


def test_endless_inference_is_stopped_and_warned_of(project):
    result = project.rehearse_script("""
        import torch
        while True:
            torch.empty(2**28, dtype=torch.uint8, device="cuda")
    """)

    assert (result.allocated_bytes, result.was_stopped) == (256 * MIB, True)
    assert "If it trains later on" in result.notes[0]


def test_a_script_that_waits_gets_what_it_had_at_the_time_limit(project):
    project.rehearse_script("import torch; torch.ones(1).cuda()")  # The library is compiled outside the limit.

    result = project.rehearse_script(
        "import time, torch; kept = torch.empty(2**28, device='cuda'); time.sleep(999)", time_limit="20s"
    )

    assert (result.allocated_bytes, result.is_complete) == (GIB, False)
    assert "time limit of 20s" in result.notes[0]


def test_memory_that_keeps_growing_gets_no_verdict(project, cumulus):
    project.write(HOLDING + "        kept = [kept, torch.empty(2**24, dtype=torch.uint8, device='cuda')]\n")

    result = cumulus("rehearse --gpu h100 -- python train.py 1", expect=2)

    assert "still growing after 100 optimizer steps" in result.stdout
    assert "fits" not in result.stdout.lower()
    assert "did not settle" in result.stderr


def test_it_waits_for_an_optimizer_that_steps_rarely(project):
    result = project.rehearse_script("""
        import itertools, torch
        critic, artist = (torch.nn.Parameter(torch.empty(size, device="cuda")) for size in (8, 2**26))
        often, rarely = torch.optim.Adam([critic]), torch.optim.Adam([artist])
        for step in itertools.count(1):
            critic.sum().backward()
            often.step()
            if step % 6 == 0:
                artist.sum().backward()
                rarely.step()
    """)

    assert result.breakdown["optimizer state"] == pytest.approx(512 * MIB, abs=MIB)


def test_processes_that_share_the_gpu_are_added_up(project):
    project.write(HOLDING, "learner.py")
    source = """
        import subprocess, torch
        kept = torch.empty(2**29, dtype=torch.uint8, device="cuda")
        subprocess.run(["python", "learner.py", "1"])
    """

    result = project.rehearse_script(source, env={"RANK": "16"})

    assert result.breakdown["its other processes"] == (512 + 500) * MIB
    assert result.minimum_bytes > 3 * GIB


def test_a_script_that_never_uses_the_gpu_is_told_so(project):
    with pytest.raises(RehearsalError, match="put nothing on the GPU"):
        project.rehearse_script("import torch; print(torch.cuda.get_device_name())")


def test_a_large_model_costs_no_ram_whether_it_is_built_or_loaded_on_the_host(project):
    source = """
        import json, struct, safetensors.torch, torch
        size = 2**31
        header = json.dumps({"weight": {"dtype": "BF16", "shape": [2**15, 2**15], "data_offsets": [0, size]}}).encode()
        with open("hollow.safetensors", "wb") as file:
            file.truncate(file.write(struct.pack("<Q", len(header)) + header) + size)
        layer = torch.nn.Linear(2**15, 2**15, bias=False)
        loaded = safetensors.torch.load_file("hollow.safetensors")
        layer.load_state_dict(loaded)
        kept = layer.half().cuda(), loaded["weight"].to("cuda", torch.float32)
    """

    assert project.rehearse_script(source, memory_limit="1536Mi").allocated_bytes == 6 * GIB
