"""A trainer's own command is sized from its config."""

import os

import pytest

from cumulus import InputError
from cumulus_predictor import Workload, estimate

SFT = "model_name_or_path: smollm2-135m\nper_device_train_batch_size: 2\nmax_length: 256\n"
TRL = ["trl", "sft", "--config", "sft.yaml"]


@pytest.fixture
def project(cluster, monkeypatch, tmp_path):
    """Holds sft.yaml. On the PATH is a `trl` that does nothing."""
    (tools := tmp_path / "tools").mkdir()
    (tools / "trl").write_text("#!/bin/sh\n")
    (tools / "trl").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tools}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
    monkeypatch.chdir(cluster.script(SFT, "sft.yaml").parent)
    return cluster


def test_each_task_asks_for_the_bound_of_its_own_config(project):
    submitted = project.client.submit(command=TRL, sweep={"--max_length": [128, 512]})
    jobs = [project.client.folder(task).job() for task in submitted.task_ids]
    same = {"model": "smollm2-135m", "batch_size": 2, "trainer": "transformers", "variable_length": True}
    same |= {"precision": "bf16-mixed", "gradient_checkpointing": True}
    bounds = [estimate(Workload.from_dict(same | {"sequence_length": n})).required_bytes for n in (128, 512)]
    assert [job.request.vram_bytes for job in jobs] == bounds
    assert jobs[0].sizing.endswith("from its config")
    assert jobs[0].workload is None  # Its length is only a cap, which the history must not learn from.


def test_what_the_user_says_comes_first(project):
    assert "as vram_gb says" in project.client.dry_run(command=TRL, vram_gb=3).sizing
    assert "from its hints" in project.client.dry_run(command=TRL, model_architecture={"base_model": "gpt2"}).sizing


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"command": ["trl", "grpo", "--config", "sft.yaml"]}, "size `trl grpo`. Run `cumulus submit --rehearse"),
        ({"command": ["trl", "sft", "--config", "later.yaml"]}, "'later.yaml' does not exist"),
        ({"command": TRL, "env": {"ACCELERATE_USE_FSDP": "true"}}, "ACCELERATE_USE_FSDP may change"),
    ],
)
def test_a_config_that_cannot_be_sized_gets_whole_gpus(project, options, reason):
    sizing = project.client.dry_run(**options).sizing
    assert sizing.startswith("whole GPUs")
    assert reason in sizing


def test_only_a_job_that_is_too_large_with_any_samples_is_refused(project):
    large = [*TRL, "--per_device_train_batch_size", "64", "--max_length", "4096"]
    assert project.client.dry_run(command=large).estimate["minimum_bytes"] > 24 * 2**30
    with pytest.raises(InputError, match="needs at least"):
        project.client.dry_run(command=[*large, "--packing"])


def test_a_changed_config_outside_the_snapshot_makes_another_job(project, tmp_path):
    def fingerprint(text):
        (config := tmp_path / "elsewhere.yaml").write_text(text)
        job_id = project.client.submit(command=["trl", "sft", "--config", str(config)]).job_id
        return project.client.folder(job_id).job().fingerprint

    assert fingerprint(SFT) == fingerprint(SFT) != fingerprint(SFT.replace("256", "512"))
