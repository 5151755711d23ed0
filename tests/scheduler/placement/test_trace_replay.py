import csv
import json
import random
import subprocess
import sys

import pytest

from benchmarks import placement
from benchmarks.cluster_trace import read_nodes, read_tasks, remix
from cumulus.errors import InputError
from cumulus_scheduler.placement import Running, Start, Waiting, schedule

NODES = "sn,cpu_milli,memory_mib,gpu,model\n"
TASKS = "name,cpu_milli,memory_mib,num_gpu,gpu_milli,gpu_spec\n"


@pytest.fixture
def files(tmp_path):
    """A small trace of our own making."""
    rng = random.Random(0)
    nodes, tasks = tmp_path / "nodes.csv", tmp_path / "tasks.csv"
    nodes.write_text(NODES + "".join(f"n{i:02},48000,200000,{rng.choice(['2,T4', '8,G2'])}\n" for i in range(14)))
    shapes = ["0,0,", "1,250,", "1,330,T4", "1,470,G2|T4", "1,700,", "1,1000,", "2,1000,", "2,400,"]
    rows = [f"t{i},{rng.choice([1000, 8000])},{rng.choice([4000, 40000])},{rng.choice(shapes)}\n" for i in range(90)]
    tasks.write_text(TASKS + "".join(rows))
    return nodes, tasks


def command(nodes, tasks, *options):
    arguments = [sys.executable, "-m", "benchmarks.placement", "--nodes", nodes, "--tasks", tasks, *options]
    return subprocess.run(arguments, capture_output=True, text=True, timeout=300)


def read(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize("policy", placement.POLICIES)
def test_record_is_a_legal_packing_that_drops_only_what_does_not_fit(files, tmp_path, policy):
    done = command(*files, "--seeds", "7", "--policy", policy, "--json", "--record", tmp_path / "record.csv")
    rows = read(tmp_path / "record.csv")
    assert list(rows[0]) == [*TASKS.strip().split(","), "node", "gpus"]
    nodes = {row["sn"]: row for row in read(files[0])}
    hosts = {name: {key: int(row[key]) for key in ("cpu_milli", "memory_mib")} for name, row in nodes.items()}
    gpus = {name: [1000] * int(row["gpu"]) for name, row in nodes.items()}
    capacity = sum(map(sum, gpus.values()))

    for row in rows:
        count, milli = int(row["num_gpu"]), int(row["gpu_milli"])
        fitting = [
            name
            for name, node in nodes.items()
            if all(free >= int(row[key]) for key, free in hosts[name].items())
            and sum(free >= milli for free in gpus[name]) >= count
            and node["model"] in (row["gpu_spec"] or node["model"]).split("|")
        ]
        assert row["node"] in (fitting or [""])
        if row["node"]:
            assert len(set(row["gpus"].split())) == count
            for gpu in map(int, row["gpus"].split()):
                gpus[row["node"]][gpu] -= milli
                assert gpus[row["node"]][gpu] >= 0
            hosts[row["node"]] = {key: free - int(row[key]) for key, free in hosts[row["node"]].items()}

    requested = [int(row["num_gpu"]) * int(row["gpu_milli"]) for row in rows]
    assert sum(requested[:-1]) < 1.3 * capacity <= sum(requested)
    allocated = 100 * (1 - sum(map(sum, gpus.values())) / capacity)
    assert json.loads(done.stdout)["allocated_percent"] == pytest.approx(allocated, abs=1e-3)


def test_replay_decides_as_schedule_does_from_earlier_tasks_only(files):
    nodes, online, running = read_nodes(files[0]), placement.Online(), []
    order = placement.arrivals(nodes, read_tasks(files[1]), seed=3)
    for at, (task, share) in enumerate(placement.replay(nodes, order, online.place)):
        assert online.past == [earlier.request for earlier in order[:at]][: len(online.past)]
        (decision,) = schedule(nodes, running, [Waiting(str(at), task.request, 5, at)], now=at, past=online.past)
        assert (decision.shares[0] if isinstance(decision, Start) else None) == share
        if share:
            running.append(Running(str(at), task.request, 5, (share,), at))
    assert 50 < len(running) < len(order)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (TASKS + "a,1,1,1,1500,\n", "line 2: gpu_milli '1500'"),
        (TASKS + "a,-1,1,1,500,\n", "cpu_milli '-1'"),
        (TASKS + "a,1,1,1\n", "does not have 6 cells"),
        (TASKS + "a,1,1,0,0,\n", "has no GPU tasks"),
        (NODES, "num_gpu, gpu_milli"),
    ],
)
def test_bad_task_list_is_refused_with_the_place(tmp_path, text, words):
    (tmp_path / "tasks.csv").write_text(text)
    with pytest.raises(InputError, match=words):
        read_tasks(tmp_path / "tasks.csv")


def test_row_of_totals_is_not_taken_for_a_node(tmp_path):
    (tmp_path / "nodes.csv").write_text(NODES.upper() + "a,1,1,2,T4\nTotal,1,1,2,\n")
    with pytest.raises(InputError, match="line 3: node 'Total' has GPUs of no model"):
        read_nodes(tmp_path / "nodes.csv")


def test_record_never_overwrites_the_trace(files):
    before = files[1].read_text()
    done = command(*files, "--record", files[1])
    assert (done.returncode, files[1].read_text()) == (2, before)
    assert "is one of the input files" in done.stderr


def test_mix_sets_the_share_of_one_kind_of_task(files):
    mixed = remix(read_tasks(files[1]), "multi-gpu=60")
    assert (len(mixed), sum(int(task.columns["num_gpu"]) > 1 for task in mixed)) == (90, 54)


@pytest.mark.parametrize(
    ("mix", "words"), [("sharing", "Write it like"), ("big=5", "Write it like"), ("no-gpu=100", "leaves no GPU task")]
)
def test_bad_mix_is_refused(files, mix, words):
    with pytest.raises(InputError, match=words):
        remix(read_tasks(files[1]), mix)


def percent(trace, workload, policy, every):
    nodes = read_nodes(trace / "openb_node_list_gpu_node.csv")[::every]
    tasks = read_tasks(trace / f"openb_pod_list_{workload}.csv")
    decisions = placement.replay(nodes, placement.arrivals(nodes, tasks, 42), placement.placer(policy, nodes, tasks))
    return placement.allocated_percent(nodes, list(decisions))


def test_best_fit_reproduces_its_published_figure(trace):
    assert percent(trace, "default", "best-fit", 1) == pytest.approx(93.08, abs=0.4)


@pytest.mark.parametrize("workload", ["default", "gpushare100", "multigpu50", "gpuspec33"])
def test_cumulus_beats_fgd_on_a_fifth_of_the_nodes(trace, workload):
    assert percent(trace, workload, "cumulus", 5) > percent(trace, workload, "fgd", 5)
