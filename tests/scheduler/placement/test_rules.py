"""Each rule of docs/placement.md, on a case small enough to check by eye."""

from dataclasses import replace

import pytest

from cumulus.units import GIB, MIB
from cumulus_scheduler.placement import Evict, Gpu, Node, Request, Running, Share, Start, Waiting, refusal, schedule
from cumulus_scheduler.placement.backfill import LONG_RUN_SECONDS


def box(*cards, name="box", cores=32, ram=128):
    gpus = [card if isinstance(card, Gpu) else Gpu(str(at), "A10", card * GIB) for at, card in enumerate(cards)]
    return Node(name, tuple(gpus), cores * 1000, ram * GIB)


def gib(size, **rest):
    return Request(vram_bytes=size * GIB, **rest)


def runs(job_id, size, gpu=0, priority=5, *, node="box", started_at=0, request=None, **rest):
    shares = (Share(node, (str(gpu),), (size * GIB,)),)
    return Running(job_id, request or gib(size), priority, shares, started_at, **rest)


def waits(job_id, request, priority=5, at=10, **rest):
    return Waiting(job_id, request, priority, at, **rest)


def decide(nodes, running, waiting, now=100, **rest):
    return {decision.job_id: decision for decision in schedule(nodes, running, waiting, now=now, **rest)}


def started(decisions):
    return {key: " ".join(each.shares[0].gpu_ids) for key, each in decisions.items() if isinstance(each, Start)}


def evicted(decisions):
    return {key for key, each in decisions.items() if isinstance(each, Evict)}


def test_jobs_share_a_gpu_to_the_byte():
    queue = [waits("a", gib(10)), waits("b", gib(14)), waits("c", Request(vram_bytes=1))]
    assert started(decide([box(24)], [], queue)) == {"a": "0", "b": "0"}


def test_queue_runs_by_priority_then_evictions_then_submission():
    queue = [
        waits("late", gib(1), at=3),
        waits("early", gib(1), at=2),
        waits("evicted", gib(1), at=4, evictions=9),
        waits("urgent", gib(1), 6, at=5),
    ]
    assert list(decide([box(24)], [], queue)) == ["urgent", "evicted", "early", "late"]


def test_whole_gpu_job_tolerates_a_desktop_but_not_a_neighbour():
    desktop, busy = Gpu("0", "A10", 24 * GIB, 400 * MIB), Gpu("1", "A10", 24 * GIB, 3 * GIB)
    decisions = decide([box(desktop, busy)], [], [waits("a", Request()), waits("b", Request(2))])
    assert decisions["a"].shares == (Share("box", ("0",), (24 * GIB - 400 * MIB,)),)
    assert "other people hold 3.0 GiB" in decisions["b"].reason


def test_memory_that_other_people_give_back_is_not_offered_beside_a_whole_gpu_job():
    assert not started(decide([box(24)], [runs("whole", 23, request=Request())], [waits("a", Request(vram_bytes=MIB))]))


def test_tight_card_is_given_whole_and_only_as_a_last_resort():
    request = gib(26, minimum_vram_bytes=22 * GIB)
    decisions = decide([box(24, 48)], [], [waits("a", request), waits("b", request), waits("c", request)])
    assert started(decisions) == {"a": "1", "b": "0"}
    assert decisions["b"].shares[0].vram_bytes == (24 * GIB,)
    assert "tight" in decisions["b"].reason


def test_whole_gpu_job_of_unknown_size_gets_the_largest_card_and_of_known_size_the_smallest():
    nodes = [box(16, 80, 24)]
    assert started(decide(nodes, [], [waits("a", Request())])) == {"a": "1"}
    assert started(decide(nodes, [], [waits("a", Request(minimum_vram_bytes=20 * GIB))])) == {"a": "2"}


@pytest.mark.parametrize(
    ("wanted", "gpu"), [("a100", "0"), ("A10", "1"), ("NVIDIA A10", "1"), ("A1", None), (".*", None)]
)
def test_models_match_as_whole_words(wanted, gpu):
    nodes = [box(Gpu("0", "NVIDIA A100-SXM4-80GB", 80 * GIB), Gpu("1", "NVIDIA A10", 24 * GIB))]
    assert started(decide(nodes, [], [waits("a", gib(1, gpu_models=(wanted,)))])).get("a") == gpu


def test_multi_node_job_gets_every_node_or_none():
    nodes = [box(24, 24), box(24, 24, name="other")]
    queue = [waits("a", Request(2, num_nodes=2))]
    assert [share.node for share in decide(nodes, [], queue)["a"].shares] == ["box", "other"]
    assert "room on only 1 node" in decide(nodes, [runs("r", 1)], queue)["a"].reason


def test_job_on_a_lost_gpu_or_node_does_not_disturb_the_rest():
    running = [runs("r", 24, gpu=7), runs("s", 24, node="gone")]
    assert started(decide([box(24)], running, [waits("a", Request())])) == {"a": "0"}


@pytest.mark.parametrize(
    ("priority", "victim", "goes"),
    [(5, 4, True), (5, 5, False), (4, 5, False), (7, 6, True), (9, 7, False), (10, 9, True), (10, 10, False)],
)
def test_who_may_evict_whom(priority, victim, goes):
    decisions = decide([box(24)], [runs("r", 20, priority=victim)], [waits("a", gib(20), priority, evictions=3)])
    assert evicted(decisions) == ({"r"} if goes else set())
    assert not started(decisions)


@pytest.mark.parametrize(
    ("running", "size", "victims"),
    [
        ([runs("a", 6, 0, 1), runs("b", 6, 0, 1), runs("c", 12, 0, 3)], 12, {"a", "b"}),
        ([runs("a", 6, 0, 1), runs("b", 6, 0, 1), runs("c", 12, 0, 1)], 12, {"c"}),
        ([runs("a", 2, 0, 1), runs("b", 22, 0, 3)], 12, {"b"}),
        ([runs("a", 12, 0, 1, started_at=5), runs("b", 12, 0, 1)], 12, {"a"}),
        ([runs("a", 8, 0, 1), runs("b", 16, 0, 5)], 12, set()),
        ([runs("a", 24, 0, 1, preemptible=False)], 12, set()),
        ([runs("a", 24, 0, 1, protected_until=101)], 12, set()),
        ([runs("a", 24, 0, 1, protected_until=100)], 12, {"a"}),
    ],
    ids=["lowest", "fewest", "all needed", "newest", "would not fit", "not preemptible", "protected", "no longer"],
)
def test_choice_of_victims(running, size, victims):
    assert evicted(decide([box(24)], running, [waits("new", gib(size))])) == victims


def test_one_job_across_two_gpus_is_evicted_before_two_jobs():
    wide = Running("wide", Request(2), 1, (Share("box", ("1", "3"), (24 * GIB,) * 2),), 0)
    running = [runs("a", 1, 0, 1), runs("b", 1, 2, 1), wide]
    assert evicted(decide([box(24, 24, 24, 24)], running, [waits("new", Request(2))])) == {"wide"}


def test_evictor_waits_for_its_victim_and_keeps_the_room_from_everyone():
    nodes, victim, job = [box(24, 24)], runs("victim", 16, 0, 1), waits("new", gib(24))
    other = runs("other", 24, 1, 2, protected_until=500)
    first = decide(nodes, [victim, other], [job])
    assert evicted(first) == {"victim"}
    assert "job victim to stop" in first["new"].reason

    job = replace(job, claim=first["new"].claim)
    stopping = decide(nodes, [replace(victim, stopping=True), other], [job, waits("small", gib(4), at=20)], now=600)
    assert not evicted(stopping) - {"other"}
    assert stopping["other"].for_job_id == "small"
    assert not started(stopping)
    assert started(decide(nodes, [other], [job, waits("higher", gib(24), 6, at=30)])) == {"new": "0"}


def test_stopping_job_causes_no_second_round_even_without_a_claim():
    running = [runs("victim", 24, 0, 1, stopping=True), runs("other", 24, 1, 1)]
    assert not evicted(decide([box(24, 24)], running, [waits("new", gib(24))]))


def test_claim_on_a_drained_gpu_is_given_up():
    nodes = [box(Gpu("0", "A10", 24 * GIB, available=False), 24)]
    job = waits("new", gib(24), claim=(Share("box", ("0",), (24 * GIB,)),))
    assert evicted(decide(nodes, [runs("other", 24, 1, 1)], [job])) == {"other"}


def test_small_job_overtakes_while_an_older_job_blocks_the_large_one_anyway():
    queue = [waits("large", gib(20)), waits("small", gib(8), at=20)]
    assert started(decide([box(24)], [runs("older", 10)], queue)) == {"small": "0"}


def test_place_is_held_once_only_overtakers_are_in_the_way():
    queue = [waits("large", gib(20)), waits("small", gib(8), at=20)]
    decisions = decide([box(24)], [runs("overtaker", 8, started_at=15)], queue)
    assert not started(decisions)
    assert "kept for job large" in decisions["small"].reason


def test_job_that_waits_for_a_drained_gpu_holds_nobody_up():
    nodes = [box(24, Gpu("1", "A10", 24 * GIB, available=False))]
    decisions = decide(nodes, [runs("r", 8, started_at=15)], [waits("a", Request(2)), waits("b", gib(8), at=20)])
    assert started(decisions) == {"b": "0"}
    assert "GPU 1 is drained" in decisions["a"].reason


def test_overtaker_that_never_ends_does_not_starve_a_job_that_could_run_elsewhere():
    def small_starts(now):
        running = [runs("service", 1, 0, started_at=15), runs("short", 8, 1, started_at=now - 1)]
        return started(decide([box(24, 24)], running, [waits("large", Request()), waits("s", gib(8), at=20)], now))

    assert small_starts(100) == {"s": "1"}
    assert small_starts(100 + LONG_RUN_SECONDS) == {}


@pytest.mark.parametrize(
    ("request_", "words"),
    [
        (gib(20), "no GPU has more than 14.0 GiB free"),
        (gib(1, sm_percent=50), "more than 40% of its compute free"),
        (gib(1, cpu_milli=8000), "more than 2 CPU cores free"),
        (Request(0, ram_bytes=100 * GIB), "more than 28.0 GiB of RAM free"),
        (Request(), "no such GPU is idle"),
    ],
)
def test_waiting_job_is_told_what_is_lacking(request_, words):
    tenant = runs("r", 10, request=gib(10, sm_percent=60, cpu_milli=30_000, ram_bytes=100 * GIB))
    assert words in decide([box(24)], [tenant], [waits("a", request_)])["a"].reason


@pytest.mark.parametrize(
    ("request_", "words"),
    [
        (gib(30), "at least 30.0 GiB on a GPU, but the largest GPU has 24.0 GiB"),
        (Request(vram_bytes=24 * GIB + 1), "25,769,803,777 bytes"),
        (Request(3), "no node has more than 2"),
        (Request(num_nodes=2), "2 nodes, but the cluster has 1"),
        (Request(gpu_models=("H100",)), "H100, but there is only A10"),
        (Request(cpu_milli=64_000), "more than 32 CPU cores"),
        (Request(0, ram_bytes=200 * GIB), "128.0 GiB of RAM"),
        (gib(1, sm_percent=101), "100% at most"),
    ],
)
def test_refusal_names_the_limit(request_, words):
    assert words in refusal([box(24, 24)], request_)


def test_refusal_looks_past_drains_other_people_and_tight_cards():
    nodes = [box(Gpu("0", "A10", 24 * GIB, 20 * GIB, available=False))]
    assert refusal(nodes, gib(30, minimum_vram_bytes=24 * GIB)) is None


def test_machine_without_gpus_runs_cpu_jobs_only():
    assert started(decide([box(), box(name="other")], [], [waits("a", Request(0))], past=[Request()])) == {"a": ""}
    assert "there are none" in refusal([box()], Request())
    assert refusal([], Request(0))


def test_few_gpus_are_packed_so_that_one_stays_idle():
    queue = [waits(name, gib(7)) for name in "abc"]
    assert set(started(decide([box(24, 24)], [], queue, past=[gib(17), gib(7)] * 20)).values()) == {"0"}


def test_gap_is_kept_for_the_size_that_keeps_coming():
    running, queue = [runs("r", 12, 0), runs("s", 6, 1)], [waits("a", gib(5))]
    assert started(decide([box(24, 24)], running, queue)) == {"a": "0"}
    assert started(decide([box(24, 24)], running, queue, past=[gib(12)] * 20)) == {"a": "1"}


def test_cpu_job_goes_where_it_strands_no_gpu():
    nodes = [box(24, 24, cores=16), box(24, name="other", cores=24)]
    decisions = decide(nodes, [], [waits("a", Request(0, cpu_milli=12_000))], past=[Request(cpu_milli=8000)] * 9)
    assert decisions["a"].shares[0].node == "other"


def test_node_is_kept_whole_for_multi_gpu_jobs():
    nodes = [box(24, 24), box(24, 24, name="other")]
    decisions = decide(nodes, [runs("r", 24, node="other")], [waits("a", Request())], past=[Request(2)] * 9)
    assert decisions["a"].shares[0].node == "other"


def test_model_that_others_depend_on_is_left_to_them():
    nodes = [box(Gpu("0", "T4", 16 * GIB), Gpu("1", "V100", 16 * GIB))]
    past = [Request(gpu_models=("T4",)), Request()] * 9
    assert started(decide(nodes, [], [waits("a", Request())], past=past)) == {"a": "1"}


def test_widest_node_is_kept_whole_before_any_wide_job_has_come():
    nodes = [box(*[24] * 8, name="wide"), box(24, 24, name="narrow")]
    assert decide(nodes, [], [waits("a", Request())])["a"].shares[0].node == "narrow"


def test_model_that_few_accept_is_used_first_even_if_its_node_is_short_of_cpu():
    wanted, unwanted = (tuple(Gpu(str(at), model, 24 * GIB) for at in range(4)) for model in ("T4", "A10"))
    nodes = [box(*wanted, name="wanted", cores=128), box(*unwanted, name="unwanted", cores=32)]
    past = [Request(cpu_milli=8000, gpu_models=("T4",))] * 90 + [Request(cpu_milli=8000)] * 10
    assert decide(nodes, [], [waits("a", Request(cpu_milli=12_000))], past=past)["a"].shares[0].node == "unwanted"


def test_many_jobs_evict_over_several_passes_and_no_later_job_takes_their_room_meanwhile():
    nodes, running = [box(*[24] * 30)], [runs(f"low{gpu}", 16, gpu, priority=1) for gpu in range(30)]
    queue = [*(waits(f"high{at}", gib(24), priority=9) for at in range(30)), waits("small", gib(8), priority=2)]
    passes = []
    while victims := evicted(decisions := decide(nodes, running, queue)):
        assert started(decisions) == {}
        passes.append(len(victims))
        running = [replace(job, stopping=job.stopping or job.job_id in victims) for job in running]
        queue = [replace(job, claim=decisions[job.job_id].claim) for job in queue]

    assert passes == [12, 12, 6]
    assert set(started(decide(nodes, [], queue))) == {f"high{at}" for at in range(30)}


def test_an_exclusive_card_goes_whole_to_one_job_even_beside_a_desktop():
    card = Gpu("0", "A10", 24 * GIB, foreign_bytes=2 * GIB, is_exclusive=True)
    decisions = decide([box(card)], [], [waits("a", gib(2)), waits("b", gib(2))])
    assert started(decisions) == {"a": "0"}
    assert decisions["a"].reason == "Has all of GPU 0 of box (22.0 GiB), which admits one process at a time."
    assert evicted(decide([box(card)], [runs("small", 2)], [waits("urgent", gib(2), priority=9)])) == {"small"}


def test_small_jobs_leave_an_exclusive_card_to_a_job_that_needs_a_whole_one():
    cards = box(Gpu("0", "A10", 24 * GIB, is_exclusive=True), 24)
    queue = [waits("a", gib(2)), waits("b", gib(2)), waits("whole", Request())]
    assert started(decide([cards], [], queue)) == {"a": "1", "b": "1", "whole": "0"}
