"""What `counting.py` left in a job when it was stopped at sample 3, in version 1 of each format, still resumes."""

import json
import re
import shutil
from pathlib import Path

import pytest

from cumulus.errors import CumulusError
from cumulus.runs.attempt import Attempt
from cumulus.storage.run_folder import RunFolder
from cumulus.training import attachment

HERE = Path(__file__).parent


def environment(folder, store, number):
    return Attempt(folder=RunFolder(folder / "job"), number=number, checkpoint_url=str(store)).to_environment()


@pytest.fixture
def samples(tmp_path):
    return shutil.copytree(HERE / "version-1", tmp_path / "samples")


@pytest.mark.parametrize("kind", ["trainer", "epochs"])
def test_it_goes_on_with_the_samples_that_were_left(warm, tmp_path, samples, kind):
    def seen(store, number):
        output = warm.run(HERE / "counting.py", kind, env=environment(tmp_path, store, number)).output
        return re.findall(r"^sample (\d)", output, re.MULTILINE)

    order = seen(tmp_path / "fresh", 1)
    assert seen(samples / kind, 2) == order[order.index("3") + 1 :] != []


@pytest.mark.parametrize("kind", ["trainer", "epochs"])
def test_a_later_checkpoint_is_refused(warm, tmp_path, samples, kind):
    (manifest,) = samples.glob(f"{kind}/*/*/manifest.json")
    record = json.loads(manifest.read_text())
    record["metadata"]["format_version"] = 2
    manifest.write_text(json.dumps(record))
    refused = warm.run(HERE / "counting.py", kind, env=environment(tmp_path, samples / kind, 2), expect=1)
    assert "has format version 2" in refused.output


def test_a_job_that_was_detached_stays_so(samples, monkeypatch):
    for name, value in environment(samples, samples, 3).items():
        monkeypatch.setenv(name, value)
    with pytest.raises(CumulusError, match="could not be restored"):
        attachment.check_not_detached()
