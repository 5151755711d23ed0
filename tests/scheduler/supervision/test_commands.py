"""Jobs that are commands: shells, launchers and console scripts, as people run them."""

import os
import shutil

import pytest

from cumulus import CumulusError

SAVES = """
    import os, pathlib, sys, time
    from cumulus import CumulusJob

    with CumulusJob() as job:
        job.state = {"starts": job.checkpoint.get("starts", 0) + 1}
        print("start", job.state["starts"], flush=True)
        while not job.is_resumed:
            time.sleep(0.05)
"""
MEETS = """
    import os, torch.distributed as dist
    dist.init_process_group("gloo")
    if dist.get_rank() == 0:
        print("met", dist.get_world_size(), os.environ["MASTER_PORT"], flush=True)
    dist.barrier()
"""


@pytest.fixture
def submit(cluster):
    return lambda command, **options: cluster.client.submit(command=command, cwd=cluster.folder, **options).job_id


@pytest.mark.parametrize(
    "lines",
    [
        "python train.py",
        "python train.py 2>&1 | tee train.log",
        "trap 'echo leaving; exit 0' TERM\npython train.py",
        "trap 'exit 0' TERM\npython train.py &\nwait",
        'python -c \'import subprocess; subprocess.run(["python", "train.py"])\'',
        "torchrun train.py",
        "accelerate launch train.py",
    ],
)
def test_an_eviction_reaches_the_trainer_and_the_lines_after_it_wait_for_the_next_attempt(cluster, submit, lines):
    cluster.script(SAVES)
    cluster.script(f"{lines}\necho evaluated", "run.sh")
    job_id = submit(["run.sh"])
    cluster.wait_for_output(job_id, "start 1")

    cluster.client.hold(job_id)
    cluster.wait_until(job_id, lambda job: job.status == "pending")
    assert "evaluated" not in cluster.output(job_id)
    assert "it saved a checkpoint" in cluster.command("status", job_id).stdout
    assert cluster.processes(job_id) == []
    cluster.client.release(job_id)

    cluster.finish(job_id)
    assert "start 2" in cluster.output(job_id)
    assert cluster.output(job_id).endswith("evaluated\n")


def test_a_command_whose_training_is_over_has_not_succeeded_when_it_is_evicted(cluster, submit):
    cluster.script("from cumulus import CumulusJob\nwith CumulusJob(): pass")
    job_id = submit("trap 'exit 0' TERM; python train.py; echo trained; sleep 1000; true")
    cluster.wait_for_output(job_id, "trained")

    cluster.client.hold(job_id)

    assert cluster.wait_until(job_id, lambda job: job.status != "running").status == "pending"


def test_launchers_are_started_once_with_the_jobs_gpus_and_a_port_of_their_own(cluster, submit):
    cluster.configure(simulated_gpus=[24, 24])
    cluster.script(MEETS)
    commands = ["torchrun train.py", "accelerate launch --multi_gpu --num_processes 2 train.py", "python -m train"]

    jobs = [submit(command, gpu_count=2, vram_gb=4, env={"GLOO_SOCKET_IFNAME": "lo"}) for command in commands]

    for job_id in jobs:
        cluster.finish(job_id)
    meetings = [
        line.split() for job_id in jobs for line in cluster.output(job_id).splitlines() if line.startswith("met ")
    ]
    assert [size for _, size, _ in meetings] == ["2", "2", "2"]
    assert len({port for _, _, port in meetings} - {"29500"}) == 3


def test_a_command_from_the_shell_and_from_a_job_file_gets_its_words_as_they_are(cluster):
    cluster.script("import sys; print(sys.argv[1:])", "sub/tool/__main__.py")
    cluster.script("command: python -m tool 'a b'\nargs: [$HOME]", "sub/job.yaml")
    os.chmod(cluster.script('#!/bin/sh\nprintf "%s|" "$@"', "launch"), 0o755)  # noqa: PTH101

    from_file = cluster.command("submit", "sub/job.yaml").stdout.strip()
    typed = cluster.command("submit", "--vram-gb", 1, "--", "./launch", "--json", "a; b", "--", "").stdout.strip()
    as_before = cluster.command("submit", "--", "sub/tool/__main__.py", "-x").stdout.strip()

    for job_id in (from_file, typed, as_before):
        cluster.finish(job_id)
    assert [cluster.output(job_id) for job_id in (from_file, typed)] == ["['a b', '$HOME']\n", "--json|a; b|--||"]
    assert cluster.output(as_before) == "['-x']\n"
    assert [job.name for job in cluster.client.list_jobs()] == ["tool", "launch", "__main__"]


def test_a_console_script_has_the_jobs_requirements(cluster, submit, wheel):
    wheel("addon", "1.0")
    cluster.script("def test_it():\n    import addon", "test_it.py")

    cluster.finish(submit("pytest -p no:cacheprovider test_it.py", requirements=["addon"]))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"command": ["torchrn", "a.py"]}, "'torchrn' is not on the PATH. Did you mean 'torchrun'"),
        ({"command": ["./missing"]}, "is not in the snapshot"),
        ({"command": "python 'a"}, "quote that is not closed"),
        ({"command": ["true"], "script": "a.py"}, "is given together with command"),
        ({"command": ["true"], "data": ["nothing"]}, "data 'nothing' does not exist"),
        ({"command": ["true"], "project": "/no/such"}, "is not a folder"),
        ({"command": ["true"], "after": ["12345678"]}, "does not exist"),
        ({"command": "python t.py | tee log", "sweep": {"model.lr": [1]}}, "'model.lr' would not reach the program"),
        ({"command": ["bash", "-c", "python t.py"], "args": ["-x"]}, "'-x' would not reach the program"),
        ({"command": ["CUDA_VISIBLE_DEVICES=0", "true"]}, "is set by Cumulus"),
        ({"command": ["true"], "data": ["../home"]}, "is outside the snapshot"),
        ({"command": ["true"], "cwd": "~"}, "is too wide to take along"),
    ],
)
def test_what_cannot_start_is_refused(cluster, options, message):
    with pytest.raises(CumulusError, match=message):
        cluster.client.submit(**{"cwd": cluster.folder, **options})


def test_each_program_of_a_command_resumes_from_its_own_checkpoints(cluster, submit):
    source = """
        import os, sys, time
        from cumulus import CumulusJob
        with CumulusJob() as job:
            saved, job.state = job.checkpoint, {"of": os.environ["STAGE"]}
            print(os.environ["STAGE"], "has", saved.get("of"), flush=True)
            time.sleep(1000 if os.environ["STAGE"] == "c" and not saved else 0)
    """
    cluster.script(source)
    job_id = submit("STAGE=a python train.py 1; STAGE=b python train.py 2; STAGE=c python train.py 2")
    cluster.wait_for_output(job_id, "c has")

    cluster.run("", priority=9)

    cluster.finish(job_id)
    lines = [line for line in cluster.output(job_id).splitlines() if " has " in line]
    assert lines == ["a has None", "b has None", "c has None", "a has a", "b has b", "c has c"]
    assert "from its beginning" not in cluster.output(job_id)


@pytest.mark.parametrize(
    ("place", "arguments", "starts"),
    [("lib/site-packages/tool", '"$HOME/data"', 2), ("bin", "", 2), ("bin", "--name=run$CUMULUS_ATTEMPT", 1)],
)
def test_an_installed_program_resumes_wherever_it_lies_and_one_with_new_arguments_says_that_it_cannot(
    cluster, submit, tmp_path, place, arguments, starts
):
    script = cluster.script(SAVES.replace("not job.is_resumed", 'os.environ["CUMULUS_ATTEMPT"] == "1"'))
    for machine in ("1", "2"):
        (tmp_path / machine / place).mkdir(parents=True)
        shutil.copy(script, tmp_path / machine / place)
    job_id = submit(f'export HOME="{tmp_path}/$CUMULUS_ATTEMPT"; python "$HOME/{place}/train.py" {arguments}')
    cluster.wait_for_output(job_id, "start 1")

    cluster.run("", priority=9)

    cluster.finish(job_id)
    assert cluster.output(job_id).splitlines()[-1] == f"start {starts}"
    assert ("starts from its beginning" in cluster.command("status", job_id).stdout) == (starts == 1)


def test_a_line_fails_with_its_part_takes_arguments_where_it_says_and_keeps_its_secrets(cluster, submit):
    failing, swept = submit("false | cat\necho done"), submit('echo "$@" | cat', sweep={"a.b": [1]})
    secret = [submit("TOKEN=hunter2hunter2 printenv TOKEN" + tail) for tail in ("", " | cat")]
    detached = submit("sleep 1000 &")

    cluster.finish(failing, "failed")
    for job_id in (swept, *secret, detached):
        cluster.finish(job_id)
    assert cluster.output(f"{swept}_0") == "a.b=1\n"
    assert cluster.client.get_job(detached).reason.endswith("left running was ended: sleep")
    for job_id in secret:
        assert cluster.output(job_id) == "hunter2hunter2\n"
        assert "hunter2" not in (cluster.client.folder(job_id).events / "scheduler.jsonl").read_text()
