import os
import random
import signal
import socket
import subprocess
import sys
import urllib.request
from pathlib import Path

from cumulus.profiles.profile import Profile
from cumulus.storage.run_folder import RunFolder
from cumulus.tracking import outbox
from cumulus.tracking.destination import Destination
from cumulus.tracking.events import EventLog, read_events
from cumulus.tracking.progress import mark_as_new
from cumulus.tracking.shipper import ship
from cumulus.tracking.vram_plot import draw_vram_timeline
from cumulus.units import GIB
from mlflow_runs import artifact_text, prepare_database, runs
from waiting import until


def test_a_reader_gets_each_event_once_whatever_a_killed_writer_left(tmp_path):
    folder, cursor, seen = RunFolder(tmp_path), {}, []
    generator = random.Random(0)
    for number in range(200):
        writer = f"writer-{generator.randrange(3)}"
        EventLog(folder, writer=writer).note(str(number))
        if generator.random() < 0.2:
            with (folder.events / f"{writer}.jsonl").open("ab") as stream:
                stream.write(b'{"format_version": 1, "kind": "no')
        if generator.random() < 0.3:
            seen += read_events(folder, cursor)
    seen += read_events(folder, cursor)

    assert [int(event.fields["message"]) for event in seen] == list(range(200))


def test_a_password_in_a_url_is_a_secret_without_being_named(home, folder):
    text = "sftp://me:hunter2@host:22/runs and http://host:80/a@b"
    folder.destination.unlink()
    Destination(name="run").save_once(folder)
    folder.logs.mkdir()
    (folder.logs / "rank-0.log").write_text(text)
    EventLog(folder).status("succeeded", "over")

    ship(home, folder)

    _, (run,) = runs(home)
    assert artifact_text(run, "logs/rank-0.log") == text.replace("hunter2", "[hidden]")


def test_attempts_make_one_run_whose_curve_repeats_no_step(home, folder):
    for attempt, steps, rate, status in [(1, range(5), 0.1, "preempted"), (2, range(3, 8), 0.2, "succeeded")]:
        log = EventLog(folder, attempt=attempt)
        log.params({"rate": rate})
        for step in steps:
            log.metrics({"loss": 1 / (step + 1)}, step)
        log.status(status, "over")
        assert ship(home, folder)
    assert not ship(home, folder)

    client, (run,) = runs(home)
    assert [point.step for point in client.get_metric_history(run.info.run_id, "loss")] == list(range(8))
    assert (run.info.run_name, run.info.status, run.data.tags["cumulus.attempts"]) == ("digits", "FINISHED", "2")
    assert (run.data.params["rate"], run.data.tags["changed.rate"]) == ("0.1", "0.2")


def test_a_shipper_killed_before_it_noted_its_progress_doubles_nothing(home, folder):
    mark_as_new(folder)
    EventLog(folder).metrics({"loss": 1.0}, 1)
    EventLog(folder).params({"rate": 0.1})
    ship(home, folder)
    folder.shipped.unlink()
    ship(home, folder)

    client, (run,) = runs(home)
    assert len(client.get_metric_history(run.info.run_id, "loss")) == 1


def test_keys_and_values_that_mlflow_refuses_do_not_block_the_run(home, folder):
    keys = ["top@1", "f(x)", "100%", "a=b", "/lead", "trail/", "a//b", "../up", "x/./y", ".", "", "é" * 300]
    log = EventLog(folder)
    log.metrics({**dict.fromkeys(keys, 1.0), "nan": float("nan"), "inf": float("inf")})
    log.params({**dict.fromkeys(keys, "v" * 9000), "bytes": "\udc80"})
    ship(home, folder)

    _, (run,) = runs(home)
    assert {"top_1", "_/lead", "a/_/b", "nan", "inf"} < set(run.data.metrics)
    assert len(run.data.params["f_x_"]) == 6000


def test_logs_and_artifacts_arrive_without_the_values_of_env(home, folder, tmp_path):
    folder.logs.mkdir()
    (folder.logs / "rank-0.log").write_text("step 1 at 0.0001 with hf_secret_token\n")
    (folder.artifacts / "plots").mkdir(parents=True)
    (folder.artifacts / "plots" / "loss.txt").write_text("falling")
    (folder.artifacts / "link").symlink_to(folder.destination)
    EventLog(folder).params({"token": "hf_secret_token"})
    EventLog(folder).status("failed", "hf_secret_token was refused")
    ship(home, folder)

    _, (run,) = runs(home)
    assert artifact_text(run, "logs/rank-0.log") == "step 1 at 0.0001 with [hidden]\n"
    assert artifact_text(run, "plots/loss.txt") == "falling"
    stored = [home.mlflow_database, *(file for file in home.mlflow_artifacts.rglob("*") if file.is_file())]
    assert not any(b"hf_secret_token" in file.read_bytes() for file in stored)


def test_profiles_give_the_highest_peak_of_any_rank_and_a_plot(home, folder):
    log = EventLog(folder, attempt=1)
    log.metrics({"vram/predicted_device_gib": 4})
    log.profile(Profile(gpu_name="stand-in", allocated_bytes=3 * GIB, reserved_bytes=4 * GIB))
    log.profile(Profile(gpu_name="stand-in", allocated_bytes=2 * GIB, reserved_bytes=5 * GIB, rank=1))
    log.status("succeeded", "finished")
    ship(home, folder)

    client, (run,) = runs(home)
    assert run.data.metrics == {
        "vram/predicted_device_gib": 4,
        "vram/measured_allocated_gib": 3,
        "vram/measured_reserved_gib": 5,
    }
    assert Path(client.download_artifacts(run.info.run_id, "vram.png")).read_bytes().startswith(b"\x89PNG")


def test_a_stand_in_gpus_figures_are_not_called_measured(home, folder):
    EventLog(folder, attempt=1).profile(Profile(gpu_name="NVIDIA L4 (stand-in)", device_bytes=4 * GIB))
    ship(home, folder)

    _, (run,) = runs(home)
    assert run.data.metrics == {"vram/stand_in_device_gib": 4}
    lines = run.data.tags["mlflow.note.content"].splitlines()
    assert [" ".join(line.split()) for line in lines if "GiB" in line] == ["stand-in - - 4.00 GiB"]
    assert "not measurements" in draw_vram_timeline(folder).axes[0].get_title()


def test_a_run_outlives_a_dead_server_and_arrives_when_it_is_back(home, warm, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    uri = f"http://127.0.0.1:{port}"
    (tmp_path / "train.py").write_text(
        "from cumulus import CumulusJob\n"
        "with CumulusJob() as job:\n"
        "    job.artifacts.upload_metrics({'loss': 0.5}, 'final')\n"
    )
    warm.run(tmp_path / "train.py", env={"CUMULUS_AUTO_SYNC": 1, "MLFLOW_TRACKING_URI": uri})
    until(lambda: "Could not ship" in (home.shipping / "shipper.log").read_text())

    prepare_database(home)
    command = [sys.executable, "-m", "cumulus_scheduler", "ui", "--port", str(port)]
    server = subprocess.Popen(command, start_new_session=True, stderr=(said := tmp_path / "said").open("w"))
    try:
        until(lambda: not any(outbox.outbox(home).iterdir()), "the outbox to empty", timeout=240)
        client, (run,) = runs(home, uri)
        assert (run.info.status, run.data.metrics) == ("FINISHED", {"loss": 0.5})
        assert [file.path for file in client.list_artifacts(run.info.run_id)] == ["final.json"]
        assert b"MLflow" in urllib.request.urlopen(uri).read()
    finally:
        os.killpg(server.pid, signal.SIGINT)
        server.wait()
    assert "Traceback" not in said.read_text()
    until(lambda: not outbox.shipper_lock(home).is_held(), "the shipper to end by itself")


def test_the_description_compares_memory_and_keeps_the_users_own_words(home, folder):
    log = EventLog(folder)
    log.metrics({"vram/predicted_device_gib": 4.5})
    ship(home, folder)
    client, (run,) = runs(home)
    client.set_tag(run.info.run_id, "mlflow.note.content", "My best run.\n" + run.data.tags["mlflow.note.content"])

    log.profile(Profile(gpu_name="NVIDIA L4", device_bytes=4 * GIB))
    log.status("failed", "bad\n# heading hf_secret_token")
    ship(home, folder)

    lines = client.get_run(run.info.run_id).data.tags["mlflow.note.content"].splitlines()
    assert lines[0] == "My best run."
    assert [" ".join(line.split()) for line in lines if "GiB" in line] == [
        "predicted - - 4.50 GiB",
        "measured - - 4.00 GiB",
    ]
    assert lines[-1].startswith("    ")
    assert lines[-1].endswith("failed     bad # heading [hidden]")


def test_a_compute_node_leaves_sqlite_to_the_login_node(home, folder):
    EventLog(folder).note("hello")
    outbox.request(home, folder, start=False)
    shipper = [sys.executable, "-m", "cumulus.tracking.shipper"]

    subprocess.run(shipper, env={**os.environ, "SLURM_JOB_ID": "7"}, check=True)

    assert not folder.shipped.exists()
    assert any(outbox.outbox(home).iterdir())


def test_a_shipper_that_finds_no_news_does_not_load_mlflow(home, folder):
    """On Slurm one starts at each look at the queue, on a login node."""
    EventLog(folder).note("hello")
    ship(home, folder)
    outbox.request(home, folder, start=False)

    shipper = [sys.executable, "-X", "importtime", "-m", "cumulus.tracking.shipper"]
    imports = subprocess.run(shipper, check=True, capture_output=True, text=True).stderr.split()

    assert not any(outbox.outbox(home).iterdir())
    assert "cumulus.tracking.progress" in imports
    assert "mlflow" not in imports


def test_what_mlflow_would_refuse_does_not_keep_a_run_from_finishing(home, folder):
    for path in (folder.artifacts / "..odd/a.txt", folder.artifacts / "logs", folder.logs / "rank-0.log"):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(path.name)
    EventLog(folder).metrics({"loss": 1}, 2**70)
    EventLog(folder).status("succeeded", "finished")

    ship(home, folder)

    _, (run,) = runs(home)
    assert run.info.status == "FINISHED"
    assert [artifact_text(run, name) for name in ("__odd/a.txt", "_/logs")] == ["a.txt", "logs"]
