"""Reading other sites' nodes and choosing among them, and the options. None of this needs Slurm."""

import os
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cumulus import CumulusClient, CumulusError, InputError
from cumulus.units import GIB, MIB
from cumulus_scheduler.backends.registry import JobOptions, Settings
from cumulus_scheduler.backends.slurm.choice import Bounds, choose
from cumulus_scheduler.backends.slurm.constraints import satisfies
from cumulus_scheduler.backends.slurm.inventory import Inventory
from cumulus_scheduler.jobs.job import Job
from cumulus_scheduler.placement import Request


def row(name, gres, features="(null)", used="", state="idle", partition="gpu*", size="1-infinite", ram="512000"):
    """A line of sinfo."""
    return [partition, "infinite", size, "OFF", name, state, "0/64/0/64", ram, "0", gres, used, features]


def choice(rows, gib=None, *, least=None, bounds=None, shares=None, **options):
    spec = JobOptions("train.py", **options)
    sizes = {"vram_bytes": gib and round(gib * GIB), "minimum_vram_bytes": least and least * GIB}
    request = Request(gpu_count=spec.gpu_count, num_nodes=spec.num_nodes, gpu_models=tuple(spec.gpu_type), **sizes)
    facts = {"job_id": "0" * 8, "name": "train", "python": "", "fingerprint": "", "sizing": "some"}
    job = Job(spec=spec, backend_options=options, request=request, submitted_at=0, grace_seconds=30, **facts)
    return choose(
        Inventory.parse(rows, shares or {}, {}), job, request, replace(bounds or Bounds(), constraint=spec.constraint)
    )


@pytest.mark.parametrize(
    ("gres", "features", "expected"),
    [
        ("gpu:a100:2(S:0-1)", "ib,256gb", [(40960, 0)] * 2),
        ("gpu:a100:1", "ib,80gb", [(81920, 0)]),
        ("gpu:1", "ampere,a100-80gb,a100", [(81920, 0)]),
        ("gpu:nvidia_h100_80gb_hbm3:1(S:0,1),shard:nvidia_h100_80gb_hbm3:8(S:0)", "(null)", [(81559, 8)]),
        ("gpu:t4:1,gpu:a40:2,shard:12,tmpdisk:100G", "a40", [(15360, 4), (46068, 4), (46068, 4)]),
        ("gpu:4090:2,shard:48K", "(null)", [(24564, 24576)] * 2),
        ("gpu:a100_1g.5gb:1", "a100", [(4864, 0)]),
        ("gpu:a100_1g.5gb:1", "volta", [(4864, 0)]),
        ("gpu:1", "a100,a100_1g.5gb", [(4864, 0)]),
        ("gpu:volta:1", "big", [(32768, 0)]),
        ("gpu:1", "Volta", [(32768, 0)]),
        ("gpu:mystery:1", "ib", [(None, 0)]),
        ("(null)", "a100", []),
    ],
)
def test_memory_comes_from_the_setting_the_type_or_a_feature(gres, features, expected):
    (host,) = Inventory.parse([row("n", gres, features)], {}, {"VOLTA": "32Gi"}).hosts
    kinds = [card.kind for card in host.cards]
    assert [(kind.memory_bytes and kind.memory_bytes // MIB, kind.shards) for kind in kinds] == expected


def test_used_gpus_and_shards_are_counted():
    rows = [row("n", "gpu:a30:4,shard:96", used="gpu:a30:2(IDX:0,2),shard:a30:30(24/24,6/24)", state="mixed-")]
    (host,) = Inventory.parse(rows, {"n": [6, 12, 12]}, {}).hosts
    assert ([card.taken for card in host.cards], host.is_in_service) == ([1, 1, 1, 0.25], True)


def test_shards_that_span_gpus_are_counted():
    (host,) = Inventory.parse([row("n", "gpu:a30:2,shard:48")], {"n": [36]}, {}).hosts
    assert [card.taken for card in host.cards] == [1, 0.5]


SLICES = [row(name, "gpu:a100_1g.5gb:4,gpu:a100_3g.20gb:2") for name in ("mig1", "mig2")]
BUSY = [row(name, "gpu:a100:2", used="gpu:a100:2(IDX:0-1)") for name in ("whole1", "whole2")]


@pytest.mark.parametrize(
    ("gib", "options", "gres"),
    [
        (4, {}, "gpu:a100_1g.5gb:1"),
        (4, {"gpu_count": 2}, "gpu:a100:2"),
        (4, {"num_nodes": 2}, "gpu:a100:1"),
        (None, {}, "gpu:a100:1"),
        (None, {"gpu_type": ["A100"]}, "gpu:a100:1"),
        (None, {"gpu_type": ["1g.5gb"]}, "gpu:a100_1g.5gb:1"),
        (None, {"gpu_type": ["1g.5gb"], "num_nodes": 2}, "gpu:a100_1g.5gb:1"),
    ],
)
def test_a_free_slice_goes_only_to_a_single_gpu_job_that_fits_it_or_to_one_that_names_it(gib, options, gres):
    chosen = choice(SLICES + BUSY, gib, **options)
    assert (chosen.gres, chosen.warning) == (gres, None)


def test_where_there_are_only_slices_an_unsized_job_gets_the_largest_and_a_wide_one_is_refused():
    chosen = choice(SLICES)
    assert (chosen.gres, "may not fit" in chosen.warning) == ("gpu:a100_3g.20gb:1", True)
    rows = [*SLICES, row("whole", "gpu:a100:2", partition="big")]
    with pytest.raises(InputError, match=r"NCCL does not work.*It would fit in partition big"):
        choice(rows, 4, gpu_count=2)


def test_an_unknown_type_is_a_last_resort_and_is_used_whole_with_a_warning():
    rows = [row("odd", "gpu:mystery:2,shard:16"), row("known", "gpu:t4:1")]
    assert choice(rows, 4).gres == "gpu:t4:1"
    large = choice(rows, 30)
    assert (large.gres, large.share_bytes, large.is_capped) == ("gpu:mystery:1", None, False)
    assert "slurm_gpu_memory" in large.warning


def test_nodes_that_slurm_cannot_tell_apart_are_excluded():
    rows = [row("small", "gpu:a100:4", "ib"), row("large", "gpu:a100:4", "ib,80gb"), row("other", "gpu:t4:4", "ib")]
    assert (choice(rows, 60).feature, choice(rows, 60).excluded) == ("80gb", set())
    assert choice(rows, 60, constraint="ib").excluded == {"small"}
    assert choice(rows, 30).excluded == {"large"}
    assert choice(rows, 30, bounds=Bounds(included=["large"])).feature == "80gb"
    assert choice(rows, 4, gpu_type=["A100"]).gres == "gpu:a100:1"


def test_a_tight_card_is_taken_only_if_no_roomy_one_is_free_and_a_dead_one_is_not_waited_for():
    tight, roomy = row("tight", "gpu:a30:1"), row("roomy", "gpu:a40:1")
    busy = row("roomy", "gpu:a40:1", used="gpu:a40:1(IDX:0)")
    assert choice([tight, roomy], 26, least=20).gres == "gpu:a40:1"
    assert choice([tight, busy], 26, least=20).gres == "gpu:a30:1"
    assert choice([row("tight", "gpu:a30:1", state="down*"), busy], 4).gres == "gpu:a40:1"


def test_a_job_gets_as_much_of_the_node_as_of_its_gpus_unless_it_asks():
    rows = [row("n", "gpu:a30:4,shard:96")]
    assert (choice(rows).cpus, choice(rows).ram_bytes) == (8, 115_200 * MIB)
    assert (choice(rows, 6).cpus, choice(rows, 6).ram_bytes) == (2, 28_800 * MIB)
    asked = choice(rows, gpu_count=4, cpus_per_task=3, memory_limit="9Gi")
    assert (asked.cpus, asked.ram_bytes) == (12, 9 * GIB)
    assert choice([row("n", "gpu:a30:4", ram="1")]).ram_bytes is None


def test_a_refusal_names_the_partition_that_would_do():
    rows = [
        row("cpu", "(null)", partition="main*"),
        *(row(name, "gpu:t4:1", partition="gpu", size="1") for name in "ab"),
    ]
    with pytest.raises(InputError, match="It would fit in partition gpu"):
        choice(rows, 4)
    with pytest.raises(InputError, match="above the 1 that partition gpu allows"):
        choice(rows, 4, num_nodes=2, bounds=Bounds(partitions=["gpu"]))


SIZES = {"t4": 15360 * MIB, "a30": 24576 * MIB, "a40": 46068 * MIB, "h100": 81559 * MIB}
NODES = st.tuples(st.sampled_from(list(SIZES)), st.integers(1, 4), st.sampled_from([0, 1, 7, 80]), st.integers(0, 4))


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.lists(NODES, min_size=1, max_size=5), st.floats(0.01, 90), st.integers(1, 3))
def test_the_choice_holds_the_job_and_no_smaller_free_card_would(nodes, gib, count):
    rows = [
        row(f"n{index}", f"gpu:{model}:{gpus},shard:{gpus * shards}", used=f"gpu:{model}:{min(used, gpus)}")
        for index, (model, gpus, shards, used) in enumerate(nodes)
    ]
    need = round(gib * GIB)
    able = [(SIZES[model], gpus - used >= count) for model, gpus, _, used in nodes if gpus >= count]
    able = [(size, is_free) for size, is_free in able if size >= need]
    if not able:
        with pytest.raises(InputError, match="can never run"):
            choice(rows, gib, gpu_count=count)
        return
    chosen = choice(rows, gib, gpu_count=count)
    model = chosen.gres.split(":")[1]
    assert SIZES[model] == min([size for size, is_free in able if is_free] or [size for size, _ in able])
    assert need <= chosen.share_bytes <= SIZES[model]
    assert bool(chosen.free_nodes) == any(is_free for _, is_free in able)
    if chosen.is_capped:
        assert chosen.share_bytes * (chosen.shards - 1) / chosen.shards < need
        # Any node that Slurm may pick divides its GPUs in the same way.
        takers = [node for index, node in enumerate(nodes) if node[0] == model and f"n{index}" not in chosen.excluded]
        assert {SIZES[model] * chosen.shards // shards for _, _, shards, _ in takers} == {chosen.share_bytes}


@pytest.mark.parametrize(
    ("constraint", "is_met"),
    [("a&b", True), ("a,c", False), ("c|b", True), ("a|b&c", False), ("a|(b&c)", True), ("[c*2&d*1]", True)],
)
def test_constraints_are_read_as_slurm_reads_them(constraint, is_met):
    assert satisfies({"a", "b"}, constraint) is is_met


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"port_range": "80-90"}, "not a range of ports"),
        ({"port_range": [30000, 20000]}, "not a range of ports"),
        ({"comment": "one\n#SBATCH --qos=high"}, "control characters"),
        ({"exclude_nodes": ["--all"]}, "does not name nodes"),
        ({"sbatch_options": {"time": "5"}}, "Use time_limit"),
        ({"sbatch_options": {"no_req": True}}, "Leave it out"),
        ({"sbatch_options": {"-N": "2"}}, "not a long option"),
        ({"srun_options": {"ntasks": 8}}, "Use gpu_count"),
        ({"cpus": 2, "cpus_per_task": 2}, "together with cpus"),
    ],
)
def test_bad_options_are_refused(options, words):
    with pytest.raises(InputError, match=words):
        JobOptions.validated({"script": "train.py", **options}, "option")


def test_extra_options_take_slurms_spelling_or_pythons():
    extra = {"cpu_bind": "cores", "--label": "", "exact": True, "overlap": "false", "threads-per-core": 1}
    spec = JobOptions.validated({"script": "train.py", "srun_options": extra}, "option")
    assert spec.extra_srun == {"cpu-bind": "cores", "label": None, "exact": None, "threads-per-core": "1"}
    assert replace(spec, port_range="10000-10002").ports == range(10000, 10003)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('[slurm_priorities]\n11 = { qos = "high" }', "is not a priority"),
        ('[slurm_priorities]\n3 = { partiton = "a" }', "Did you mean 'partition'"),
        ('[slurm_priorities]\n3 = { nice = "very" }', "not a nice value"),
        ("[slurm_gpu_memory]\nvolta = 32", "is only 32 bytes"),
        ('slurm_scratch = "scratch"', "relative path"),
    ],
)
def test_bad_settings_are_refused(home, text, words):
    home.create().settings.write_text(text)
    with pytest.raises(InputError, match=words):
        Settings.load(home)


def test_without_slurm_the_error_says_where_to_run(tmp_path, monkeypatch):
    (tmp_path / "train.py").touch()
    monkeypatch.setenv("CUMULUS_BACKEND", "slurm")
    monkeypatch.setenv("PATH", os.fspath(tmp_path))
    with pytest.raises(CumulusError, match=r"sinfo is not on the PATH.*login node"):
        CumulusClient().submit(tmp_path / "train.py")
