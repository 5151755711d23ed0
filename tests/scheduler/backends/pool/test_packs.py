import os
import random
import shutil
from functools import partial

import pytest

from cumulus.errors import CumulusError
from cumulus_scheduler.backends.pool import packs
from cumulus_scheduler.backends.pool.packs import PackedFile, Piece, Shelf


class Journey:
    """A job's folder, the head's shelf, and a copy that follows the shelf."""

    def __init__(self, folder):
        self.source, self.copy, self.head = folder / "source", folder / "copy", Shelf(folder / "head").create()
        (self.source / "work").mkdir(parents=True)
        self.copy.mkdir()
        self.sent, self.known = {}, {}

    def letter(self, look=None):
        shutil.rmtree(folder := self.source.with_name("letter"), ignore_errors=True)
        look = look or partial(packs.list_part, self.source, "work")
        Shelf(folder).write_index("work", packs.pack(self.source, look, self.sent, Shelf(folder)))
        return Shelf(folder)

    def send(self, look=None):
        self.head.take(letter := self.letter(look))
        self.sent = letter.index("work")
        return size_of(letter.blobs)

    def fetch(self):
        """With only the blobs that it would download."""
        index, known = self.head.index("work"), packs.still_there(self.known, self.copy)
        shutil.rmtree(folder := self.source.with_name("arrived"), ignore_errors=True)
        for blob in Shelf(folder).create().lacks(packs.pieces_of(index, known)):
            shutil.copy(self.head.blobs / blob, Shelf(folder).blobs)
        packs.unpack(index, known, Shelf(folder), self.copy)
        self.known = index


def size_of(folder):
    return sum(path.stat().st_size for path in folder.iterdir())


def picture(root):
    def content(path):
        status = path.lstat()
        if path.is_symlink():
            return path.readlink()
        return None if path.is_dir() else (path.read_bytes(), status.st_mode, status.st_mtime_ns)

    return {path.relative_to(root): content(path) for path in root.rglob("*")}


def disturb(work, draw, clock):
    path = work.joinpath(*draw.choices(["a", "b c", os.fsdecode(b"\xff")], k=draw.randint(1, 2)))
    action = draw.choice(["append", "append", "append", "rewrite", "cut", "remove", "link", "folder", "chmod"])
    if path.parent.is_symlink() or path.parent.is_file():
        path.parent.unlink()
    path.parent.mkdir(exist_ok=True)
    if action in ("remove", "link", "folder") or path.is_symlink() or path.is_dir():
        shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink(missing_ok=True)
    if action == "link":
        path.symlink_to("/nowhere")
    elif action == "folder":
        path.mkdir()
    elif action != "remove":
        with path.open("wb" if action == "rewrite" else "ab") as stream:
            stream.write(draw.randbytes(draw.choice([0, 1, 50, 3000])))
            stream.truncate(stream.tell() // 2 if action == "cut" else None)
        path.chmod(draw.choice([0o644, 0o755]) if action == "chmod" else 0o644)
    if action != "remove":
        os.utime(path, ns=(clock, clock), follow_symlinks=False)


@pytest.mark.parametrize("seed", range(8))
def test_a_copy_follows_any_changes_however_many_it_misses_and_whichever_letters_are_in_doubt(tmp_path, seed):
    journey, draw = Journey(tmp_path), random.Random(seed)
    for clock in range(1, 60):
        disturb(journey.source / "work", draw, clock)
        if draw.random() < 0.2:
            letter = journey.letter()
            if draw.random() < 0.5:
                journey.head.take(letter)
            journey.sent = packs.common(journey.sent, letter.index("work"))
        elif draw.random() < 0.7:
            journey.send()
            if draw.random() < 0.5:
                journey.fetch()
                assert picture(journey.copy) == picture(journey.source)
    journey.send()

    assert {path.name for path in journey.head.blobs.iterdir()} == packs.blobs_of(journey.sent)
    assert not packs.differs(packs.list_part(journey.source, "work"), journey.sent)


def test_a_growing_file_is_not_sent_whole_again_and_stays_the_same_file_for_its_readers(tmp_path):
    journey, log, sent = Journey(tmp_path), tmp_path / "source" / "work" / "log", 0
    log.write_bytes(b"first\n" * 10_000)
    journey.send()
    journey.fetch()
    with (journey.copy / "work" / "log").open("rb") as reader:
        reader.read()
        for line in range(64):
            with log.open("ab") as stream:
                stream.write(b"%9d\n" % line)
            sent += journey.send()
            journey.fetch()
            assert reader.read() == b"%9d\n" % line

    assert sent <= 640 * 4
    assert len(journey.sent["work/log"].pieces) == 2


@pytest.mark.parametrize("has_arrived", [True, False])
def test_a_letter_in_doubt_does_not_have_a_growing_file_sent_whole_again(tmp_path, has_arrived):
    journey, log = Journey(tmp_path), tmp_path / "source" / "work" / "log"
    log.write_bytes(b"first\n" * 10_000)
    journey.send()
    log.write_bytes(log.read_bytes() + b"second\n")
    letter = journey.letter()
    if has_arrived:
        journey.head.take(letter)
    journey.sent = packs.common(journey.sent, letter.index("work"))

    assert journey.send() == len(b"second\n")
    journey.fetch()
    assert picture(journey.copy) == picture(journey.source)


def test_a_fetch_that_was_cut_short_goes_on_with_what_it_lacks_and_with_the_smallest_first(tmp_path):
    shelf, sizes = Shelf(tmp_path).create(), {"missing": 90, "whole": 50, "half": 40, "newest": 3}
    (shelf.blobs / "whole").write_bytes(bytes(50))
    (shelf.blobs / "half").write_bytes(bytes(20))

    assert shelf.lacks(Piece(blob, 0, size, "") for blob, size in sizes.items()) == ["newest", "half", "missing"]


def test_a_checkpoint_that_is_replaced_while_it_is_listed_gives_the_new_one_whole(tmp_path):
    journey, work = Journey(tmp_path), tmp_path / "source" / "work"
    (work / "old").write_text("old")
    looks = []

    def look():
        looks.append(packs.list_part(journey.source, "work"))
        if len(looks) == 1:
            (work / "new").write_text("new")
            (work / "old").unlink()
        return looks[-1]

    journey.send(look)
    journey.fetch()

    assert picture(journey.copy) == picture(journey.source)


def test_a_fetched_file_that_its_owner_has_changed_or_deleted_comes_again(tmp_path):
    journey = Journey(tmp_path)
    for name in "ab":
        (journey.source / "work" / name).write_text(name * 9)
    journey.send()
    journey.fetch()
    (journey.copy / "work" / "a").unlink()
    (journey.copy / "work" / "b").write_text("edited")

    journey.fetch()

    assert picture(journey.copy) == picture(journey.source)


def test_a_damaged_blob_is_told(tmp_path):
    journey = Journey(tmp_path)
    (journey.source / "work" / "model").write_text("weights")
    journey.send()
    next(journey.head.blobs.iterdir()).write_text("weighty")

    with pytest.raises(CumulusError, match="model was damaged"):
        journey.fetch()


@pytest.mark.parametrize(
    ("part", "name"),
    [("work", "work/../job.json"), ("work", "/work/x"), ("work", "logs/x"), ("records", "destination.json")],
)
def test_an_index_cannot_name_a_place_outside_its_part(tmp_path, part, name):
    Shelf(tmp_path).write_index(part, {name: PackedFile(0o100644)})

    with pytest.raises(CumulusError, match="is damaged"):
        Shelf(tmp_path).index(part)


def test_nothing_is_written_through_a_link(tmp_path):
    (tmp_path / "root").mkdir()
    index = {"work": PackedFile(0o120777, link=str(tmp_path)), "work/planted": PackedFile(0o100644)}

    with pytest.raises(CumulusError):
        packs.unpack(index, {}, Shelf(tmp_path), tmp_path / "root")

    assert not (tmp_path / "planted").exists()


def test_a_file_that_is_being_written_anew_keeps_its_last_whole_state_and_a_growing_one_is_sent(tmp_path):
    journey, work = Journey(tmp_path), tmp_path / "source" / "work"
    for name in ("last.pt", "metrics.csv"):
        (work / name).write_text("whole")
    journey.send()

    with (work / "last.pt").open("w") as model, (work / "metrics.csv").open("a") as metrics:
        for stream in (model, metrics):
            print("half", end="", file=stream, flush=True)
        journey.send()
        journey.fetch()
        assert {path.name: path.read_text() for path in journey.copy.glob("*/*")} == {
            "last.pt": "whole",
            "metrics.csv": "wholehalf",
        }
    journey.send()
    journey.fetch()

    assert picture(journey.copy) == picture(journey.source)
