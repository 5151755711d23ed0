import gc
import threading

import fsspec
import pytest
from fsspec.spec import AbstractBufferedFile
from pyftpdlib.authorizers import DummyAuthorizer
from pyftpdlib.handlers import FTPHandler
from pyftpdlib.servers import ThreadedFTPServer

from cumulus.storage.checkpoints import CheckpointStore
from cumulus.storage.locations import Location


@pytest.fixture
def ftp(tmp_path):
    users = DummyAuthorizer()
    users.add_user("ada", "sesame", str(tmp_path), perm="elradfmwMT")
    server = ThreadedFTPServer(("127.0.0.1", 0), type("Handler", (FTPHandler,), {"authorizer": users}))
    threading.Thread(target=server.serve_forever, kwargs={"timeout": 0.05}, daemon=True).start()
    yield f"ftp://ada:sesame@127.0.0.1:{server.address[1]}"
    server.close_all()


class CommitsOnClose(fsspec.AbstractFileSystem):
    """As adlfs does: `autocommit` means nothing to it, and the blocks that were sent count once the file is closed."""

    cachable = False

    def __init__(self):
        super().__init__()
        self.blobs = {}

    def _open(self, path, mode, block_size, **_):
        return Blob(self, path, mode, block_size)


class Blob(AbstractBufferedFile):
    def _upload_chunk(self, final=False):
        if final:
            self.fs.blobs[self.path] = self.buffer.getvalue()


def test_a_url_keeps_its_host_and_opens_again_in_another_process(ftp, tmp_path):
    store = CheckpointStore(f"{ftp}/new/runs/")
    store.claim()
    for step in range(3):
        store.save({"weights": lambda stream: stream.write(b"abc")}, {"step": step})

    assert (store.location / "a").parent.address == f"{ftp}/new/runs"
    assert "sesame" not in store.location.url
    assert CheckpointStore(store.location.address).latest().metadata == {"step": 2}
    assert len(list(tmp_path.glob("new/runs/*/weights"))) == 2


def test_a_write_that_fails_leaves_the_old_file_where_closing_commits():
    file = Location(CommitsOnClose(), "last.ckpt", "")
    with file.replacing() as stream:
        stream.write(b"whole")

    def fail():
        with file.replacing() as stream:
            stream.write(b"ha")
            raise KeyError

    with pytest.raises(KeyError):
        fail()
    gc.collect()
    assert file.filesystem.blobs == {"last.ckpt": b"whole"}


def test_s3_gets_parts_that_allow_a_file_of_500_gib(bucket):
    with (Location.parse("folder", bucket) / "weights").open("wb") as stream:
        assert stream.blocksize * 10_000 > 500 * 2**30
