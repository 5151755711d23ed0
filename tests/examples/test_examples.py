"""Each example is submitted as its reader would, from a copy of its folder."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from safetensors.numpy import load_file

import mlflow_runs
from cumulus.units import GIB

EXAMPLES = Path(__file__).parents[2] / "examples"
LOOPS = {"plain_loop": 16, "accelerate_loop": 12, "fabric_loop": 16}
"""With the steps of each."""


class Example:
    def __init__(self, name, cluster):
        self.cluster, self.client = cluster, cluster.client
        shutil.copytree(EXAMPLES / name, cluster.folder, dirs_exist_ok=True)

    def run(self, *arguments, evict_after=None):
        """Returns what `submit.py` printed, or for a job file the job's output."""
        has_job_file = (self.cluster.folder / "job.yaml").exists()
        environment = dict(os.environ)
        if evict_after:
            environment["PYTHONPATH"] = f"{Path(__file__).with_name('pause')}{os.pathsep}{environment['PYTHONPATH']}"
            environment.update({"PAUSE_AFTER": evict_after, **({} if has_job_file else {"PAUSE_FOR_GOOD": "1"})})
        command = ["-m", "cumulus_scheduler", "submit", "job.yaml"] if has_job_file else ["submit.py", *arguments]
        process = subprocess.Popen(
            [sys.executable, *command], cwd=self.cluster.folder, env=environment, stdout=subprocess.PIPE, text=True
        )
        try:
            words = process.stdout.readline().split()
            assert words, "Nothing was submitted. See the captured standard error."
            self.job_id = words[-1]
            if evict_after:
                self.cluster.wait_for_output(self.job_id, "paused")
                self.cluster.run("pass", priority=9)
            printed = process.stdout.read()
            assert process.wait() == 0, self.cluster.describe(self.job_id)
        finally:
            process.kill()
        if self.client.folder(self.job_id).job().spec.service_port is None:
            self.cluster.finish(self.job_id)
        self.job = self.client.get_job(self.job_id)
        assert self.job.evictions == bool(evict_after)
        return self.cluster.output(self.job_id) if has_job_file else printed

    def result(self, name):
        return self.client.get_results(self.job_id, file=name)


@pytest.fixture
def example(cluster, monkeypatch):
    # The evicting job must not overwrite the example's own train.py.
    monkeypatch.setattr(cluster, "script", lambda source, write=cluster.script: write(source, "urgent.py"))
    return lambda name: Example(name, cluster)


def losses(output, unit):
    """The numbers of the steps or epochs that were reported, each with its loss."""
    return [(int(n), float(loss)) for n, loss in re.findall(rf"^{unit} (\d+): \D*([\d.]+)", output, re.MULTILINE)]


def logged(output):
    """The losses that a transformers Trainer has printed."""
    return [float(loss) for loss in re.findall(r"\{'loss': '([\d.]+)'", output)]


def test_every_example_is_tested_and_listed():
    names = {path.name for path in EXAMPLES.iterdir() if path.is_dir()}
    # The last needs PyTorch's CUDA build, so the tests of rehearsal run it.
    assert names == {*re.findall(r'example\("(\w+)"\)', Path(__file__).read_text()), *LOOPS, "trl_sft"}
    assert names == set(re.findall(r"^\| \[(\w+)\]", (EXAMPLES / "README.md").read_text(), re.MULTILINE))


def test_hello(example, home):
    hello = example("hello")
    assert float(re.search(r"final loss (\S+)", hello.run())[1]) < 0.01
    assert hello.result("model.pt").stat().st_size
    assert not list(home.cache.glob("*/env-*")), "The host has torch, so nothing should be installed."


def test_checkpointing(example, warm):
    job = example("checkpointing")
    output = job.run(evict_after="epoch 4:")
    unbroken = warm.run(EXAMPLES / "checkpointing/train.py")
    assert losses(output, "epoch") == losses(unbroken.output, "epoch")
    assert job.result("best.pt").read_bytes() == (warm.folder / "best.pt").read_bytes()


def test_bert_finetuning(example, monkeypatch):
    monkeypatch.setenv("BASE_MODEL", "sentence-transformers/all-MiniLM-L6-v2")  # A BERT of a fifth of the size.
    job = example("bert_finetuning")
    output = job.run(evict_after="epoch 1:")
    assert [epoch for epoch, _ in losses(output, "epoch")] == [0, 1, 2, 3]
    assert int(re.search(r"(\d+) of 16", output)[1]) >= 14
    assert job.result("classifier/model.safetensors").exists()
    assert 1.5 * GIB < job.job.vram_bytes < 6 * GIB


def test_multi_file(example):
    assert "slope 2.5" in example("multi_file").run()


def test_file_patterns(example):
    assert re.findall(r"(\S+) on (\S+):", example("file_patterns").run()) == [
        ("models/baseline.json", "data/spring.csv"),
        ("models/v1/tuned.json", "data/spring.csv"),
    ]


def test_diffusion_lora(example):
    job = example("diffusion_lora")
    job.run()
    weights = load_file(job.result("artifacts/adapters/adapter_model.safetensors"))
    assert all("lora" in name and weight.any() for name, weight in weights.items())
    assert 5 * GIB < job.job.vram_bytes < 24 * GIB


def test_distributed(example, cluster):
    cluster.configure(simulated_gpus=[24, 24])
    job = example("distributed")
    job.run()
    logs = [job.client.folder(job.job_id).log(rank).read_text() for rank in (0, 1)]
    means = [float(re.search(rf"rank {rank} of 2: mean weight (\S+)", log)[1]) for rank, log in enumerate(logs)]
    assert means[0] == means[1] == pytest.approx(1, abs=0.01)


def test_inference_server(example):
    job = example("inference_server")
    assert re.fullmatch(r"(data: [a-z]\n\n){5}", job.run())
    assert job.job.status == "cancelled"


def test_artifacts(example, tmp_path):
    job = example("artifacts")
    job.run(str(tmp_path / "store"))
    stored = tmp_path / "store" / job.job_id / "artifacts"
    for name in ("encoder.pt", "snapshots/1.pt", "snapshots/3.pt", "scores/3.json"):
        assert (stored / name).read_bytes() == job.result(name).read_bytes()
    first, last = (json.loads((stored / f"scores/{epoch}.json").read_text()) for epoch in (0, 3))
    assert last["reconstruction_error"] < first["reconstruction_error"]


def test_hf_trainer(example, warm):
    job = example("hf_trainer")
    output = job.run(evict_after="'epoch': '1.25'")
    unbroken = warm.run(EXAMPLES / "hf_trainer/train.py")
    assert len(logged(output)) == 10
    assert logged(output) == logged(unbroken.output)
    weights = "final/model.safetensors"
    assert job.result(weights).read_bytes() == (warm.folder / weights).read_bytes()


@pytest.mark.cuda_build
def test_trl_cli(example, home, monkeypatch):
    """`trl` is in another environment, which has no Cumulus."""
    monkeypatch.setenv("USE_HUB_KERNELS", "0")
    monkeypatch.setenv("PYTHONPATH", "")
    mlflow_runs.prepare_database(home)
    job = example("trl_cli")
    output = job.run(evict_after="'epoch': '0.5'")
    assert "This resume is not exact" not in output
    assert job.result("tuned/adapter_model.safetensors").exists()
    job.cluster.command("sync")
    client, runs = mlflow_runs.runs(home)
    (run,) = (run for run in runs if job.job_id in run.info.run_name)
    curve = mlflow_runs.curve(client, run, "loss")
    assert [step for step, _ in curve] == list(range(1, 9))
    assert [loss for _, loss in curve] == pytest.approx(logged(output), rel=0.001)
    assert curve[-1][1] < curve[0][1] - 1


@pytest.mark.parametrize(("name", "count"), LOOPS.items())
def test_loops(example, warm, name, count):
    steps = losses(example(name).run(evict_after="step 5:"), "step")
    assert [step for step, _ in steps] == list(range(count))
    assert steps == losses(warm.run(EXAMPLES / name / "train.py").output, "step")


def test_gpt2_lora(example):
    job = example("gpt2_lora")
    steps = losses(job.run(evict_after="step 3:"), "step")
    assert [step for step, _ in steps] == list(range(9))
    assert steps[-1][1] < steps[0][1] - 0.5
    assert job.result("adapters/adapter_model.safetensors").exists()
    assert GIB / 2 < job.job.vram_bytes < 3 * GIB


def test_unet_lightning(example, warm):
    job = example("unet_lightning")
    steps = losses(job.run(evict_after="step 3:"), "step")
    assert job.job.vram_bytes < 3 * GIB
    unbroken = warm.run("train.py", cwd=job.cluster.folder)
    assert len(steps) == 9
    assert steps == losses(unbroken.output, "step")
    name = "adapters/pytorch_lora_weights.safetensors"
    resumed, expected = load_file(job.result(name)), load_file(job.cluster.folder / name)
    assert all((resumed[key] == weight).all() for key, weight in expected.items())
