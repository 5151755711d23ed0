"""Ranks on two nodes, and the callback under a batch script of the user's own."""

import re
import shutil
import socket
import sys
from pathlib import Path

import pytest

from cumulus.tracking.events import has_saved
from waiting import until

pytestmark = pytest.mark.xdist_group("slurm")

LIGHTNING = Path(__file__).with_name("lightning_script.py")

SUMMING = """
    import os, pathlib, sys, time
    import torch, torch.distributed as dist
    from cumulus import CumulusJob

    dist.init_process_group("gloo")
    with CumulusJob(save_every_seconds=0) as job:
        total = job.checkpoint.get("total", 0)
        names = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "GROUP_RANK", "SLURMD_NODENAME")
        print("from epoch", job.start_epoch, *map(os.environ.get, names), flush=True)
        for epoch in range(job.start_epoch, 6):
            while epoch == 3 and not job.is_resumed:
                dist.barrier()
                time.sleep(0.05)
            part = torch.tensor((dist.get_rank() + 1) * 10**epoch)
            dist.all_reduce(part)
            total += int(part)
            job.state = {"epoch": epoch, "total": total}
    print("total", total)
"""


@pytest.fixture(autouse=True)
def loopback(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")


def uninterrupted(warm, result, nodes):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    shared = {"WORLD_SIZE": nodes, "LOCAL_WORLD_SIZE": 1, "LOCAL_RANK": 0, "TORCHELASTIC_RUN_ID": "reference"}
    shared |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    environments = [{**shared, "RANK": rank, "GROUP_RANK": rank} for rank in range(nodes)] if nodes > 1 else [{}]
    home = {"CUMULUS_HOME": result.with_name("reference-home")}
    strategy = "ddp" if nodes > 1 else "auto"
    for rank in [warm.start(LIGHTNING, strategy, nodes, result, env=each | home) for each in environments]:
        assert rank.wait(240) == 0, rank.output
    return result.read_text()


def steps(output):
    return [int(step) for step in re.findall(r"^step (\d+)", output, re.MULTILINE)]


def test_two_node_lightning_jobs_preempted_through_a_partition_end_on_the_same_weights(login, site, warm, tmp_path):
    script = shutil.copy(LIGHTNING, login.folder)
    jobs = {
        strategy: login.client.submit(script, args=[strategy, 2, "weights", 8], num_nodes=2, vram_gb=4).job_id
        for strategy in ("ddp", "cumulus")
    }
    expected = uninterrupted(warm, tmp_path / "expected", 2)
    for job_id in jobs.values():
        logs = [login.client.folder(job_id).log(rank) for rank in range(2)]
        login.wait_until(job_id, lambda _, logs=logs: all(log.exists() and "paused" in log.read_text() for log in logs))
        assert {log.read_text().split()[-1] for log in logs} == {"n1", "n2"}
    urgent = site.block("--partition=high", "--nodelist=n2", "--cpus-per-task=16")
    site.run("scancel", urgent)
    for job_id in jobs.values():
        login.unattended(job_id, lambda entry: entry.ended_at)
        login.finish(job_id)
        report = login.client.get_job(job_id)
        assert (report.attempt, report.evictions, sorted(report.nodes)) == (2, 1, ["n1", "n2"])
        for rank in range(2):
            output = login.client.folder(job_id).log(rank).read_text()
            assert steps(output) == list(range(12))
            assert f"rank {rank} of 2" in output
        assert login.client.get_results(job_id, "weights").read_text() == expected


def test_a_two_node_job_waits_for_its_killed_node_and_resumes(login, site):
    job_id = login.submit(SUMMING, num_nodes=2, vram_gb=4)
    folder = login.client.folder(job_id)
    login.unattended(job_id, lambda _: any("after epoch 2" in log.read_text() for log in folder.events.glob("*")))
    first, victim = login.entry(job_id).nodes
    with site.without(victim):
        doomed = [process for process in login.processes() if process.environ().get("SLURMD_NODENAME") == victim]
        for process in {process.parent() for process in doomed} | set(doomed):
            process.kill()
        site.set_state(victim, "DOWN")  # As the controller does after SlurmdTimeout.
        until(lambda: site.queue("%T") == ["PENDING"])
    login.unattended(job_id, lambda entry: entry.ended_at)
    login.finish(job_id)
    for rank, node in enumerate([first, victim]):
        lines = [line for line in folder.log(rank).read_text().splitlines() if line.startswith(("from ", "total"))]
        place = f"{rank} 0 2 {rank} {node}"
        assert lines == [f"from epoch 0 {place}", f"from epoch 3 {place}", "total 333333"]


def test_a_failure_on_one_node_stops_the_other_and_is_named(login):
    source = """
        import os, time
        print(*map(os.environ.get, ("RANK", "LOCAL_RANK", "WORLD_SIZE", "CUDA_VISIBLE_DEVICES")), flush=True)
        logs = os.path.join(os.environ["CUMULUS_JOB_FOLDER"], "logs")
        while os.environ["RANK"] != "3" or sum(log.stat().st_size > 0 for log in os.scandir(logs)) < 4:
            time.sleep(0.05)
        raise KeyError("only here")
    """
    job_id = login.run(source, "failed", num_nodes=2, gpu_count=2)
    assert "KeyError: 'only here'" in login.client.get_job(job_id).reason
    firsts = [login.client.folder(job_id).log(rank).read_text().splitlines()[0] for rank in range(4)]
    assert firsts == ["0 0 4 0,1", "1 1 4 0,1", "2 0 4 0,1", "3 1 4 0,1"]


def test_the_callback_alone_requeues_a_users_own_batch_job(login, site, warm, tmp_path):
    log, result = tmp_path / "own.log", tmp_path / "weights"
    script = f"#!/bin/bash\n#SBATCH --mem=4G --open-mode=append\nsrun {sys.executable} {LIGHTNING} auto 1 {result} 15\n"
    slurm_id = site.run("sbatch", "--parsable", "--nodelist=n3", f"--output={log}", input=script, cwd=tmp_path)
    expected = uninterrupted(warm, tmp_path / "expected", 1)
    until(lambda: log.exists() and "paused" in log.read_text(), timeout=240)
    site.run("scancel", site.block("--partition=high", "--nodelist=n3", "--cpus-per-task=16"))
    until(lambda: site.show(slurm_id, "State") in ("COMPLETED", "FAILED"), log.read_text, timeout=240)
    assert (site.show(slurm_id, "State"), site.show(slurm_id, "RestartCnt")) == ("COMPLETED", "1"), log.read_text()
    assert steps(log.read_text()) == list(range(24))
    assert result.read_text() == expected


@pytest.mark.parametrize("launcher", ["torchrun", "accelerate launch --multi_gpu --same_network"])
def test_a_launcher_is_told_its_nodes_and_a_preemption_reaches_its_ranks(login, site, launcher):
    login.script(SUMMING)
    login.script(f"{launcher} train.py", "run.sh")
    job_id = login.client.submit("run.sh", cwd=login.folder, num_nodes=2, vram_gb=4).job_id
    until(lambda: has_saved(login.client.folder(job_id), 1), lambda: login.describe(job_id), timeout=180)

    site.run("scontrol", "requeue", login.slurm_id(job_id))

    login.finish(job_id)
    assert "from epoch 3 0 0 2 0" in login.output(job_id)
    assert "total 333333" in login.output(job_id)
