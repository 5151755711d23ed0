"""These tests run in the usual environment. What they rehearse runs in another, which has PyTorch's CUDA build."""

import shutil
import textwrap
from pathlib import Path

import pytest

from cumulus_predictor import rehearse


class Project:
    """A folder of the user's, with the scripts of `scripts/` in it. Their environment has no Cumulus."""

    def __init__(self, folder):
        self.folder = shutil.copytree(Path(__file__).with_name("scripts"), folder)

    def write(self, source, name="train.py"):
        (self.folder / name).write_text(textwrap.dedent(source).lstrip())
        return self.folder / name

    def rehearse(self, command, env=None, **options):
        words = command.split() if isinstance(command, str) else command
        return rehearse(words, cwd=self.folder, env={"PYTHONPATH": "", **(env or {})}, **options)

    def rehearse_script(self, source, **options):
        return self.rehearse(["python", self.write(source).name], **options)


@pytest.fixture(scope="session")
def compiled(tmp_path_factory):
    return tmp_path_factory.mktemp("compiled")


@pytest.fixture
def project(tmp_path, monkeypatch, home, compiled):
    home.create().cache.mkdir()
    (home.cache / "stand-in").symlink_to(compiled)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("USE_HUB_KERNELS", "0")
    monkeypatch.setenv("HF_HOME", str(tmp_path / "huggingface"))
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch"))
    return Project(tmp_path / "user's project")
