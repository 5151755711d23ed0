import json
import os
import re
import socket
import subprocess
import sys

import pytest

from cumulus_scheduler.cli import COMMANDS
from waiting import until


def test_a_job_is_submitted_followed_and_fetched(cluster):
    cluster.script("import sys; print('got', *sys.argv[1:]); open('model.pt', 'w').write('weights')")

    submitted = cluster.command("submit", "train.py", "--vram-gb", 2, "--name", "first", "--", "--epochs", 3)
    job_id = submitted.stdout.strip()

    assert "GPUs are simulated" in submitted.stderr
    assert cluster.command("wait", job_id).stdout == "succeeded\n"
    assert cluster.command("logs", job_id).stdout == "got --epochs 3\n"
    assert [(job["job_id"], job["name"], job["simulated"]) for job in cluster.json("jobs")] == [(job_id, "first", True)]
    assert "2.0 GiB, as vram_gb says" in cluster.command("status", job_id).stdout
    assert cluster.json("status", job_id)["measured"] is None
    cluster.command("results", job_id, "--to", "out")
    assert (cluster.folder / "out/model.pt").read_text() == "weights"
    assert "has a model.pt already" in cluster.command("results", job_id, "--to", "out", expect=2).stderr


def test_flags_override_the_job_file_and_merge_with_its_variables(cluster):
    cluster.script("import os, sys; print(os.environ['A'], os.environ['B'], *sys.argv[1:])", "sub/train.py")
    cluster.script("script: train.py\npriority: 2\nargs: [--seed, 010]\nenv: {A: file, B: file}", "sub/job.yaml")

    job_id = cluster.json("submit", "sub/job.yaml", "--priority", 7, "--env", "B=flag=1")["job_id"]

    cluster.finish(job_id)
    assert (cluster.output(job_id), cluster.client.get_job(job_id).priority) == ("file flag=1 --seed 010\n", 7)


def test_a_plain_submit_loads_no_library_that_it_can_do_without(cluster, monkeypatch):
    cluster.daemon.start()
    monkeypatch.setenv("PYTHONPROFILEIMPORTTIME", "1")

    result = cluster.command("submit", cluster.script(""), "--vram-gb", 2)

    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "cumulus_scheduler.client" in imported
    assert not imported & {"rich", "numpy", "cumulus_predictor.formula"}


def test_the_checkpoints_of_standalone_runs_are_listed_and_go_only_when_asked_for(cluster):
    source = "from cumulus import CumulusJob\nwith CumulusJob() as job:\n    job.state = {'epoch': 3}"
    subprocess.run([sys.executable, cluster.script(source)], check=True)

    assert "see `cumulus runs`" in cluster.command("clean", "--older-than", 0).stdout
    assert re.search(r"train +finished .*\n.* in all\. .* frees", cluster.command("runs").stdout)
    assert cluster.json("clean", "--runs") == []
    (deleted,) = cluster.json("clean", "--runs", "--older-than", 0)
    assert deleted["spent_bytes"] > 0
    assert cluster.json("runs") == []


def test_wait_tells_failure_from_timeout(cluster):
    failed, running = cluster.run("exit(3)", "failed"), cluster.occupy()

    assert cluster.json("wait", failed, expect=1)["status"] == "failed"
    assert cluster.json("wait", running, "--timeout", 0.1, expect=124)["status"] == "running"
    cluster.command("cancel", running, "ffffffff", expect=2)
    assert cluster.client.get_status(running) == "running"
    assert cluster.command("cancel", running).stdout == f"{running} cancelled\n"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["submit", "train.py", "--priority", "11"], "priority '11' is not valid"),
        (["submit", "train.py", "--env", "TOKEN"], "Write NAME=VALUE"),
        (["submit", "train.py", "--epochs", "3"], "'--epochs' is unknown. The script's own arguments go after --"),
        (["status", "nope"], "job 'nope' does not exist"),
        (["drain", "7"], "'7' is not here"),
    ],
    ids=lambda value: value[0],
)
def test_a_mistake_is_one_line_and_exit_status_2(cluster, arguments, message):
    cluster.script("")

    (line,) = cluster.command(*arguments, expect=2).stderr.splitlines()

    assert message in line


def test_tail_shows_output_and_mirrors_artifacts_while_the_job_runs(cluster):
    source = """
        import os, pathlib, sys, time
        pathlib.Path(os.environ["CUMULUS_ARTIFACTS"], "events.out").write_text("step 1")
        print("working")
        while not os.path.exists(sys.argv[1]):
            time.sleep(0.05)
        print("done")
    """
    job_id = cluster.submit(source, args=[str(cluster.folder / "go")])
    tail = cluster.start_command("tail", job_id)
    mirrored = cluster.folder / ".cumulus/jobs" / job_id / "artifacts/events.out"

    assert tail.stdout.readline() == "working\n"
    until(lambda: mirrored.exists() and mirrored.read_text() == "step 1")
    (cluster.folder / "go").touch()

    assert (tail.communicate()[0], tail.returncode) == ("done\n", 0)


def test_what_a_job_says_is_never_markup_or_a_terminal_code(cluster):
    job_id = cluster.run(r"exit('[link=x]a[/b] \x1b[2J')", "failed", name="[red]x[/red]")

    for arguments in (["jobs"], ["status", job_id]):
        text = cluster.command(*arguments).stdout
        assert "[red]x[/red]" in text
        assert "[link=x]a[/b]" in text
        assert "\x1b" not in text


def test_any_name_is_taken_and_an_ascii_terminal_shows_what_it_can(cluster, monkeypatch):
    cluster.run("", name="caf\xe9\xa0\U0001f468\u200d\U0001f3a8")
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")

    assert "caf?" in cluster.command("jobs").stdout


def test_nodes_draws_reserved_used_and_other_peoples_memory(cluster, driver, real_gpus):
    driver.start_program(4)
    job_id = cluster.occupy(vram_gb=12)
    driver.charge(cluster.processes(job_id)[0].pid, 8)

    assert "▓" * 4 + "█" * 8 + "▒" * 4 + "·" * 8 in cluster.command("nodes").stdout


def test_the_scheduler_starts_stops_and_runs_in_the_foreground(cluster):
    started = cluster.json("scheduler", "start")
    assert cluster.json("scheduler", "status")["pid"] == started["pid"] == cluster.daemon.pid()
    assert "running already" in cluster.command("scheduler", "run", expect=2).stderr
    assert cluster.json("scheduler", "stop")["pid"] is None

    foreground = cluster.start_command("scheduler", "run")
    assert until(cluster.daemon.pid) == foreground.pid
    cluster.run("")
    foreground.terminate()
    foreground.communicate()
    assert foreground.returncode == 0


def test_doctor_explains_a_missing_driver_and_a_dead_tracking_server(cluster, driver, monkeypatch):
    driver.state.unlink()
    monkeypatch.setenv("CUMULUS_CONTAINER_RUNTIME", "podman")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://ada:hunter2@127.0.0.1:{closed.getsockname()[1]}")
        findings = {finding["subject"]: finding for finding in cluster.json("doctor", expect=1)}

    assert (findings["GPUs"]["state"], findings["MLflow"]["state"]) == ("missing", "broken")
    assert "CUMULUS_SIMULATED_GPUS" in findings["GPUs"]["detail"]
    assert "hunter2" not in json.dumps(findings)


def test_help_lists_every_command_and_loads_no_heavy_library():
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "cumulus_scheduler", "--help"], capture_output=True, text=True
    )

    listed = {line.split()[0] for line in result.stdout.partition("Commands:\n")[2].splitlines()}
    assert listed == {name for names in COMMANDS.values() for name in names}
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert not imported & {"torch", "pandas", "numpy", "xgboost", "mlflow", "pydantic"}


@pytest.mark.parametrize(("words", "expected"), [("cumulus su", "submit"), ("cumulus submit x --vr", "--vram-gb")])
def test_the_shell_completes_commands_and_flags(words, expected):
    variables = {"_CUMULUS_COMPLETE": "complete_bash", "COMP_WORDS": words, "COMP_CWORD": str(words.count(" "))}
    argv = [sys.executable, "-m", "cumulus_scheduler"]

    assert subprocess.check_output(argv, env={**os.environ, **variables}, text=True).split() == [expected]
