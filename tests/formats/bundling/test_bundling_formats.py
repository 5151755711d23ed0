"""What version 1 of the gateway, the artifact store and the environment cache wrote can still be read."""

import shutil
from pathlib import Path

import pytest

from cumulus.errors import NewerFormatError
from cumulus.storage.home import Home
from cumulus_scheduler.artifacts.sync import ArtifactSync
from cumulus_scheduler.environments import venvs
from cumulus_scheduler.gateway.control import GatewayControl
from cumulus_scheduler.gateway.keys import api_key
from cumulus_scheduler.jobs.folder import JobFolder
from cumulus_scheduler.supervision.endpoints import find_endpoint


def read_environment(root):
    python = root / "environment/env-example/bin/python"
    python.parent.mkdir(parents=True)
    python.touch()
    return venvs._finished(root / "environment") == python


def read_endpoint(root):
    endpoint = find_endpoint(JobFolder(root / "job"))
    return endpoint.host, endpoint.port


FORMATS = [
    ("gateway/key.json", lambda root: api_key(Home(root), {}), "not-a-real-key"),
    ("gateway/address.json", lambda root: GatewayControl(Home(root))._address(), ("127.0.0.1", 24680)),
    ("job/attempts/1/node-0/service.json", read_endpoint, ("another-node", 8000)),
    ("store/.cumulus-index.json", lambda root: ArtifactSync(root / "new", str(root / "store")).restore(), ["kept.txt"]),
    ("environment/ready.json", read_environment, True),
]


@pytest.fixture
def root(tmp_path):
    return shutil.copytree(Path(__file__).with_name("v1"), tmp_path / "v1")


@pytest.mark.parametrize(("read", "expected"), [entry[1:] for entry in FORMATS])
def test_version_1_opens(root, read, expected):
    assert read(root) == expected


@pytest.mark.parametrize(("name", "read"), [entry[:2] for entry in FORMATS])
def test_a_newer_version_is_refused_and_left_alone(root, name, read):
    newer = (root / name).read_text().replace('"format_version": 1', '"format_version": 2')
    (root / name).write_text(newer)
    with pytest.raises(NewerFormatError):
        read(root)
    assert (root / name).read_text() == newer
