import array
import errno
import json
import random
import subprocess
import sys
import uuid

import pytest

from cumulus.errors import NewerFormatError
from cumulus.storage.checkpoints import CheckpointStore, SupersededError
from waiting import until


@pytest.fixture(params=["local", "memory"])
def url(request, tmp_path):
    return str(tmp_path / "odd [name]::*") if request.param == "local" else f"memory://{uuid.uuid4().hex}"


def save(store, step, **options):
    return store.save({"data": lambda stream: stream.write(b"%d" % step * 100)}, {"step": step}, **options)


def steps(store):
    return [checkpoint.metadata["step"] for checkpoint in store.committed()]


def test_writes_that_are_sent_on_in_pieces_arrive_whole(url, monkeypatch):
    monkeypatch.setattr("cumulus.storage.checkpoints._WRITE_BEHIND_BYTES", 1000)
    parts = [b"", b"x" * 10, array.array("d", range(700)), b"y" * 2000]
    store = CheckpointStore(url)
    store.save({"data": lambda stream: [stream.write(part) for part in parts]}, {})
    with store.latest().open("data") as stream:
        assert stream.read() == b"".join(map(bytes, parts))


def test_the_newest_few_and_the_pinned_are_kept(url):
    store = CheckpointStore(url, keep=3)
    for step in range(12):
        save(store, step, pinned=step == 2)

    assert steps(store) == [11, 10, 9, 2]
    assert store.latest().open("data").read() == b"11" * 100


@pytest.mark.parametrize(("file", "content"), [("data", b"3" * 100), ("data", None), ("manifest.json", b'{"form')])
def test_damage_falls_back_to_an_older_checkpoint_and_never_displaces_it(url, file, content):
    store = CheckpointStore(url)
    save(store, 1)
    damaged = save(store, 2).location / file
    damaged.remove()
    if content:
        with damaged.open("wb") as stream:
            stream.write(content)

    successor = CheckpointStore(url, attempt=2)
    assert successor.latest().metadata == {"step": 1}
    save(successor, 3)
    assert steps(successor) == [3, 1]


def test_a_failed_write_leaves_the_store_as_it_was(url):
    def fill_the_disk(stream):
        stream.write(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    store = CheckpointStore(url, keep=1)
    first = save(store, 1)
    with pytest.raises(OSError, match="No space"):
        store.save({"data": fill_the_disk}, {})

    assert store.location.names() == [first.location.name]


def test_a_superseded_attempt_cannot_commit(url):
    old, new = CheckpointStore(url, attempt=9, keep=1), CheckpointStore(url, attempt=10, keep=1)
    old.claim()
    save(old, 1)
    new.claim()

    with pytest.raises(SupersededError):
        save(old, 2)
    assert steps(new) == [1]
    save(new, 3)
    assert steps(new) == [3]


def test_files_of_several_ranks_count_only_once_committed(url):
    ranks = [CheckpointStore(url) for _ in range(2)]
    name = ranks[0].next_name()
    files = [store.write_file(name, f"rank-{n}", lambda stream: stream.write(b"x")) for n, store in enumerate(ranks)]
    assert ranks[1].latest() is None

    ranks[0].commit(name, files, {})
    assert [file.name for file in ranks[1].latest().files] == ["rank-0", "rank-1"]


def test_a_later_format_is_refused_and_left_alone(tmp_path):
    manifest = (save(CheckpointStore(str(tmp_path)), 1).location / "manifest.json").local_path
    manifest.write_text(json.dumps({"format_version": 2}))

    with pytest.raises(NewerFormatError):
        CheckpointStore(str(tmp_path)).latest()
    assert manifest.exists()


def test_a_writer_killed_at_any_moment_leaves_its_last_commit_or_a_later_one(tmp_path):
    writer = """
import itertools, sys
from cumulus.storage.checkpoints import CheckpointStore
store = CheckpointStore(sys.argv[1], attempt=int(sys.argv[2]), keep=1)
for step in itertools.count():
    store.save({"data": lambda stream: stream.write(bytes([step % 256]) * 200_000)}, {"step": step})
    print(step, flush=True)
"""
    generator = random.Random(1)
    for attempt in range(1, 7):
        log = tmp_path / f"{attempt}.log"
        with log.open("w") as output:
            process = subprocess.Popen([sys.executable, "-c", writer, tmp_path / "store", str(attempt)], stdout=output)
        wanted = generator.randint(1, 10)
        until(lambda log=log, wanted=wanted: log.read_text().count("\n") >= wanted)
        process.kill()
        process.wait()

        latest = CheckpointStore(str(tmp_path / "store")).latest()
        assert latest.location.name.startswith(f"{attempt:04d}-")
        assert latest.metadata["step"] >= int(log.read_text().split()[-1])
