import csv
import gzip
import os
import random
from itertools import pairwise
from pathlib import Path

import pytest

from cumulus.units import MIB
from cumulus_predictor.memory.allocator import Allocator, Replay, replay, smallest_capacity
from cumulus_predictor.memory.timeline import Timeline


def read_csv(path):
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt") as stream:
        return list(csv.DictReader(stream))


def replay_log(events):
    """Addresses serve to pair each free with its allocation, and to lay out a warm start."""
    timeline, live, segments, gaps, releases = Timeline(), {}, [], [], []
    start = {action: [] for action in ("init_segment", "init_block")}
    for event in events:
        if event["action"] in start:
            start[event["action"]].append((int(event["address"]), int(event["block_size"] or event["size"])))
    for base, size in sorted(start["init_segment"], reverse=True):
        cursor, tensors = base, []
        inside = sorted(block for block in start["init_block"] if base <= block[0] < base + size)
        for address, length in [*inside, (base + size, 0)]:
            if address > cursor:
                gaps.append(timeline.number(address - cursor, "gap"))
                tensors.append(gaps[-1])
            if length:
                live[address] = timeline.number(length, "tensor")
                tensors.append(live[address])
            cursor = address + length
        segments.append(tensors)
    timeline.free(*gaps)
    for event in events:
        if event["action"] == "alloc":
            live[int(event["address"])] = timeline.allocate(int(event["size"]), "tensor")
        elif event["action"] == "free":
            timeline.free(live.pop(int(event["address"])))
        elif event["action"] == "segment_free":
            releases.append(len(timeline.events))
    allocator = Allocator(timeline)
    for tensors in segments:
        allocator.restore(tensors)
    for first, last in pairwise([0, *releases, None]):
        allocator.run(timeline.events[first:last])
        allocator.empty_cache()
    return allocator


def test_the_simulator_matches_real_logs_within_one_percent():
    if not os.environ.get("ALLOCATOR_LOGS"):
        pytest.skip("set ALLOCATOR_LOGS to a folder of the logs that docs/benchmarks.md lists")
    folder = Path(os.environ["ALLOCATOR_LOGS"])
    logs = read_csv(folder / "index.csv")
    assert logs
    for log in logs:
        allocator = replay_log(read_csv(folder / log["file"]))
        assert allocator.peak_allocated == pytest.approx(int(log["peak_allocated_bytes"]), rel=0.001), log["file"]
        assert allocator.peak_reserved == pytest.approx(int(log["peak_reserved_bytes"]), rel=0.01), log["file"]


@pytest.mark.parametrize(
    ("request_bytes", "allocated", "reserved"),
    [(1, 512, 2 * MIB), (MIB + 1, MIB + 512, 20 * MIB), (11 * MIB, 12 * MIB, 12 * MIB)],
)
def test_requests_are_rounded_as_pytorch_rounds_them(request_bytes, allocated, reserved):
    timeline = Timeline()
    timeline.allocate(request_bytes, "scratch")
    assert replay(timeline) == Replay(allocated, reserved)


def test_streams_share_no_cache():
    timeline = Timeline()
    timeline.pulse("scratch", 30 * MIB)
    timeline.streams[timeline.allocate(30 * MIB, "scratch")] = 1
    assert replay(timeline).reserved_bytes == 60 * MIB


def test_a_full_card_gives_its_cache_back():
    timeline = Timeline()
    for size in (100, 200, 300):
        timeline.pulse("scratch", size * MIB)
    unlimited = replay(timeline)
    assert unlimited.reserved_bytes == 600 * MIB
    assert smallest_capacity(timeline, unlimited) == 300 * MIB


@pytest.mark.parametrize("seed", range(10))
def test_the_smallest_capacity_fits(seed):
    generator, timeline, live = random.Random(seed), Timeline(), []
    for _ in range(300):
        if live and generator.random() < 0.45:
            timeline.free(live.pop(generator.randrange(len(live))))
        else:
            live.append(timeline.allocate(int(2 ** generator.uniform(8, 29)), "scratch"))
    unlimited = replay(timeline)
    capacity = smallest_capacity(timeline, unlimited)
    assert timeline.peak().size_bytes <= capacity <= unlimited.reserved_bytes
    assert replay(timeline, capacity).reserved_bytes <= capacity
