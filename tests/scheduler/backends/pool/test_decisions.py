import random
import time
from datetime import datetime
from types import SimpleNamespace

import pytest

from cumulus import InputError
from cumulus.units import GIB
from cumulus_scheduler.backends.local.queue import Queue
from cumulus_scheduler.backends.pool.head.decisions import decide
from cumulus_scheduler.backends.pool.head.machines import Machines, Workstation
from cumulus_scheduler.backends.pool.offer import Offer
from cumulus_scheduler.backends.pool.options import PoolSettings
from cumulus_scheduler.jobs.reports import GpuReport
from cumulus_scheduler.placement import Evict, Request, Running, Share, Start, Wait, Waiting


def worker(name, *sizes, **offer):
    gpus = [GpuReport(id=f"g{n}", index=n, model="card", memory_bytes=size * GIB) for n, size in enumerate(sizes)]
    return Workstation(name, Offer(cpus=8, ram_bytes=GIB, gpus=gpus, **offer), time.time(), boot=1)


def waits(job_id, gib=24, priority=5, since=0):
    return Waiting(job_id, Request(vram_bytes=gib * GIB), priority, since)


def runs(job_id, node, gpu="g0", priority=5, since=0):
    return Running(job_id, Request(vram_bytes=24 * GIB), priority, (Share(node, (gpu,), (24 * GIB,)),), since)


def decided(workers, running, waiting, last_start=None):
    """A job's id is its owner's initial and more. It has an image if it ends in "i"."""
    return decide(
        workers,
        running,
        waiting,
        owner=lambda job_id: job_id[0],
        barred=lambda job_id: frozenset(
            each.name for each in workers if job_id[-1] == "i" and not each.offer.runs_images
        ),
        last_start=last_start or {},
        past=[],
    )


def of_kind(kind, decisions):
    return [decision.job_id for decision in decisions if isinstance(decision, kind)]


def test_members_take_turns_whatever_their_priorities_and_each_keeps_their_own_order():
    flood = [waits(f"a{n}", priority=10, since=n) for n in range(9)]
    late = [waits("b0", priority=1, since=20), waits("b1", priority=1, since=21), waits("b2", priority=2, since=22)]

    assert sorted(of_kind(Start, decided([worker("w", 24, 24, 24, 24)], [], flood + late))) == ["a0", "a1", "b0", "b2"]


def test_a_newcomer_evicts_only_down_to_equal_shares_and_the_least_important_first():
    running = [runs(f"a{n}", "w", f"g{n}", priority) for n, priority in enumerate([10, 3, 10, 4])]

    decisions = decided([worker("w", 24, 24, 24, 24)], running, [waits(f"b{n}", priority=1) for n in range(4)])

    assert sorted(of_kind(Evict, decisions)) == ["a1", "a3"]
    assert {each.reason for each in decisions if isinstance(each, Evict)} == {
        "Evicted for a job of b, who had less than a fair share of the pool."
    }


def test_one_card_is_not_fought_over_and_goes_next_to_whoever_has_waited():
    card, queue = [worker("w", 24)], [waits("a1", priority=10), waits("b0", since=9)]

    assert of_kind(Evict, decided(card, [runs("a0", "w", priority=10)], queue)) == []
    assert of_kind(Start, decided(card, [], queue, last_start={"a": 5})) == ["b0"]


def test_a_member_alone_has_their_priorities_as_on_one_machine():
    assert of_kind(Evict, decided([worker("w", 24)], [runs("a0", "w")], [waits("a1", priority=6)])) == ["a0"]


def test_a_job_says_which_closed_workers_it_waits_for():
    workers = [worker("small", 16), worker("big", 80, closed="is paused by its owner")]

    decisions = decided(workers, [], [waits("a0", 40), waits("a1", 100), waits("a2i", 8), waits("a3", 8)])

    assert {each.job_id: each.reason for each in decisions if isinstance(each, Wait)} == {
        "a0": "Waits for a worker: big is paused by its owner.",
        "a1": "No worker that could run it has joined the pool.",
        "a2i": "No worker that could run it has joined the pool.",
    }


@pytest.mark.parametrize("seed", range(20))
def test_what_starts_fits_together_on_open_workers_that_can_run_it(seed):
    draw = random.Random(seed)
    workers = {
        name: worker(
            name,
            *draw.choices([16, 24, 80], k=draw.randint(1, 3)),
            runs_images=draw.random() < 0.5,
            closed=draw.choice([None, None, "is paused"]),
        )
        for name in "uvwxyz"
    }
    names = [f"{draw.choice('abc')}{n}{draw.choice(['', 'i'])}" for n in range(30)]
    queue = [waits(name, draw.choice([6, 12, 20, 60]), draw.randint(1, 10), n) for n, name in enumerate(names)]

    decisions = decided(list(workers.values()), [], queue)

    assert sorted(each.job_id for each in decisions) == sorted(names)
    free = {(name, gpu.id): gpu.memory_bytes for name, each in workers.items() for gpu in each.offer.gpus}
    for start in (each for each in decisions if isinstance(each, Start)):
        (share,) = start.shares
        free[share.node, share.gpu_ids[0]] -= share.vram_bytes[0]
        assert not workers[share.node].closed
        assert workers[share.node].offer.runs_images or not start.job_id.endswith("i")
    assert min(free.values()) >= 0


@pytest.mark.parametrize(
    ("hours", "moment", "lends"),
    [
        ([], "Mon 12:00", True),
        (["19:00-08:00"], "Tue 07:59", True),
        (["19:00-08:00"], "Tue 08:00", False),
        (["19:00-08:00", "Sat-Sun"], "Sun 12:00", True),
        (["fri 22:00-6:00"], "Sat 05:00", True),
        (["fri 22:00-6:00"], "Fri 05:00", False),
        (["fri-mon"], "Mon 23:59", True),
        (["fri-mon"], "Tue 00:00", False),
        (["wed 12:00-24:00"], "Wed 23:00", True),
        (["wed 12:00-24:00"], "Thu 00:30", False),
    ],
)
def test_the_hours_of_a_worker(hours, moment, lends):
    day = 1 + ["Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun"].index(moment[:3])

    assert PoolSettings(pool_hours=hours).lends_at(datetime.fromisoformat(f"2024-01-0{day}{moment[3:]}")) == lends


@pytest.mark.parametrize("period", ["nights", "25:00-3:00", "19-8", ""])
def test_hours_that_cannot_be_read_are_refused(period):
    with pytest.raises(InputError, match="is not a period"):
        PoolSettings.validated({"pool_hours": [period]}, "setting")


def test_silence_counts_only_while_the_head_has_kept_listening(home, monkeypatch):
    def at(seconds):
        monkeypatch.setattr("cumulus_scheduler.backends.pool.head.machines.time", SimpleNamespace(time=lambda: seconds))

    with Queue(home.create()) as queue:
        at(0)
        machines = Machines(queue)
        for seconds in (10, 20, 30):
            at(seconds)
            machines.update([], [])
            assert machines.has_listened(25) == (seconds == 30)
        at(200)
        assert not machines.has_listened(25)
        machines.update([], [])
        assert not machines.has_listened(25)
