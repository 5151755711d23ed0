import json
import signal
import socket
import textwrap
from pathlib import Path

import numpy as np
import pytest
import torch

from cumulus import CumulusError, CumulusJob, InputError
from cumulus.integrations.loops.state import State
from cumulus.runs.attempt import Attempt
from cumulus.storage.checkpoints import CheckpointStore
from cumulus.storage.run_folder import RunFolder
from cumulus.tracking.events import read_events
from waiting import until

LOOP = """
import os, sys, time
import numpy, torch
from cumulus import CumulusJob

torch.manual_seed(0)
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
data = torch.randn(8, 4)

with CumulusJob(save_every_seconds=float(os.environ.get("SAVE_EVERY", 3600))) as job:
    if job.is_resumed and "FORGET" not in os.environ:
        model.load_state_dict(job.checkpoint["model"])
        optimizer.load_state_dict(job.checkpoint["optimizer"])
    print("start", job.start_epoch, job.is_resumed)
    for epoch in range(job.start_epoch, 6):
        optimizer.zero_grad()
        model(data).pow(2).mean().backward()
        optimizer.step()
        if str(epoch) == os.environ.get("STALL"):
            print("stalled")
            time.sleep(600)
        job.state = {
            "model": model.state_dict(), "optimizer": optimizer.state_dict(), "epoch": epoch, "loss": numpy.float64(1)
        }
print("weights", model.weight.tolist())
"""


@pytest.fixture
def write(tmp_path):
    def write(text):
        (tmp_path / "train.py").write_text(textwrap.dedent(text))
        return tmp_path / "train.py"

    return write


def interrupt(warm, script, *arguments, number=signal.SIGTERM, **env):
    process = warm.start(script, *arguments, env=env)
    process.wait_for_output("stalled")
    process.send_signal(number)
    process.wait()
    return process


def notes(home):
    events = [event for folder in home.runs.glob("*/") for event in read_events(RunFolder(folder))]
    return [event.fields["message"] for event in events if event.kind in ("note", "saved")]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])
def test_a_signal_in_a_long_epoch_saves_the_state_as_it_was_assigned(warm, write, number):
    script = write(LOOP)
    undisturbed = warm.run(script, "reference").output.splitlines()[-1]

    assert interrupt(warm, script, number=number, STALL=3).returncode == 75
    resumed = warm.run(script).output

    assert "start 3 True" in resumed
    assert resumed.splitlines()[-1] == undisturbed


def test_a_killed_script_resumes_from_its_periodic_save(warm, write, home):
    script = write(LOOP)
    process = warm.start(script, env={"STALL": 4, "SAVE_EVERY": 0})
    until(lambda: "saved the state after epoch 3" in notes(home))
    process.kill()

    assert "start 4 True" in warm.run(script).output


def test_eviction_before_the_first_assignment_keeps_the_earlier_checkpoint(warm, write):
    script = write(LOOP)
    for _ in range(4):
        assert interrupt(warm, script, STALL=2).returncode == 75

    assert "start 2 True" in warm.run(script).output


def test_ctrl_c_saves(warm, write):
    script = write(LOOP)
    interrupt(warm, script, number=signal.SIGINT, STALL=2)

    assert "start 2 True" in warm.run(script).output


def test_only_the_same_unfinished_command_resumes(warm, write):
    script = write(LOOP)
    interrupt(warm, script, STALL=2)

    assert "start 0 False" in warm.run(script, "--other").output
    assert "start 2 True" in warm.run(script).output
    assert "start 0 False" in warm.run(script).output


def test_resuming_can_be_turned_off_without_losing_checkpoints(warm, write, home):
    script = write(LOOP)
    interrupt(warm, script, STALL=2)
    before = set(home.checkpoints.rglob("state.pt"))

    assert "start 0 False" in warm.run(script, env={"CUMULUS_RESUME": 0}).output
    assert before < set(home.checkpoints.rglob("state.pt"))


def test_a_second_copy_does_not_take_over_a_running_one(warm, write, home):
    script = write(LOOP)
    warm.start(script, env={"STALL": 2, "SAVE_EVERY": 0})
    until(lambda: "saved the state after epoch 1" in notes(home))

    assert "start 0 False" in warm.run(script).output


def test_a_resumed_script_that_never_reads_its_checkpoint_is_warned(warm, write):
    script = write(LOOP)
    interrupt(warm, script, STALL=2)
    assert "never read" not in interrupt(warm, script, STALL=4).output

    assert "never read, so model, optimizer, loss started from scratch" in warm.run(script, env={"FORGET": 1}).output


def test_ranks_stuck_in_a_collective_all_exit_after_rank_zero_has_saved(warm, write):
    script = write("""
        import os, time
        import torch.distributed as dist
        from cumulus import CumulusJob

        dist.init_process_group("gloo")
        with CumulusJob() as job:
            print("start", job.start_epoch)
            dist.barrier()
            if not job.is_resumed:
                if dist.get_rank() == 0:
                    job.state = {"epoch": 7}
                print("stalled")
                time.sleep(600) if dist.get_rank() == 0 else dist.barrier()
            if dist.get_rank() == 0:
                job.complete()
    """)

    def launch():
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        shared = {"WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "GLOO_SOCKET_IFNAME": "lo"}
        return [warm.start(script, env={**shared, "RANK": rank}) for rank in range(2)]

    ranks = launch()
    for rank in ranks:
        rank.wait_for_output("stalled")
    ranks[1].send_signal(signal.SIGTERM)
    assert [rank.wait() for rank in ranks] == [75, 75]

    for rank in launch():
        assert rank.wait() == 0
        assert "start 8" in rank.output


def test_a_late_rank_resumes_from_the_same_state_however_often_the_first_has_saved_since(tmp_path, monkeypatch):
    def state(attempt, rank):
        where = Attempt(folder=RunFolder(tmp_path), number=attempt, checkpoint_url=str(tmp_path / "checkpoints"))
        return State(where, "loop-1", is_writer=rank == 0)

    def save(state, epochs):
        for epoch in epochs:
            state["epoch"] = epoch
            state.save()

    monkeypatch.setenv("WORLD_SIZE", "2")
    save(state(1, 0), [1, 2])
    slow_to_read = state(2, 1)
    save(state(2, 0), [3, 4, 5])

    assert slow_to_read.checkpoint() == state(2, 1).checkpoint() == {"epoch": 2}
    save(state(3, 0), [6, 7])
    kept = CheckpointStore(f"{tmp_path}/checkpoints/loop-1").committed()
    assert [saved.metadata["epoch"] for saved in kept] == [7, 6, 5]


def test_a_pool_that_ends_its_workers_is_not_a_preemption(warm, write):
    script = write("""
        import multiprocessing, time
        from cumulus import CumulusJob

        with CumulusJob():
            with multiprocessing.Pool(1) as pool:
                pool.map(abs, [1])
                pool.map_async(time.sleep, [600])
        print("finished")
    """)

    assert "finished" in warm.run(script).output


def test_a_rerun_passes_through_the_loops_that_had_finished(warm, tmp_path):
    (tmp_path / "folds.py").write_text(
        """if True:
        import os, signal, time
        from cumulus import CumulusJob

        for fold in range(3):
            with CumulusJob() as job:
                for epoch in range(job.start_epoch, 2):
                    if f"{fold}.{epoch}" == os.environ.get("STOP_AT"):
                        signal.raise_signal(signal.SIGTERM)
                        time.sleep(600)
                    print(f"trained {fold}.{epoch}")
                    job.state = {"epoch": epoch}
        """
    )

    def trained(**options):
        lines = warm.run(tmp_path / "folds.py", **options).output.splitlines()
        return [line.split()[1] for line in lines if line.startswith("trained")]

    assert trained(env={"STOP_AT": "2.1"}, expect=75) == ["0.0", "0.1", "1.0", "1.1", "2.0"]
    assert trained() == ["2.1"]
    assert len(trained()) == 6


def test_items_set_after_a_resume_add_to_the_saved_state(warm, write):
    script = write("""
        from cumulus import CumulusJob

        with CumulusJob() as job:
            print(dict(job.checkpoint))
            job.state[len(job.checkpoint)] = "set"
            raise RuntimeError
    """)
    outputs = [warm.run(script, expect=1).output for _ in range(3)]

    assert "{0: 'set', 1: 'set'}" in outputs[-1]


def test_state_that_cannot_be_saved_is_refused_at_assignment():
    with CumulusJob() as job:
        job.state = {"epoch": 1}
        with pytest.raises(InputError, match=r"state\['schedule'\]\[0\] .* cannot be saved"):
            job.state = {"schedule": [lambda step: step]}
        assert job.state == {"epoch": 1}
    with pytest.raises(CumulusError, match="inside `with"):
        job.state = {"epoch": 2}


def test_tied_weights_are_copied_once():
    weight = torch.ones(3)
    with CumulusJob() as job:
        job.state = {"embedding": weight.detach(), "head": weight.detach()}
        weight += 1
        assert job.state["embedding"] is job.state["head"]
        assert job.state["head"].tolist() == [1, 1, 1]


def test_an_unusable_checkpoint_folder_fails_at_the_start(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match="cannot be written"):
        CumulusJob(checkpoint_dir=tmp_path / "file" / "checkpoints")


def test_artifacts_are_named_as_asked_and_numbers_become_metrics(tmp_path):
    (tmp_path / "lora" / "unet").mkdir(parents=True)
    (tmp_path / "lora" / "unet" / "config.json").write_text("{}")
    with CumulusJob() as job:
        metrics = {"epoch": 3, "loss": torch.tensor(0.5), "accuracy": np.float32(0.25), "split": "12"}
        job.artifacts.upload_metrics(metrics, "metrics/epoch_3")
        job.artifacts.upload_model({"weight": torch.ones(2)}, "checkpoints/v1.5")
        job.artifacts.upload_directory(tmp_path / "lora", "weights")
    folder = job.artifacts.path

    assert json.loads((folder / "metrics/epoch_3.json").read_text()) == {**metrics, "loss": 0.5, "accuracy": 0.25}
    assert torch.load(folder / "checkpoints/v1.5.pt")["weight"].tolist() == [1, 1]
    assert (folder / "weights/unet/config.json").read_text() == "{}"
    logged = [event.fields for event in read_events(RunFolder(folder.parent)) if event.kind == "metrics"]
    assert logged == [{"values": {"epoch": 3, "loss": 0.5, "accuracy": 0.25}, "step": 3}]


@pytest.mark.parametrize("name", ["../escape", "/escape", "a/../../escape", "", ".", "link/escape"])
def test_artifact_names_cannot_leave_the_folder(name, tmp_path):
    with CumulusJob() as job:
        job.artifacts.path.mkdir()
        Path(job.artifacts.path, "link").symlink_to(tmp_path)
        with pytest.raises(InputError, match="not inside the job's folder"):
            job.artifacts.upload_metrics({"loss": 1}, name)


def test_the_checkpoint_can_be_read_after_newer_ones_have_replaced_it(warm, write):
    script = write("""
        from cumulus import CumulusJob

        with CumulusJob() as job:
            for epoch in range(job.start_epoch, job.start_epoch + 4):
                job.state = {"epoch": epoch}
                job.complete()
            print("began after", job.checkpoint.get("epoch"))
            raise RuntimeError
    """)
    warm.run(script, expect=1)

    assert "began after 3" in warm.run(script, expect=1).output
