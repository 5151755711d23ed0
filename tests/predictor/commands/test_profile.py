"""There is no GPU in these tests. The steps run on the CPU, and a stand-in answers for the hardware."""

import copy
import sys
import time
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from cumulus.errors import CumulusError
from cumulus.profiles.history import History
from cumulus.units import GIB, MIB
from cumulus.vram.nvml import GpuReading
from cumulus_predictor.catalogue.models import find_model
from cumulus_predictor.commands.profile import STANDARD_SWEEP, read_cases
from cumulus_predictor.kinds.workload import Workload
from cumulus_predictor.plan import Plan
from cumulus_predictor.profiling import bench

TINY_LLAMA = {
    "model_type": "llama",
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "vocab_size": 64,
    "tie_word_embeddings": True,
}
# The batch size chooses what the stand-in does.
STAND_IN = """
import json, os, sys, time
from cumulus.profiles.history import History
from cumulus.profiles.profile import Profile
for line in sys.stdin:
    size = json.loads(line).get("workload", {}).get("batch_size")
    if size == 4:
        open("stuck", "w").write(str(os.getpid()))
        time.sleep(600)
    machine = {"gpu_name": "Tesla T4", "total_bytes": 15 * 2**30, "has_bf16": False, "versions": {"torch": "2.13.0"}}
    profile = {"gpu_name": "Tesla T4", "allocated_bytes": 2**30, "oom": size == 2}
    History().add([Profile(**profile)])  # As the meter does outside a job.
    reply = {None: machine, 3: {"error": "It broke."}, 5: {"profile": None}}.get(size, {"profile": profile})
    print(json.dumps(reply), flush=True)
"""


def shrunk(name):
    """A catalogue pipeline with its structure, and widths that a CPU steps through at once."""
    model = copy.deepcopy(find_model(name))
    if name == "sdxl":
        sizes = {"block_out_channels": [32, 32, 32], "attention_head_dim": 2, "transformer_layers_per_block": 1}
        sizes |= {"layers_per_block": 1, "cross_attention_dim": 32}
    else:
        sizes = {"num_layers": 1, "num_single_layers": 1, "num_attention_heads": 1, "joint_attention_dim": 32}
    clip = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    t5 = {"d_model": 16, "d_ff": 16, "num_layers": 1, "num_heads": 2}
    encoders = [config | (t5 if config["model_type"] == "t5" else clip) for config in model.text_encoders]
    vae = model.vae | {"block_out_channels": [32] * 4, "layers_per_block": 1}
    return {"denoiser": model.config | sizes, "vae": vae, "text_encoder": encoders[0], "text_encoder_2": encoders[1]}


@pytest.fixture
def sweep(cumulus, monkeypatch):
    monkeypatch.setattr(bench, "WORKER", [sys.executable, "-c", STAND_IN])

    def run(rows, *options):
        Path("sweep.csv").write_text("\n".join(["model,batch_size,quantization,weights_dtype", *rows]))
        return cumulus("profile --from sweep.csv --no-train", *options)

    return run


def test_each_workload_gets_an_outcome_and_only_measurements_are_kept(sweep):
    rows = ["small,1,,", "small,2,,", "small,3,,", "small,5,,", "small,1,nf4,", "small,1,,bf16", "small,9999,,"]
    result = sweep(rows, "--json")
    statuses = ["measured", "out of memory", "failed", "failed", "skipped", "skipped", "skipped"]
    assert (result.status, [outcome["status"] for outcome in result.json]) == (1, statuses)
    measured, out_of_memory = History().profiles()
    assert (measured.oom, out_of_memory.oom) == (False, True)
    plan = Plan(Workload.from_dict(measured.workload))
    assert (plan.assumed, plan.gpu.name, plan.torch) == ({}, "T4", (2, 13))


def test_a_stand_in_gpus_figures_are_marked_and_not_kept(sweep, monkeypatch, home):
    monkeypatch.setattr(bench, "WORKER", [sys.executable, "-c", STAND_IN.replace("Tesla T4", "NVIDIA T4 (stand-in)")])
    shown = sweep(["small,1,,", "small,2,,"], "--train").out
    assert "stand-in: A stand-in GPU ran it. That is no measurement, and is not kept. It gave 1.0 GiB" in shown
    assert "stand-in: A stand-in GPU ran out of memory." in shown
    assert shown.endswith("2 stand-in.\n")
    assert [outcome["status"] for outcome in sweep(["small,1,,"], "--json").json] == ["stand-in"]
    assert not home.root.exists()


def test_a_second_run_continues_the_first(sweep):
    assert "1.0 GiB allocated (prediction " in sweep(["small,1,,"]).out
    assert sweep(["small,1,,", "small,6,,"]).out.endswith("1 known, 1 measured.\n")
    assert sweep(["small,1,,", "small,6,,"], "--again").out.endswith("2 measured.\n")
    assert len(History().profiles()) == 2


def test_the_time_limit_ends_a_stuck_workload_and_keeps_the_earlier_ones(sweep, monkeypatch):
    real_select = bench.select.select

    def until_stuck(readers, writers, errors, timeout):
        assert 3000 < timeout <= 3600
        while not (Path("stuck").exists() and Path("stuck").read_text()):
            if (ready := real_select(readers, writers, errors, 0.01))[0]:
                return ready
        return [], [], []

    monkeypatch.setattr(bench, "select", SimpleNamespace(select=until_stuck))
    result = sweep(["small,1,,", "small,4,,", "small,6,,"], "--time-limit", "1h")
    assert (result.status, result.out.splitlines()[-1]) == (0, "1 measured, 2 not reached.")
    assert not psutil.pid_exists(int(Path("stuck").read_text()))
    assert len(History().profiles()) == 1


@pytest.mark.parametrize(("row", "message"), [("small,many,,", "batch_size 'many'"), ("smal,1,,", "model 'smal'")])
def test_a_bad_row_is_reported_before_anything_runs(sweep, row, message):
    result = sweep(["small,1,,", row])
    assert (result.status, History().profiles()) == (2, [])
    assert f"line 3: {message}" in result.err


def test_the_standard_sweep_starts_with_sdxl_flux_and_lightning():
    cases = read_cases(STANDARD_SWEEP)
    plans = [Plan(case.workload) for case in cases]
    assert {"sdxl", "flux-dev"} <= {plan.model.name for plan in plans[:3]}
    assert {case.loop for case in cases[:3]} == {"plain", "lightning"}


def test_without_a_gpu_nothing_is_measured(cumulus, monkeypatch, home):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("CUMULUS_SIMULATED_GPUS", "24")
    result = cumulus("profile")
    assert (result.status, home.history.exists()) == (2, False)
    assert "needs a real GPU" in result.err


def test_the_worker_steps_through_each_kind_of_job_on_the_cpu_and_reports_no_figure(tmp_path, monkeypatch):
    # What `make gpu-check` goes without.
    absent = ("xgboost", "sklearn", "pandas", "mlflow", "pathspec")
    (tmp_path / "sitecustomize.py").write_text(f"import sys; sys.modules.update(dict.fromkeys({absent}))")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    image = {"image_size": 64, "sequence_length": 8, "gradient_checkpointing": True}
    jobs = [
        (Workload(config=TINY_LLAMA, sequence_length=8, ema=True), "plain"),
        (Workload(config=shrunk("sdxl"), lora_rank=2, gradient_accumulation=2, **image), "lightning"),
        (Workload(config=shrunk("flux"), lora_rank=2, **image), "plain"),
    ]
    with closing(bench.Bench(time.monotonic() + 280, device="cpu")) as worker:
        with pytest.raises(CumulusError, match="name no layer"):
            worker.measure(Workload(config=TINY_LLAMA, lora_rank=2, lora_targets="nothing"), "plain")
        assert [worker.measure(Plan(job).workload, loop) for job, loop in jobs] == [None] * len(jobs)


@pytest.mark.parametrize(("used_before", "device_bytes"), [(MIB, 3 * GIB + 500 * MIB), (GIB, None)])
def test_figures_come_from_cudas_counters_and_an_idle_gpus_growth(monkeypatch, tmp_path, used_before, device_bytes):
    import torch

    from cumulus_predictor.profiling import measurement

    def run_out_of_memory(*_):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 20.00 GiB.")

    counters = {"is_initialized": True, "device_count": 1, "memory_reserved": 2 * GIB}
    counters |= {"max_memory_allocated": GIB, "max_memory_reserved": 3 * GIB}
    counters["get_device_properties"] = SimpleNamespace(name="Tesla T4", uuid="a", total_memory=15 * GIB)
    for name, value in counters.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, value=value: value)
    used = iter([used_before, used_before + 2 * GIB + 500 * MIB])
    monkeypatch.setattr(measurement, "read_gpus", lambda: [GpuReading("GPU-a", 0, "T4", 15 * GIB, next(used), {})])
    monkeypatch.setattr(measurement, "run_steps", run_out_of_memory)
    profile = measurement.measure({"config": TINY_LLAMA}, "plain", "cuda", tmp_path)
    assert (profile.oom, profile.allocated_bytes, profile.reserved_bytes) == (True, GIB, 3 * GIB)
    assert profile.device_bytes == device_bytes


def test_filled_weights_stay_tied_and_get_their_values():
    import torch

    from cumulus_predictor.jobs.loop import ModelJob
    from cumulus_predictor.profiling.steps import fill_weights

    with torch.device("meta"):
        model = torch.nn.Sequential(torch.nn.Embedding(8, 4), torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 8))
    model[2].weight = model[0].weight
    model[1].requires_grad_(False)
    fill_weights(ModelJob(model, forward=None), "cpu")
    model(torch.arange(8)).sum().backward()
    assert model[2].weight is model[0].weight
    assert model[0].weight.grad.isfinite().all()
    assert model[1].weight.grad is None
