import io
import json
import os
import random
import shutil
import subprocess
import sys
import uuid
import zipfile

import fsspec
import pytest

from cumulus.errors import CumulusError
from cumulus_scheduler.artifacts import sync as artifact_sync
from cumulus_scheduler.artifacts.sync import ArtifactSync, mirror

EVENTS = "events.out.tfevents.1.host"


@pytest.fixture(params=["folder", "url"])
def url(request, tmp_path):
    return str(tmp_path / "store") if request.param == "folder" else f"memory://{uuid.uuid4().hex}"


@pytest.fixture
def local(tmp_path):
    (tmp_path / "artifacts").mkdir()
    return tmp_path / "artifacts"


def contents(folder):
    return {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def restored(url, tmp_path):
    folder = tmp_path / uuid.uuid4().hex
    ArtifactSync(folder, url).restore()
    return contents(folder)


def zipped(text):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr("data.pkl", text)
    return buffer.getvalue()


def safetensors(text):
    header = json.dumps({"w": {"dtype": "U8", "shape": [len(text)], "data_offsets": [0, len(text)]}}).encode()
    return len(header).to_bytes(8, "little") + header + text.encode()


def test_only_changes_are_sent_even_by_a_new_process(local, url, tmp_path):
    (local / "run[1]").mkdir()
    for name in ("a", "run[1]/b [1]*.png"):
        (local / name).write_text(name)
    assert sorted(ArtifactSync(local, url).upload()) == ["a", "run[1]/b [1]*.png"]
    (local / "a").write_text("new")

    assert ArtifactSync(local, url).upload() == ["a"]
    assert restored(url, tmp_path) == contents(local)
    shutil.rmtree(local)
    ArtifactSync(local, url).restore()
    assert ArtifactSync(local, url).upload() == []


@pytest.mark.parametrize("name", ["state.bin", "metrics.csv"])
def test_a_file_being_rewritten_does_not_replace_its_good_copy(local, url, tmp_path, name):
    sync = ArtifactSync(local, url)
    (local / name).write_text("good")
    sync.upload()
    with (local / name).open("w") as stream, (local / "new.bin").open("w"):
        print("first half,", end="", file=stream, flush=True)
        sync.upload()
        assert restored(url, tmp_path) == {name: b"good"}
        stream.write(" second half")
    sync.upload()
    assert restored(url, tmp_path) == {name: b"first half, second half", "new.bin": b""}


def test_a_file_that_changes_during_its_upload_waits_for_the_next(local, url, tmp_path, monkeypatch):
    sync, blocks = ArtifactSync(local, url), artifact_sync._blocks
    (local / "state").write_text("good")
    sync.upload()
    (local / "state").write_text("better")
    with monkeypatch.context() as patch:
        patch.setattr(artifact_sync, "_blocks", lambda *args: (local / "state").write_text("b") and blocks(*args))
        assert sync.upload() == []
    assert restored(url, tmp_path) == {"state": b"good"}


@pytest.mark.parametrize(("name", "encode"), [("last.pt", zipped), ("model.safetensors", safetensors)])
def test_a_checkpoint_whose_writer_was_killed_is_put_back(local, url, name, encode):
    sync, good = ArtifactSync(local, url), encode("good")
    (local / name).write_bytes(good)
    sync.upload()
    (local / name).write_bytes(encode("newer")[:-3])

    assert sync.upload() == []
    assert sync.restore() == [name]
    assert (local / name).read_bytes() == good


def test_a_killed_upload_leaves_the_good_copy(local, tmp_path):
    url = str(tmp_path / "store")
    (local / "state").write_text("good")
    ArtifactSync(local, url).upload()
    (local / "state").write_bytes(bytes(4 * 2**20))
    # The kernel ends the uploader as its copy passes the size limit.
    code = (
        "import pathlib, resource, signal, sys; from cumulus_scheduler.artifacts.sync import ArtifactSync;"
        "signal.signal(signal.SIGXFSZ, signal.SIG_DFL); resource.setrlimit(resource.RLIMIT_CORE, (0, 0));"
        "resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, 2**20));"
        "ArtifactSync(pathlib.Path(sys.argv[1]), sys.argv[2]).upload()"
    )
    assert subprocess.run([sys.executable, "-c", code, local, url]).returncode < 0
    assert list(tmp_path.glob("store/.*.partial"))

    assert restored(url, tmp_path) == {"state": b"good"}
    assert ArtifactSync(local, url).upload() == ["state"]
    assert not list(tmp_path.glob("store/.*.partial"))


def test_restoring_keeps_newer_local_work_and_replaces_older(local, url):
    for name in ("newer", "older"):
        (local / name).write_text("stored")
    ArtifactSync(local, url).upload()
    for name, seconds in (("newer", 2**32), ("older", 1)):
        (local / name).write_text("local")
        os.utime(local / name, (seconds, seconds))

    ArtifactSync(local, url).restore()

    assert contents(local) == {"newer": b"local", "older": b"stored"}


def test_what_the_job_deleted_stays_stored_but_does_not_come_back(local, url, tmp_path):
    sync = ArtifactSync(local, url)
    (local / "step-1").write_text("1")
    sync.upload()
    (local / "step-1").rename(local / "step-2")
    sync.upload()
    shutil.rmtree(local)
    sync.upload()

    assert restored(url, tmp_path) == {"step-2": b"1"}
    assert mirror(url, tmp_path / "mirror") == ["step-1", "step-2"]


def test_neither_links_nor_stored_names_lead_out_of_the_folder(local, tmp_path):
    url = f"memory://{uuid.uuid4().hex}"
    (tmp_path / "private").write_text("private")
    (local / "a").write_text("a")
    (local / "latest").symlink_to("a")
    (local / "out").symlink_to(tmp_path / "private")
    (local / "up").symlink_to(tmp_path)
    assert sorted(ArtifactSync(local, url).upload()) == ["a", "latest"]

    for name in ("../escaped", "up/escaped"):
        fsspec.filesystem("memory").pipe(f"{url}/{name}", b"x")
    assert ArtifactSync(local, url).restore() == []
    assert not (tmp_path / "escaped").exists()


def test_an_unusable_store_is_a_clear_error(local, tmp_path):
    (tmp_path / "file").touch()
    (local / "a").touch()
    with pytest.raises(CumulusError, match=r"Could not upload the artifacts to .*file/store"):
        ArtifactSync(local, str(tmp_path / "file/store")).upload()


@pytest.mark.parametrize("through_store", [False, True])
def test_a_reader_of_a_mirrored_event_file_sees_it_grow(local, url, tmp_path, through_store):
    sync, target = ArtifactSync(local, url), tmp_path / "mirror"

    def pass_on(data):
        writer.write(data)
        sync.upload()
        return mirror(url if through_store else local, target)

    with (local / EVENTS).open("wb", buffering=0) as writer:
        pass_on(b"one")
        with (target / EVENTS).open("rb") as reader:
            assert reader.read() == b"one"
            assert pass_on(b"two") == [EVENTS]
            assert reader.read() == b"two"
        assert pass_on(b"") == []


def test_a_mirror_converges_whatever_is_done_to_the_files(local, url, tmp_path):
    rng, sync = random.Random(5), ArtifactSync(local, url)
    for tick in range(60):
        file = local / rng.choice([EVENTS, "train.log", "table.csv", "blob"])
        with file.open(rng.choice(["ab", "ab", "wb"])) as stream:
            stream.write(rng.randbytes(rng.choice([0, 3, 5000])))
        os.utime(file, (tick, tick))
        sync.upload()
        mirror(url, tmp_path / "mirror")
        assert contents(tmp_path / "mirror") == contents(local)
