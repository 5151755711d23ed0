"""What a rehearsed command can and cannot touch. These commands need no PyTorch, and end in an error on purpose."""

import http.server
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import uuid
from pathlib import Path

import psutil
import pytest

from cumulus.errors import CumulusError, InputError
from cumulus_predictor import RehearsalError, rehearse
from waiting import until

VANDAL = """
    set -e
    echo changed > kept.txt; echo more >> "$1/kept.txt"; rm "$1/doomed.txt"; rm -r data; mkdir data out
    echo weights > out/last.ckpt; mv notes.txt "$1"; chmod 600 "$1/kept.txt"; echo changed > link
    echo new > "$HOME/$2"; echo new > "/dev/shm/$2"; echo new > "/tmp/$2"
    cat kept.txt out/last.ckpt
    exit 3
"""


def output_of(project, command, **options):
    with pytest.raises(RehearsalError) as caught:
        project.rehearse(command, **options)
    return caught.value.output


def python_output(project, source, **options):
    return output_of(project, [sys.executable, project.write(source)], **options)


def contents(*folders):
    paths = (path for folder in folders for path in folder.rglob("*"))
    return {path: (path.lstat().st_mode, path.is_file() and path.read_bytes()) for path in paths}


def lay_out(folder, elsewhere):
    (folder / "data").mkdir()
    elsewhere.mkdir()
    for path in ("kept.txt", "notes.txt", "data/rows.csv", elsewhere / "kept.txt", elsewhere / "doomed.txt"):
        (folder / path).write_text("original")
    (folder / "link").symlink_to(elsewhere / "kept.txt")
    (folder / "vandal.sh").write_text(VANDAL)


def test_every_write_seems_to_work_and_none_lasts(project, tmp_path):
    elsewhere, name = tmp_path / "else, where: too", uuid.uuid4().hex
    lay_out(project.folder, elsewhere)
    before = contents(project.folder, elsewhere)

    output = output_of(project, ["sh", "vandal.sh", str(elsewhere), name])

    assert output == "changed\nweights"
    assert contents(project.folder, elsewhere) == before
    assert not any(Path(folder, name).exists() for folder in (Path.home(), "/dev/shm", "/tmp"))


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to become another user")
def test_the_same_holds_for_a_user_who_is_not_root():
    with tempfile.TemporaryDirectory() as name:
        top = Path(name)
        top.chmod(0o755)  # Like /scratch/group, it is not theirs.
        folder = top / "theirs"
        folder.mkdir()
        lay_out(folder, folder / "elsewhere")
        source = Path(sys.modules["cumulus_predictor"].__file__).with_name("rehearsal")
        shutil.copy(source / "sandbox.py", top)
        subprocess.run(["chown", "-R", "nobody:", folder], check=True)
        before = contents(folder)
        child = subprocess.run(
            [sys.executable, "-c", AS_NOBODY, top],
            capture_output=True,
            text=True,
            env={**os.environ, "HOME": str(folder)},
        )

        assert child.stdout == "changed\nweights\n", child.stderr
        assert contents(folder) == before


# Root's Python and source tree may be closed to other users, so the sandbox gets the system's Python and a copy.
AS_NOBODY = """
import os, pathlib, pwd, sys, tempfile
from cumulus_predictor.rehearsal import confinement
import array, encodings.idna
top, nobody = pathlib.Path(sys.argv[1]), pwd.getpwnam("nobody")
sys.executable, confinement.__file__ = "/usr/bin/python3", str(top / "confinement.py")
os.setgroups([]), os.setgid(nobody.pw_gid), os.setuid(nobody.pw_uid)
with tempfile.TemporaryDirectory() as scratch:
    launch = confinement.ConfinedCommand(
        command=["sh", "vandal.sh", str(top / "theirs/elsewhere"), top.name + ".txt"],
        working_folder=top / "theirs",
        environment={"PATH": "/usr/bin:/bin", "HOME": os.environ["HOME"]},
        scratch=pathlib.Path(scratch), shared=[], size_bytes=2**24, is_offline=True,
    )
    print(launch.start().process.communicate()[0].decode(), end="")
"""


def test_downloads_last_but_what_datasets_computed_does_not(project, tmp_path):
    script = 'cd "$HF_HOME"; mkdir -p datasets; touch hub/model datasets/mapped "$TORCH_HOME/hub/model"; exit 3'

    assert output_of(project, ["sh", "-c", script]) == ""

    found = sorted(str(path.relative_to(tmp_path)) for path in tmp_path.glob("*/*/m[oa]*"))
    assert found == ["huggingface/hub/model", "torch/hub/model"]


def test_a_cache_that_is_set_to_the_project_does_not_expose_it(project):
    output_of(project, ["touch", "new.txt"], env={"HF_HUB_CACHE": "."})

    assert not (project.folder / "new.txt").exists()


def test_no_real_device_or_driver_is_within_reach(project):
    source = """
        import ctypes, os, pynvml
        print(*sorted(os.listdir("/dev")))
        print(hasattr(ctypes.CDLL("libcuda.so.1"), "cuInit"))
        pynvml.nvmlInit()
        print(pynvml.nvmlDeviceGetName(pynvml.nvmlDeviceGetHandleByIndex(0)))
    """

    assert python_output(project, source, gpu="l4").splitlines() == [
        "fd full null ptmx pts random shm stderr stdin stdout tty urandom zero",
        "False",
        "NVIDIA L4 (stand-in)",
    ]


def test_a_server_on_this_machine_is_reached_only_with_leave(project, tmp_path):
    source = """
        import socket, sys
        by_port = socket.socket().connect_ex(("127.0.0.1", {port}))
        print(by_port == 0, socket.socket(socket.AF_UNIX).connect_ex("s") == 0)
    """
    with socket.create_server(("127.0.0.1", 0)) as tracker, socket.socket(socket.AF_UNIX) as daemon:
        daemon.bind(f"/proc/self/fd/{os.open(project.folder, os.O_PATH)}/s")
        daemon.listen()
        source = source.format(port=tracker.getsockname()[1])

        assert python_output(project, source) == "False False"
        assert python_output(project, source, allow_network=True) == "True False"


class Hub(http.server.BaseHTTPRequestHandler):
    """As the real one does, it keeps large files on another host, and points there."""

    def do_GET(self):
        self.server.requests.append((self.command, self.path, self.headers["Authorization"]))
        is_stored = self.path == "/stored"
        self.send_response(200 if is_stored else 302)
        headers = {"X-Repo-Commit": "a" * 40, "X-Linked-Etag": '"bb"', "X-Linked-Size": 7, "Content-Length": 0}
        headers["Location"] = f"http://localhost:{self.server.server_port}/stored"
        for name, value in ({"Content-Length": 7} if is_stored else headers).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"weights" * is_stored)

    do_HEAD = do_POST = do_PUT = do_DELETE = do_GET


@pytest.fixture
def server(monkeypatch):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as started:
        started.requests, started.url = [], f"http://127.0.0.1:{started.server_port}"
        threading.Thread(target=started.serve_forever, daemon=True).start()
        monkeypatch.setenv("no_proxy", "127.0.0.1,localhost")
        yield started
        started.shutdown()


def test_the_hub_serves_downloads_and_hears_of_no_upload(project, server, tmp_path):
    source = """
        import huggingface_hub as hub
        print("read", open(hub.hf_hub_download("lab/model", "model.bin")).read())
        hub.create_repo("lab/tuned")
        for write in (lambda: hub.delete_repo("lab/model"), lambda: hub.create_branch("lab/model", branch="new")):
            try:
                write()
            except hub.errors.HfHubHTTPError as error:
                print("refused", error.response.status_code)
    """

    output = python_output(project, source, env={"HF_ENDPOINT": server.url, "HF_HUB_OFFLINE": "0", "HF_TOKEN": "t"})

    assert output.splitlines()[-3:] == ["read weights", "refused 403", "refused 403"]
    assert {method for method, _, _ in server.requests} == {"HEAD", "GET"}
    assert {(path == "/stored", token) for _, path, token in server.requests} == {(True, None), (False, "Bearer t")}
    assert [path.read_text() for path in tmp_path.glob("huggingface/hub/*/snapshots/*/model.bin")] == ["weights"]


def test_a_script_that_names_its_mlflow_server_runs_on_and_logs_nothing_there(project, server):
    source = f"""
        import mlflow
        mlflow.set_tracking_uri("{server.url}")
        mlflow.set_experiment("real work")
        mlflow.log_metric("loss", 1)
        print("logged")
    """

    assert python_output(project, source, allow_network=True).endswith("logged")
    assert server.requests == []


def sleepers(seconds):
    return [item for item in psutil.process_iter(["cmdline"]) if item.info["cmdline"] == ["sleep", seconds]]


@pytest.mark.parametrize("unconfined", [False, True])
def test_the_time_limit_ends_the_command_and_all_that_it_started(project, unconfined):
    seconds = f"600.{uuid.uuid4().int % 10**9}"

    with pytest.raises(RehearsalError, match=r"had not used the GPU after 2s.*--time-limit"):
        project.rehearse(["sh", "-c", f"setsid sleep {seconds} & wait"], time_limit="2s", unconfined=unconfined)

    until(lambda: not sleepers(seconds))


@pytest.mark.parametrize("signal", ["terminate", "kill"])
def test_the_command_does_not_outlive_cumulus(project, signal):
    seconds = f"600.{uuid.uuid4().int % 10**9}"
    argv = [sys.executable, "-m", "cumulus_scheduler", "rehearse", "--", "sleep", seconds]
    with subprocess.Popen(argv, cwd=project.folder, env={**os.environ, "TMPDIR": str(project.folder)}) as process:
        until(lambda: sleepers(seconds))
        getattr(process, signal)()

    until(lambda: not sleepers(seconds))


def test_ram_and_written_files_have_a_limit(project):
    with pytest.raises(RehearsalError, match=r"of RAM, above the limit of 200 MiB.*--memory-limit"):
        project.rehearse([sys.executable, "-c", "import time; x = b'x' * 2**29; time.sleep(99)"], memory_limit="200Mi")
    with pytest.raises(RehearsalError, match="kept in RAM"):
        project.rehearse(["sh", "-c", "head -c 300M /dev/zero > large"], memory_limit="200Mi")


def test_without_namespaces_it_is_refused_unless_the_user_allows_it(project, tmp_path, monkeypatch):
    """`unshare` fails like this in a default container."""
    (tmp_path / "unshare").write_text("#!/bin/sh\necho 'unshare failed: Operation not permitted'; exit 1")
    (tmp_path / "unshare").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")

    with pytest.raises(CumulusError, match=r"Operation not permitted.*--unconfined"):
        project.rehearse("touch new.txt")
    assert not (project.folder / "new.txt").exists()
    output_of(project, "touch new.txt", unconfined=True)
    assert (project.folder / "new.txt").exists()


def test_a_cpu_build_of_torch_gets_one_message_with_the_fix(project, tmp_path):
    (tmp_path / "site" / "torch").mkdir(parents=True)
    (tmp_path / "site" / "torch" / "__init__.py").touch()

    with pytest.raises(RehearsalError) as caught:
        project.rehearse([sys.executable, "-c", "import torch"], env={"PYTHONPATH": str(tmp_path / "site")})

    assert str(caught.value).count("\n") == 0
    assert "is not a CUDA build. Install a CUDA build" in str(caught.value)


def test_a_missing_compiler_gets_one_message_with_the_fix_here_and_in_the_doctor(cluster, tmp_path, monkeypatch):
    for program in ("unshare", "setpriv"):
        (tmp_path / program).symlink_to(shutil.which(program))
    monkeypatch.setenv("PATH", str(tmp_path))

    message = cluster.command("rehearse", "--", "true", expect=2).stderr
    (finding,) = [item for item in cluster.json("doctor") if item["subject"] == "rehearsal"]

    assert "cc is missing. Install a C compiler" in message
    assert finding["state"] == "missing"
    assert message.removeprefix("Error: ").strip() in finding["detail"]


def test_a_program_that_does_not_exist_is_named(project):
    assert "pyhton" in output_of(project, "pyhton train.py")


@pytest.mark.parametrize(
    ("command", "options", "message"),
    [
        ("python train.py", {}, "is not a list of words"),
        ([], {}, "is not a list of words"),
        (["a\0b"], {}, "is not plain text"),
        (["true"], {"gpu": "4099"}, "is not in the catalogue"),
        (["true"], {"gpu_count": 0}, "gpu_count 0 is out of range"),
        (["true"], {"steps": 1.5}, "steps 1.5 is out of range"),
        (["true"], {"time_limit": "30"}, "is not a duration"),
        (["true"], {"memory_limit": "8"}, "is only 8 bytes"),
        (["true"], {"cwd": "/no/such/folder"}, "is not a folder"),
        (["true"], {"snapshot": "/no/such/folder/file"}, "cannot be written"),
        (["true"], {"plot": "/tmp/timeline.txt"}, "is not a picture's name"),
    ],
)
def test_bad_input_is_refused_before_anything_runs(home, command, options, message):
    with pytest.raises(InputError, match=message):
        rehearse(command, **options)
    assert not home.root.exists()
