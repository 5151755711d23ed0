import pytest

from cumulus import CumulusError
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
        (LAUGHS, "stands for over 2,000,000 values"),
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
