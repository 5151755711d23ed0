"""Every snippet of the README runs, and prints what the README shows."""

import re

import pytest

from manual import ROOT, shell, snippets

(SCRIPT,) = snippets("README.md", "python")
FIRST_STEPS, PREDICTION = snippets("README.md", "bash")
REHEARSAL, RESUME = snippets("README.md", "console")


def commands(session):
    return re.findall(r"^\$ (.*)", session, re.MULTILINE)


def without_figures(text):
    """Times, ids, steps and bars differ between runs, and the learned correction between releases."""
    text = re.sub(r"^\w+ +\d+ [\d:]{8}|█", "", text, flags=re.MULTILINE)
    return [" ".join(line.split()) for line in re.sub(r"\b[0-9a-f]{8}\b|\d[\d.]*", "N", text).splitlines()]


def missing_lines(session, output):
    printed = iter(without_figures(output))
    return [line for line in without_figures(session) if not line.startswith(("$", "...")) and line not in printed]


def test_the_first_steps_name_targets_that_exist_and_the_demo_installs_no_extra():
    """`test_first_steps.py` installs the package and runs the demo."""
    demo, test, install = (line.partition("#")[0].strip() for line in FIRST_STEPS.splitlines())

    planned = shell(f"{demo} --dry-run --always-make", ROOT)

    assert re.findall(r"pip install .* (\S+)$", planned, re.MULTILINE) == ["."]
    assert "bin/cumulus demo" in planned
    assert "pytest" in shell(f"{test} --dry-run", ROOT)
    assert install == "pip install ."


def test_the_prediction_fits(tmp_path):
    assert "usable): fits" in shell(PREDICTION, tmp_path)


@pytest.mark.cuda_build
def test_the_rehearsal_prints_what_is_shown(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)

    output = shell(*commands(REHEARSAL), tmp_path)

    assert missing_lines(REHEARSAL, output) == [], output
    for pattern in (r"activations +([\d.]+ GiB)", r"([\d.]+ GiB +train.py:\d+)"):
        assert re.search(pattern, output)[1] == re.search(pattern, REHEARSAL)[1]


def test_the_script_is_evicted_and_resumes_as_shown(cluster):
    cluster.script(SCRIPT)
    submit, *others = commands(RESUME)
    training = "until cumulus status $job | grep -E 'attached|failed' >/dev/null; do sleep 1; done"

    output = shell("\n".join([submit, training, *others]), cluster.folder)

    assert missing_lines(RESUME, output) == [], output
