import json

import pytest

from cumulus import CumulusError, InputError
from cumulus_scheduler.backends.registry import JobOptions
from cumulus_scheduler.submit.job_file import read_job_file

CLEAN = "script: train.py\nname: no\npriority: 7\ntime_limit: 1:30:00\npreemptible: false\nrequirements:\n  - numpy\n"
LAUGHS = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]\n" for n in range(1, 9))


def read(tmp_path, data):
    path = tmp_path / "job.yaml"
    path.write_bytes(data if isinstance(data, bytes) else data.encode())
    return JobOptions.validated(read_job_file(path), "option")


@pytest.mark.parametrize(
    "data",
    [
        CLEAN,
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        f"# My job\n---\n{CLEAN}storage:\n...\n",
        CLEAN.replace("time_limit", "Time-Limit").replace("false", "No").replace("7", '"7"'),
        CLEAN.replace("\n  - numpy", " numpy"),
    ],
    ids=["clean", "windows", "utf-16", "markers", "spellings", "one requirement"],
)
def test_each_value_is_read_as_its_option_means_it(tmp_path, data):
    spec = read(tmp_path, data)

    assert (spec.script, spec.name, spec.priority) == (str(tmp_path / "train.py"), "no", 7)
    assert (spec.time_limit_seconds, spec.preemptible, spec.requirements, spec.storage) == (
        5400,
        False,
        ["numpy"],
        None,
    )


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("", "holds no options"),
        (CLEAN + "priority: 3", r"'priority' is given twice .*line 8"),
        (CLEAN + "env:\n\tTOKEN: hf_secret", r"line 9, is not valid YAML(?!.*hf_secret)"),
        (CLEAN + "storage: \u201cs3://bucket\u201d", "line 8 has curly quotes"),
        (CLEAN + "env:\n  P: !hunter2", r"line 9 has a value that starts with !(?!.*hunter2)"),
        (CLEAN + "prority: 3", "Did you mean 'priority'"),
        (LAUGHS, "stands for over 100,000 values"),
        ("a: " + "[" * 50 + "]" * 50, "over 32 levels"),
        ("a: " + "[" * 5000, "is not valid YAML|over 32 levels"),
        (f"{CLEAN}---\n{CLEAN}", "holds several documents"),
        ("#" * 2**21, "is larger than 1 MiB"),
        ("name: caf\xe9".encode("latin-1"), "Save it as UTF-8"),
    ],
    ids=lambda value: ascii(value[-20:]),
)
def test_a_file_that_cannot_be_read_is_refused_with_the_cause(tmp_path, data, message):
    with pytest.raises(CumulusError, match=message):
        read(tmp_path, data)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (
            "job.json",
            '{"script": "train.py", "args": ["--lr", 1e-3, 2], "env": {"ON": 1}, "gpu_count": 0, "name": null}',
        ),
        ("JOB.TOML", 'script = "train.py"\nargs = ["--lr", 1e-3, 2]\ngpu-count = 0\n[env]\nON = 1\n'),
    ],
)
def test_json_and_toml_are_job_files(cluster, name, text):
    cluster.script("import os, sys; print(*sys.argv[1:], os.environ['ON'])", "jobs/train.py")
    cluster.script(text, f"jobs/{name}")
    job_id = cluster.json("submit", f"jobs/{name}")["job_id"]
    cluster.finish(job_id)
    assert cluster.output(job_id) == "--lr 1e-3 2 1\n"


@pytest.mark.parametrize("name", ["job.txt", "settings", "job.cfg", "job.json"])
@pytest.mark.parametrize("text", ['{"script": "a.py"}', "script: a.py\n", "lr = 3", "a,b\n1,2\n", "\0\1", "Read me."])
def test_what_is_not_a_script_is_refused(cluster, name, text):
    with pytest.raises(InputError, match="is not a Python script"):
        cluster.client.dry_run(cluster.script(text, name))


def test_a_script_needs_no_suffix(cluster):
    assert cluster.client.dry_run(cluster.script("#!/usr/bin/env python\nprint(1)", "train")).files == ["train"]


def test_hints_are_read_as_people_write_them(cluster):
    config = {"model_type": "gpt2", "n_embd": 64, "n_layer": 2, "n_head": 2, "n_positions": 64, "vocab_size": 100}
    cluster.script(json.dumps(config), "jobs/m/config.json")
    cluster.script("", "jobs/train.py")
    hints = "model_architecture: {base_model: ./m, lora_rank: %s}\ntraining_config: {batch_size: %s, %s}"

    def estimate(*values):
        cluster.script(f"script: train.py\n{hints % values}", "jobs/job.yaml")
        return cluster.json("submit", "jobs/job.yaml", "--dry-run")["estimate"]["allocated_bytes"]

    assert estimate("null", "010", "") == estimate("0", "10", "") != estimate("~", "8", "")
    assert estimate(4, 10, "lora_dropout: 5e-2") == estimate(4, 10, "lora_dropout: 0.05")


@pytest.mark.parametrize(
    "text",
    [f"name: &a {'x' * 100_000}\nargs: [{'*a,' * 20_000}]", f"args: [{'1,' * 400_000}]"],
    ids=["aliases", "list"],
)
def test_a_file_that_stands_for_too_much_is_refused(tmp_path, text):
    (tmp_path / "job.yaml").write_text(text)
    with pytest.raises(InputError, match="stands for over 100,000 values"):
        read_job_file(tmp_path / "job.yaml")


def test_requirements_have_limits(cluster):
    for text, problem in [("a\n" * 10_001, "has over 10,000 entries"), ("#" * 5_000_000, "is larger than 4")]:
        with pytest.raises(InputError, match=problem):
            cluster.client.dry_run(cluster.script(""), requirements_file=cluster.script(text, "requirements.txt"))
