import json
import subprocess
import sys

import pytest

from benchmarks.cluster_trace import CARD_BYTES, read_tasks
from benchmarks.queue_simulation import START_SECONDS, STOP_SECONDS, Job, simulate
from benchmarks.queueing import Error, draw_jobs, timed_tasks
from cumulus.errors import InputError
from cumulus_scheduler.placement import Gpu, Node, Request

ONE_GPU = [Node("box", (Gpu("0", "simulated", CARD_BYTES),), 0, 0)]
HALF = CARD_BYTES // 2


def job(vram, *, needs=HALF, at=0, priority=5, seconds=1000):
    return Job(at, priority, seconds, needs, Request(vram_bytes=vram))


def task_list(tmp_path, *rows):
    path = tmp_path / "tasks.csv"
    lines = ["cpu_milli,memory_mib,num_gpu,gpu_milli,qos,scheduled_time,deletion_time", *(f"1,1,{row}" for row in rows)]
    path.write_text("\n".join(lines))
    return path


@pytest.mark.parametrize(("vram", "wait"), [(HALF, 0), (None, START_SECONDS + 1000)])
def test_second_job_waits_only_if_the_gpu_is_not_shared(vram, wait):
    outcome = simulate(ONE_GPU, [job(vram), job(vram)])
    assert (outcome.waited_seconds, outcome.finished, outcome.lost_gpu_seconds) == ([0, wait], {0, 1}, 0)


def test_job_with_too_little_memory_fails_until_its_share_has_grown_enough():
    outcome = simulate(ONE_GPU, [job(HALF // 2)])
    assert (outcome.ooms, outcome.finished, outcome.lost_gpu_seconds) == (2, {0}, 2 * START_SECONDS / 2)


def test_job_larger_than_the_card_is_given_up():
    outcome = simulate(ONE_GPU, [job(None, needs=2 * CARD_BYTES)])
    assert (outcome.ooms, outcome.finished) == (1, set())


def test_evicted_job_keeps_its_progress_and_loses_one_start_and_one_stop():
    urgent, last = job(None, at=START_SECONDS + 400, priority=6, seconds=100), job(None, at=500, priority=1)
    outcome = simulate(ONE_GPU, [job(None), urgent, last])
    away = START_SECONDS + 100
    done_at = urgent.submitted_at + STOP_SECONDS + away + START_SECONDS + 600
    assert outcome.waited_seconds == [away, STOP_SECONDS, done_at - last.submitted_at]
    assert (outcome.evictions, outcome.lost_gpu_seconds) == (1, (START_SECONDS + STOP_SECONDS) / 2)


def test_sizings_differ_only_in_the_memory_that_they_ask_for(tmp_path):
    timed = timed_tasks(read_tasks(task_list(tmp_path, "1,500,BE,10,110", "1,250,LS,,110", "0,0,LS,10,110")))
    drawn = draw_jobs(timed, [Error(estimate=0.5, bound=1.5)], count=1, busy_gpus=1, seed=0)
    asked = {"whole GPUs": None, "estimate": HALF // 2, "bound": HALF * 3 // 2, "oracle": HALF}
    at = drawn["oracle"][0].submitted_at
    assert drawn == {sizing: [job(vram, at=at, priority=2, seconds=100)] for sizing, vram in asked.items()}


@pytest.mark.parametrize(("row", "words"), [("1,500,LS,,", "no GPU task with a run"), ("1,500,LS,1,x", "not numbers")])
def test_task_list_without_usable_times_is_refused(tmp_path, row, words):
    with pytest.raises(InputError, match=words):
        timed_tasks(read_tasks(task_list(tmp_path, row)))


def test_command_compares_the_sizings_on_the_predictors_errors(tmp_path):
    tasks = task_list(tmp_path, "1,250,BE,0,3000", "1,400,LS,0,900", "1,1000,LS,0,900")
    options = ["--tasks", tasks, "--seeds", "1", "--jobs", "120", "--node-count", "1", "--load", "1.5", "--json"]
    report = json.loads(subprocess.check_output([sys.executable, "-m", "benchmarks.queueing", *options], timeout=600))
    whole, estimate, bound, oracle = report["sizings"].values()
    assert report["simulation"] is True
    assert whole["ooms_per_100_jobs"] == oracle["ooms_per_100_jobs"] == 0
    assert bound["ooms_per_100_jobs"] < estimate["ooms_per_100_jobs"]
    assert bound["mean_wait_minutes"] < whole["mean_wait_minutes"]
    assert not any(sizing["unfinished_jobs"] for sizing in report["sizings"].values())
