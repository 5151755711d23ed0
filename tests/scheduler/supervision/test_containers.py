"""Jobs in a real image, built here from this machine's Python, under real runtimes.

Docker's client is real too. Its engine is Podman's Docker-compatible service, on a socket of the test's own.
"""

import json
import os
import re
import shutil
import subprocess
import tarfile
import tempfile
from dataclasses import replace
from pathlib import Path

import psutil
import pytest

from cumulus import CumulusError, InputError
from cumulus_scheduler.environments.images import choose_runtime
from cumulus_scheduler.jobs.attempts import Launch
from cumulus_scheduler.supervision.commands import Command, job_environment
from cumulus_scheduler.supervision.containers import worker_for
from waiting import until

pytestmark = pytest.mark.xdist_group("containers")

IMAGE = "localhost/cumulus-test:1"
RUNTIMES = ["podman", "docker", "apptainer"]
AWKWARD = 'it\'s "$(echo no)" `echo no`, a\\b\nsecond line é'

# Modest enough to work inside another container, as in CI.
CONTAINERS_CONF = """
[containers]
default_ulimits = ["nofile=1024:1024", "nproc=4096:4096"]
[engine]
runtime = "runc"
cgroup_manager = "cgroupfs"
events_logger = "file"
pull_policy = "never"
tmp_dir = "{0}/tmp"
"""


def need(*programs):
    if missing := [program for program in programs if shutil.which(program) is None]:
        pytest.skip(f"needs {' and '.join(missing)}")


@pytest.fixture(scope="module")
def podman(image_root):
    need("podman", "runc")
    # Short, since Podman keeps sockets under it. With too long a path, Docker's client never learns of an exit.
    folder = Path(tempfile.mkdtemp(prefix="pod", dir="/tmp"))
    (folder / "containers.conf").write_text(CONTAINERS_CONF.format(folder))
    (folder / "storage.conf").write_text(
        f'[storage]\ndriver = "vfs"\ngraphroot = "{folder}/images"\nrunroot = "{folder}/run"\n'
    )
    with tarfile.open(folder / "root.tar", "w") as archive:
        archive.add(image_root, ".")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CONTAINERS_CONF", str(folder / "containers.conf"))
        patch.setenv("CONTAINERS_STORAGE_CONF", str(folder / "storage.conf"))
        subprocess.run(["podman", "import", "--quiet", folder / "root.tar", IMAGE], check=True)
        yield folder
        subprocess.run(["podman", "rm", "--all", "--force", "--time=0"], check=True)
    shutil.rmtree(folder, ignore_errors=True)


@pytest.fixture(scope="module")
def docker(podman):
    need("docker")
    address = f"unix://{podman}/api"
    # Without the first test's CUMULUS_HOME, or it would be ended with that test's scheduler.
    environment = {**os.environ, "CUMULUS_HOME": ""}
    with subprocess.Popen(["podman", "system", "service", "--time=0", address], env=environment) as engine:
        until((podman / "api").exists)
        yield address
        engine.terminate()


@pytest.fixture
def image(request, cluster, monkeypatch):
    """Sets the cluster up for the runtime that is its parameter."""
    runtime = request.param
    if runtime == "apptainer":
        need("apptainer")
        cluster.configure(container_runtime=runtime, container_options=["--no-privs"], simulated_gpus=[24, 24])
        yield str(request.getfixturevalue("image_root"))
        return
    request.getfixturevalue("podman")
    if runtime == "docker":
        monkeypatch.setenv("DOCKER_HOST", request.getfixturevalue("docker"))
    cluster.configure(container_runtime=runtime, container_options=["--pull=never"], simulated_gpus=[24, 24])
    yield IMAGE
    assert subprocess.run(["podman", "ps", "--all", "--quiet"], capture_output=True, check=True).stdout == b""


def under(*runtimes):
    return pytest.mark.parametrize("image", runtimes, indirect=True)


def script_pids(cluster, job_id):
    return [int(pid) for pid in re.findall(r"pid (\d+)", cluster.output(job_id))]


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@under(*RUNTIMES)
def test_the_script_gets_its_arguments_variables_and_folders(cluster, image, tmp_path, monkeypatch):
    monkeypatch.setenv("ABOUT_THE_HOST", "1")
    monkeypatch.setenv("HF_TOKEN", "inherited")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    # Podman's stand-in for Docker's engine cannot take the comma.
    data = tmp_path / ("data set: 1" if cluster.client.settings.container_runtime == "docker" else "data, set: 1")
    data.mkdir()
    (data / "rows").write_text("three rows")
    source = """
        import json, os, pathlib, sys
        import cumulus
        data = pathlib.Path(os.environ["DATA"])
        facts = {"args": sys.argv[1:], "env": dict(os.environ), "rows": (data / "rows").read_text()}
        facts.update(in_image=os.path.exists("/this-is-the-image"), can_write=os.access(data, os.W_OK))
        pathlib.Path("facts.json").write_text(json.dumps(facts))
        pathlib.Path("/artifacts/note").write_text("kept")
    """
    env = {"SECRET": AWKWARD, "DATA": str(data), "HOME": "/tmp"}
    options = {"args": [AWKWARD, ""], "env": {**env, "PYTHONPATH": "/mine"}, "mounts": [f"{data}:ro"]}
    job_id = cluster.run(source, worker_image=image, **options)

    facts = json.loads(cluster.client.get_results(job_id, file="facts.json").read_text())
    seen = facts.pop("env")
    assert facts == {"args": [AWKWARD, ""], "rows": "three rows", "in_image": True, "can_write": False}
    expected = {**env, "HF_TOKEN": "inherited", "CUMULUS_ARTIFACTS": "/artifacts", "CUMULUS_JOB_ID": job_id}
    assert expected.items() <= seen.items()
    assert seen["GLOO_SOCKET_IFNAME"] == "lo"
    assert "ABOUT_THE_HOST" not in seen
    assert [entry for entry in seen["PYTHONPATH"].split(":") if not entry.startswith("/opt/cumulus")] == ["/mine"]
    folder = cluster.client.folder(job_id)
    assert (folder.artifacts / "note").read_text() == "kept"
    assert not list(folder.attempt(1).rglob("container-*"))


@under(*RUNTIMES)
def test_two_ranks_are_evicted_and_resume_from_storage(cluster, image, tmp_path):
    source = """
        import os, time
        from cumulus import CumulusJob
        with CumulusJob(save_every_seconds=3600) as job:
            if job.is_resumed:
                print("rank", os.environ["RANK"], "resumed with", job.checkpoint["progress"])
            else:
                job.state = {"progress": 1}
                time.sleep(1)
                job.state = {"progress": 2}
                print("ready")
                time.sleep(600)
    """
    job_id = cluster.submit(source, worker_image=image, gpu_count=2, priority=2, storage=str(tmp_path / "store"))
    cluster.wait_for_output(job_id, "ready")
    cluster.run("pass", priority=9)
    cluster.finish(job_id)
    for rank in (0, 1):
        assert f"rank {rank} resumed with 2" in cluster.client.folder(job_id).log(rank).read_text()
    assert any((tmp_path / "store" / job_id / "checkpoints").iterdir())


@under(*RUNTIMES)
def test_no_container_outlives_a_kill_of_its_script_or_its_supervisor_or_a_cancel(cluster, image):
    source = """
        import os, signal, time
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        if child := os.fork():
            print("pid", os.getpid(), "pid", child, "ready")
        time.sleep(600)
    """
    cluster.client.settings = replace(cluster.client.settings, grace_seconds=0.2)
    job_id = cluster.submit(source, worker_image=image)
    cluster.wait_for_output(job_id, "ready")
    psutil.Process(script_pids(cluster, job_id)[0]).kill()
    cluster.wait_for_output(job_id, "ready", count=2)
    cluster.supervisor(job_id).kill()
    cluster.wait_for_output(job_id, "ready", count=3)
    assert [is_gone(pid) for pid in script_pids(cluster, job_id)] == [True] * 4 + [False] * 2
    assert cluster.client.cancel(job_id) == "cancelled"
    assert all(map(is_gone, script_pids(cluster, job_id)))


@under("podman", "docker")
def test_a_server_in_a_container_is_reached_and_held_to_its_memory_limit(cluster, image):
    source = """
        import os, socket, time
        server = socket.create_server(("127.0.0.1", int(os.environ["CUMULUS_SERVICE_PORT"])))
        while not os.path.exists("/artifacts/grow"):
            time.sleep(0.05)
        ballast = b"x" * 400 * 2**20
        time.sleep(600)
    """
    job_id = cluster.submit(source, worker_image=image, service_port=0, memory_limit="300Mi")
    assert cluster.client.wait_for_tunnel(job_id, timeout=120), cluster.describe(job_id)
    (cluster.client.folder(job_id).artifacts / "grow").touch()
    cluster.finish(job_id, "failed")
    assert "memory_limit" in cluster.client.get_job(job_id).reason


@under("podman")
def test_requirements_are_installed_inside_the_image(cluster, image, wheel):
    source = "import os, gadget; print('gadget', gadget.version, os.path.exists('/this-is-the-image'))"
    job_id = cluster.run(source, worker_image=image, requirements=[str(wheel("gadget", "3.1"))])
    assert "gadget 3.1 True" in cluster.output(job_id)


@under("podman", "docker")
def test_a_missing_image_or_python_fails_the_job_with_the_cause(cluster, image):
    no_image = cluster.run("pass", "failed", worker_image="localhost/absent:1")
    assert "localhost/absent:1" in cluster.client.get_job(no_image).reason
    no_python = cluster.run("pass", "failed", worker_image=image, env={"PATH": "/nowhere"})
    assert "has no python3" in cluster.client.get_job(no_python).reason


@under("podman")
def test_podman_looks_for_a_short_name_here_and_then_on_docker_hub(image):
    assert choose_runtime("cumulus-test:1", None) == ("podman", "cumulus-test:1")
    assert choose_runtime("pytorch/pytorch:2.5.1", None) == ("podman", "docker.io/pytorch/pytorch:2.5.1")
    assert choose_runtime("docker://nvcr.io/nvidia/pytorch", None) == ("podman", "nvcr.io/nvidia/pytorch")


def wrapped(cluster, image, gpu_ids, **options):
    """The runtime's command line for a job on these GPUs."""
    cluster.client.drain()
    folder = cluster.client.folder(cluster.submit("pass", worker_image=image, **options))
    job, launch = replace(folder.job(), simulated=False), Launch(attempt=1, gpu_ids=gpu_ids)
    command = Command(["python", "train.py"], job_environment(folder, job, launch))
    return worker_for(folder, job, launch).wrap(command, folder.work).argv


@pytest.mark.parametrize(
    ("image", "flag", "renumbered"),
    [
        ("podman", "--device=nvidia.com/gpu=GPU-2", True),
        ("docker", '--gpus="device=GPU-1,GPU-2"', True),
        ("apptainer", "--nv", False),
    ],
    indirect=["image"],
)
def test_a_container_is_given_its_gpus_and_no_secret_is_on_its_command_line(cluster, driver, image, flag, renumbered):
    driver.plug(24, 24, 24)
    argv = wrapped(cluster, image, ["GPU-1", "GPU-2"], env={"TOKEN": "hunter2"})
    assert flag in argv
    assert "hunter2" not in " ".join(argv)
    exported = dict(re.findall(r"^export (CUDA_\w+)=(.*)$", Path(argv[-1]).read_text(), re.MULTILINE))
    assert exported.get("CUDA_VISIBLE_DEVICES") == (None if renumbered else "1,2")
    assert exported["CUDA_DEVICE_ORDER"] == "PCI_BUS_ID"
    assert Path(argv[-1]).stat().st_mode & 0o077 == 0


@pytest.mark.parametrize(
    ("image", "flag"),
    [("podman", "--device=nvidia.com/gpu=GPU-2"), ("docker", '--gpus="device=GPU-2"')],
    indirect=["image"],
)
def test_an_engine_is_told_the_uuid_of_slurms_gpu_or_nothing_runs(cluster, driver, image, flag):
    driver.plug(24, 24, 24)
    driver.deny(0)
    driver.deny(1)
    assert flag in wrapped(cluster, image, ["0"])

    driver.state.unlink()
    with pytest.raises(CumulusError, match=r"needs the UUID of GPU 0.*Driver Not Loaded"):
        wrapped(cluster, image, ["0"])


@pytest.mark.system
def test_with_no_working_runtime_the_job_is_refused_at_submit(cluster, tmp_path, monkeypatch):
    need("docker")
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/docker").symlink_to(shutil.which("docker"))
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/none")
    with pytest.raises(InputError, match=r"podman is not installed; docker says .*Install Podman"):
        cluster.submit("pass", worker_image=IMAGE)
    assert cluster.client.list_jobs() == []


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"worker_image": "--privileged"}, "is not an image's name"),
        ({"worker_image": "two words"}, "is not an image's name"),
        ({"worker_image": ""}, "is not an image's name"),
        ({"worker_image": "absent.sif"}, "does not exist"),
        ({"worker_image": os.curdir}, "only Apptainer runs"),
        ({"mounts": ["/no/such/folder:ro"]}, "does not exist"),
    ],
)
def test_a_bad_image_or_mount_is_refused(cluster, options, message):
    cluster.configure(container_runtime="podman")
    with pytest.raises(InputError, match=message):
        cluster.submit("pass", **options)


@under(*RUNTIMES)
def test_a_shell_in_a_project_is_evicted_and_resumes(cluster, image):
    cluster.script("", "lib/__init__.py")
    cluster.script("three rows", "data/rows")
    source = """
        import sys, time, lib
        from cumulus import CumulusJob
        with CumulusJob() as job:
            saved, job.state = job.checkpoint, {"rows": open("data/rows").read()}
            print("has", saved, file=sys.stderr, flush=True)
            time.sleep(0 if job.is_resumed else 1000)
    """
    cluster.script(source, "tools/train.py")
    command = ["sh", "-c", "python3 tools/train.py; echo evaluated"]
    job_id = cluster.client.submit(command=command, cwd=cluster.folder, data=["data"], worker_image=image).job_id
    cluster.wait_for_output(job_id, "has {}")

    cluster.client.hold(job_id)
    cluster.wait_until(job_id, lambda job: job.status == "pending")
    cluster.client.release(job_id)

    cluster.finish(job_id)
    assert "has {'rows': 'three rows'}" in cluster.output(job_id)
    assert cluster.output(job_id).count("evaluated") == 1
