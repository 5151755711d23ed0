from pathlib import Path

import numpy as np
import pytest

from cumulus import CumulusClient, CumulusError, InputError
from cumulus_scheduler.backends.registry import JobOptions


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"script": "trian.py"}, r"script 'trian.py' is not a file\. Did you mean 'train.py'"),
        ({"script": None}, "'script' is missing"),
        ({"script": "~no-such-user/train.py"}, "names an unknown user"),
        ({"requirements_file": "~no-such-user/pins.txt"}, "names an unknown user"),
        ({"priority": 11}, r"priority 11 .* from 1 to 10"),
        ({"priority": 2.5}, r"priority 2.5 .* whole number"),
        ({"priority": True}, "priority True is a truth value"),
        ({"memory_request": "16 gigs"}, r"memory_request '16 gigs' is not a size\. .*'16Gi'"),
        ({"memory_request": "2Gi", "memory_limit": "1Gi"}, "is above memory_limit '1Gi'"),
        ({"memory_request": "900Ti"}, r"can never run here\. .* of RAM\. `cumulus nodes`"),
        ({"num_nodes": 2}, "Several nodes need Slurm"),
        ({"vram": 8}, r"option 'vram' is unknown\. Did you mean 'vram_gb'"),
        ({"vram_gb": float("nan")}, "vram_gb nan"),
        ({"vram_gb": 80}, r"can never run here: it asks for 80.0 GiB.* 24"),
        ({"gpu_count": 2}, "can never run here"),
        ({"gpu_type": ["A100,H100"]}, r"can never run here.*A100 or H100"),
        ({"gpu_count": 0, "vram_gb": 4}, "needs a GPU"),
        ({"model_architecture": {"num_layer": 12}}, r"'num_layer' .*Did you mean 'num_layers'"),
        ({"model_architecture": {"base_model": "llama-3.1-70b"}}, "can never run here.* from its hints"),
        ({"workload_type": "train"}, "workload_type 'train' .*training, finetuning and inference"),
        ({"args": "--epochs 3"}, "args '--epochs 3' .*as a list"),
        ({"args": ["a\0b"]}, "NUL"),
        ({"env": {"A B": "1"}}, "env name 'A B'"),
        ({"env": {"HF_TOKEN": None}}, "env HF_TOKEN <class 'NoneType'> is not valid"),
        ({"name": "two\nlines"}, "control characters"),
        ({"time_limit": "30"}, r"time_limit '30' is not a duration\. Write it with a unit"),
        ({"requirements_file": "missing.txt"}, r"missing\.txt"),
        ({"max_concurrent": 2}, "has no tasks to limit"),
        ({"sweep": {"--a": list(range(200)), "--b": list(range(200))}}, "makes 40,000 tasks"),
        ({"storage": "train.py/checkpoints"}, "storage 'train.py/checkpoints' cannot be written"),
        ({"storage": "~no-such-user/x"}, "names an unknown user"),
        ({"env": {"CUDA_VISIBLE_DEVICES": "0"}}, "is set by Cumulus"),
        ({"storage": "s4://bucket"}, "storage 's4://bucket'"),
    ],
)
def test_a_bad_submission_names_value_problem_and_fix_and_leaves_nothing(cluster, monkeypatch, options, message):
    monkeypatch.chdir(cluster.script("").parent)

    with pytest.raises(CumulusError, match=message):
        cluster.client.submit(**{"script": "train.py", **options})

    assert cluster.client.list_jobs() == []
    assert list(cluster.home.jobs.glob("*")) == []


def test_an_error_about_env_does_not_show_its_values(cluster):
    with pytest.raises(InputError) as caught:
        cluster.client.submit(cluster.script(""), env=["HF_TOKEN=hf_secret"])

    assert "hf_secret" not in str(caught.value)


def test_an_error_about_the_env_flag_does_not_show_its_value(cluster):
    assert "secret" not in cluster.command("submit", "train.py", "--env", "hf_secret", expect=2).stderr


def test_a_variable_that_the_running_daemon_lacks_is_refused_until_it_is_restarted(cluster, monkeypatch):
    cluster.configure(simulated_gpus=[24, 24])
    cluster.daemon.start()
    monkeypatch.setenv("CUMULUS_ALLOWED_GPUS", "1")
    cluster.client = CumulusClient()

    with pytest.raises(InputError, match="CUMULUS_ALLOWED_GPUS '1' does not reach the scheduler"):
        cluster.submit("")
    cluster.daemon.stop()

    assert [job.gpus for job in cluster.client.list_jobs(cluster.run(""))] == [["sim-1"]]
    assert len(list(cluster.home.jobs.iterdir())) == 1


def test_what_has_no_effect_on_one_machine_is_pointed_out(cluster, monkeypatch, caplog):
    cluster.configure(simulated_gpus=[24, 24])
    cluster.client.dry_run(cluster.script(""))
    assert caplog.text == ""
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")

    cluster.client.dry_run(cluster.script(""), partition="gpu", qos="high")

    assert "Passing over partition, qos" in caplog.text
    assert "CUDA_VISIBLE_DEVICES does not keep jobs off" in caplog.text


def test_a_notebook_is_refused_rather_than_run_as_python(cluster):
    with pytest.raises(InputError, match="is a notebook"):
        cluster.client.submit(cluster.script('{"cells": []}', "train.ipynb"))


def test_without_a_gpu_the_error_offers_simulation_and_cpu_jobs_still_run(cluster, driver):
    driver.state.unlink()
    cluster.configure(simulated_gpus=[])

    with pytest.raises(InputError, match=r"no GPU to use.*CUMULUS_SIMULATED_GPUS=24"):
        cluster.submit("")
    assert not cluster.client.get_job(cluster.run("", gpu_count=0)).simulated


def test_other_simulated_gpus_are_refused_while_jobs_use_the_first(cluster, monkeypatch):
    job_id = cluster.occupy()
    monkeypatch.setenv("CUMULUS_SIMULATED_GPUS", "80,80")

    with pytest.raises(CumulusError, match=r"use simulated GPUs \(24\)"):
        CumulusClient().submit(cluster.script(""))
    assert [path.name for path in cluster.home.jobs.iterdir()] == [job_id]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("grace_second = 3", r"'grace_second' is unknown\. Did you mean 'grace_seconds'.*config.toml"),
        ("grace_seconds = -1", "grace_seconds -1"),
        ("backend = local", "is not valid TOML.*line 1"),
        ("simulated_gpus = [0]", "is not a GPU's size"),
        ("code_size_limit = 'lots'", "'lots' is not a size"),
        ("a = " + "[" * 5000, "is nested over 32 levels"),
    ],
    ids=lambda value: value[:20],
)
def test_a_mistake_in_the_settings_is_named(home, text, message):
    home.create().settings.write_text(text)

    with pytest.raises(CumulusError, match=message):
        CumulusClient()


def test_a_variable_overrides_its_setting_and_is_blamed_for_its_own_mistake(home, monkeypatch):
    home.create().settings.write_bytes("simulated_gpus = 24\r\ngrace_seconds = 5\r\n".encode("utf-8-sig"))
    monkeypatch.setenv("CUMULUS_SIMULATED_GPUS", "16, 40")
    settings = CumulusClient().settings
    assert (settings.simulated_gpus, settings.grace_seconds) == ([16, 40], 5)

    monkeypatch.setenv("CUMULUS_SIMULATED_GPUS", "two")
    with pytest.raises(InputError, match=r"'two' .*It is set in CUMULUS_SIMULATED_GPUS"):
        CumulusClient()


def test_arrays_sets_and_generators_stand_for_lists():
    given = {
        "script": "a.py",
        "sweep": {"SEED": np.arange(2)},
        "args": (Path(name) for name in "ab"),
        "mounts": {Path("/")},
    }

    options = JobOptions.validated(given, "option")

    assert (options.sweep, options.args, options.mounts) == ({"SEED": ["0", "1"]}, ["a", "b"], ["/"])
