import csv
import gzip
import os
import random
from pathlib import Path

import pytest

from cumulus.units import MIB
from cumulus_predictor.memory.allocator import Allocator, replay, smallest_capacity
from cumulus_predictor.memory.timeline import Timeline


def read_csv(path):
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt") as stream:
        return list(csv.DictReader(stream))


def replay_log(events):
    """Addresses serve to pair each free with its allocation, and to lay out a warm start."""
    allocator, live = Allocator(), {}
    start = {action: [] for action in ("init_segment", "init_block")}
    for event in events:
        if event["action"] in start:
            start[event["action"]].append((int(event["address"]), int(event["block_size"] or event["size"])))
    for base, size in sorted(start["init_segment"], reverse=True):
        inside = sorted(block for block in start["init_block"] if base <= block[0] < base + size)
        blocks = allocator.restore(size, [(address - base, length) for address, length in inside])
        live.update(zip((address for address, _ in inside), blocks, strict=True))
    for event in events:
        if event["action"] == "alloc":
            live[int(event["address"])] = allocator.allocate(int(event["size"]))
        elif event["action"] == "free":
            allocator.free(live.pop(int(event["address"])))
        elif event["action"] == "segment_free":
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
    allocator = Allocator()
    allocator.allocate(request_bytes)
    assert (allocator.allocated, allocator.reserved) == (allocated, reserved)


def test_streams_share_no_cache():
    allocator = Allocator()
    allocator.free(allocator.allocate(30 * MIB, stream=0))
    allocator.allocate(30 * MIB, stream=1)
    assert allocator.reserved == 60 * MIB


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
