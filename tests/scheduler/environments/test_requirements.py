import os
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest

from cumulus.errors import CumulusError, InputError
from cumulus_scheduler.environments.requirements import ensure_environment, is_satisfied, read_requirements
from waiting import until


def builder(tmp_path, result, *lines):
    module = "cumulus_scheduler.environments.requirements"
    command = [sys.executable, "-m", module, tmp_path / "cache", tmp_path / result, "--", *lines]
    return subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, start_new_session=True
    )


def output_of(python, code):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    return subprocess.check_output([python, "-c", code], text=True, env=environment, cwd="/").strip()


def test_lines_mean_the_same_from_any_folder(tmp_path, monkeypatch):
    folder = tmp_path / "my project"
    (folder / "more/lib").mkdir(parents=True)
    (folder / "more/base.txt").write_text("numpy \\\n  --hash=sha256:00\n-e ./lib\n./lib[x]; os_name == 'posix'\n")
    (folder / "pins.txt").write_text("rich<99\n")
    text = "# ours\r\ntorch>=2  # why\r\n\r\n-r more/base.txt\r\n-c pins.txt\r\n--no-index\r\ncumulus\r\n"
    (folder / "requirements.txt").write_bytes(text.encode("utf-16"))
    monkeypatch.chdir(tmp_path)

    lines = read_requirements(["torch>=2", "x @ https://${TOKEN}@x.invalid/x.whl"], Path("my project/requirements.txt"))

    lib = (folder / "more/lib").as_uri()
    assert lines == [
        *("torch>=2", "x @ https://${TOKEN}@x.invalid/x.whl", "numpy   --hash=sha256:00", f"--editable {lib}"),
        *(f"{lib}[x] ; os_name == 'posix'", "--constrain rich<99", "--no-index"),
    ]


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        ("torch=2.5", "line 2: 'torch=2.5' is not a requirement"),
        ("torch numpy", "is not a requirement"),
        ("--target /tmp", "is not an option"),
        ("--index-url", "has no value"),
        ("./absent", "does not exist"),
        ("-r absent.txt", "cannot be read"),
        ("-r requirements.txt", "includes itself"),
    ],
)
def test_a_bad_line_is_refused_at_submit(tmp_path, line, problem):
    (tmp_path / "requirements.txt").write_text(f"torch\n{line}\n")
    with pytest.raises(InputError, match=problem):
        read_requirements([], tmp_path / "requirements.txt")


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("Torch", True),
        (f"torch=={metadata.version('torch').partition('+')[0]} --hash=sha256:00", True),
        ("torch<1", False),
        ("not-installed", False),
        ("not-installed; python_version < '3'", True),
        ("--no-index", True),
        ("--constrain not-installed==1", True),
        ("--constrain torch<1", False),
        ("lightning-cumulus[peft]", True),
        ("fsspec[dropbox]", False),
        ("torch @ file:///torch.whl", False),
        ("file:///torch.whl", False),
    ],
)
def test_what_the_host_satisfies(line, expected):
    assert is_satisfied([line]) is expected


def test_two_builders_share_one_environment_on_top_of_the_hosts(tmp_path, wheel):
    for version in ("1.0", "2.0"):
        wheel("addon", version, requires=["torch"])
    wheel("filelock", "99.0")
    lines = ["addon", "filelock>=99", "--constrain addon<2"]

    builders = [builder(tmp_path, name, *lines) for name in "ab"]
    outputs = [process.communicate()[0] for process in builders]

    assert sum("Successfully installed" in output for output in outputs) == 1
    python = ensure_environment(lines, tmp_path / "cache")
    assert (tmp_path / "a").read_text() == (tmp_path / "b").read_text() == str(python)
    code = "import addon, filelock, cumulus, fsspec; print(addon.version, filelock.version)"
    assert output_of(python, code) == "1.0 99.0"
    assert output_of(sys.executable, "import filelock; print(filelock.__version__)") != "99.0"


def test_a_killed_install_is_built_again(tmp_path, wheel):
    wheel("addon")
    victim = builder(tmp_path, "result", "addon")
    until(lambda: list(tmp_path.glob("cache/*/env-*/constraints.txt")))
    os.killpg(victim.pid, 9)
    victim.communicate()
    assert not (tmp_path / "result").exists()

    python = ensure_environment(["addon"], tmp_path / "cache")

    assert output_of(python, "import addon; print(addon.version)") == "1.0"
    assert len(list(tmp_path.glob("cache/*/env-*"))) == 1


def test_a_rebuilt_local_wheel_is_installed_anew(tmp_path, wheel):
    for answer in (1, 2):
        lines = read_requirements([str(wheel("addon", code=f"answer = {answer}"))], None)
        python = ensure_environment(lines, tmp_path / "cache")
        assert output_of(python, "import addon; print(addon.answer)") == str(answer)


def test_a_failed_install_gives_pips_words_and_keeps_nothing(tmp_path, wheel):
    with pytest.raises(CumulusError, match="No matching distribution found for absent"):
        ensure_environment(["absent"], tmp_path / "cache")
    assert not list(tmp_path.glob("cache/*/env-*"))
