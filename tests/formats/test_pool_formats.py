"""A home that is a pool's head, worker and member, in version 1 of their formats. pool/ must never be edited."""

import shutil
from pathlib import Path

import pytest

from cumulus.units import GIB
from cumulus_scheduler.backends.local.queue import Queue
from cumulus_scheduler.backends.pool import packs
from cumulus_scheduler.backends.pool.head.machines import Machines
from cumulus_scheduler.backends.pool.head.roll import Roll
from cumulus_scheduler.backends.pool.head.store import Store
from cumulus_scheduler.backends.pool.line import HeadLine
from cumulus_scheduler.backends.pool.roles import Invitation, Role

STORED = Path(__file__).with_name("pool")


@pytest.fixture
def head(home):
    shutil.copytree(STORED / "home", home.root)
    return Role(home, "head")


def test_the_head_knows_its_members_its_workers_and_its_queue(head):
    store = Store(head)

    assert (list(Roll(head).current("worker")), Roll(head).revoked()) == (["ada"], ["42"])
    assert Roll(head).invite("kim", "member").token == "a.token"
    with Queue(store.home) as queue:
        assert [(job.job_id, job.held) for job in queue.reports()] == [("0123abcd", True)]
        assert Machines(queue).workers["ada"].offer.gpus[0].memory_bytes == 24 * GIB
    order = store.order("0123abcd")
    assert (store.owner("0123abcd"), order.environment) == ("kim", {"NOTE": "an example"})
    assert order.job().request.vram_bytes == 4 * GIB


def test_a_jobs_files_unpack(head, tmp_path):
    shelf = Store(head).shelf("0123abcd")

    for part in shelf.parts():
        packs.unpack(shelf.index(part), {}, shelf, tmp_path)

    assert (tmp_path / "logs" / "rank-0.log").read_text() == "the first line\nmore\n"
    assert (tmp_path / "work" / "job.py").read_text() == 'print("hello")\n'
    assert (tmp_path / "work" / "data").readlink() == Path("/data")


def test_a_member_and_a_worker_know_their_pool(head, home):
    line = HeadLine(Role(home, "member"))

    assert [job.status for job in line.jobs().jobs] == ["pending"]
    assert [(each.name, each.waiting) for each in line.pool().members] == [("kim", 1)]
    assert Role(home, "worker").terms().is_confined
    assert Invitation.parse((STORED / "invitation.txt").read_text()) == Invitation(
        kind="worker", name="ada", host="lab1", port=9618, token="another.token"
    )
