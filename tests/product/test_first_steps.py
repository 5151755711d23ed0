"""What a newcomer does first: install Cumulus, run the demo, and look at its runs in a browser."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import urllib.request
import venv
from contextlib import suppress
from pathlib import Path

import pytest
from playwright.sync_api import expect

from cumulus.storage.home import Home
from mlflow_runs import prepare_database, runs
from waiting import until
from warm import QUICK_START

pytestmark = pytest.mark.xdist_group("first steps")


def install(wheel, lender):
    """`cumulus` in an environment of its own, and the variables to run it with.

    It borrows the dependencies of the Python `lender` through a path file, which leaves the checkout's install behind.
    """
    folder = wheel.parent
    venv.create(folder / "venv")
    (packages,) = folder.glob("venv/lib/*/site-packages")
    inherited = {
        k: v for k, v in os.environ.items() if k != "PYTHONPATH" and not k.startswith(("CUMULUS", "MLFLOW_TR"))
    }
    install = ["--python", folder / "venv/bin/python", "install", "--no-deps", "--no-index", wheel]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True, capture_output=True, env=inherited)
    borrowed = subprocess.check_output([lender, "-c", "import site; print(*site.getsitepackages(), sep='\\n')"])
    (packages / "dependencies.pth").write_bytes(borrowed)
    own = {"CUMULUS_HOME": str(folder / "home"), "CUMULUS_SIMULATED_GPUS": "24", "CUMULUS_AUTO_SYNC": "0"}
    return folder / "venv/bin/cumulus", {**inherited, **own}


def run_demo(program, environment):
    prepare_database(Home(Path(environment["CUMULUS_HOME"])))
    result = subprocess.run([program, "demo", "--json"], env=environment, cwd="/", capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


@pytest.fixture(scope="module")
def installed(tmp_path_factory, pytestconfig):
    """From a wheel that was built from the source archive."""
    folder = tmp_path_factory.mktemp("install")
    build = [sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, pytestconfig.rootpath]
    subprocess.run(build, check=True, capture_output=True)
    program, environment = install(*folder.glob("*.whl"), sys.executable)
    return program, {**environment, "PYTHONPATH": QUICK_START}


@pytest.fixture(scope="module")
def demo(installed):
    return run_demo(*installed)


@pytest.fixture
def runs_page(installed, demo):
    program, environment = installed
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    argv = [program, "ui", "--port", str(port)]
    with subprocess.Popen(argv, env=environment, stdout=subprocess.PIPE, text=True, start_new_session=True) as server:

        def answers():
            with suppress(OSError):
                return urllib.request.urlopen(f"http://127.0.0.1:{port}/health").read()

        try:
            until(answers, "MLflow's UI", timeout=200)
            yield server.stdout.readline().split()[-1]
        finally:
            os.killpg(server.pid, signal.SIGKILL)


def test_the_wheel_holds_all_four_packages(installed):
    program, environment = installed
    code = (
        "import importlib.util as u\n"
        "for name in 'cumulus cumulus_predictor cumulus_scheduler lightning_cumulus'.split():"
        " print(u.find_spec(name).origin)"
    )

    origins = subprocess.check_output([program.with_name("python"), "-c", code], env=environment, cwd="/", text=True)

    assert [Path(origin).is_relative_to(program.parents[1]) for origin in origins.split()] == [True] * 4


@pytest.mark.cuda_build
@pytest.mark.skipif("CUDA_PYTHON" not in os.environ, reason="needs PyTorch's CUDA build: make test-cuda")
def test_the_wheel_holds_the_stand_in_gpu(installed):
    program, environment = installed
    command = [os.environ["CUDA_PYTHON"], "-c", "import torch; torch.empty(2**28, device='cuda')"]

    answer = subprocess.check_output([program, "rehearse", "--json", "--", *command], env=environment, cwd="/")

    assert json.loads(answer)["allocated_bytes"] == 2**30


@pytest.mark.cuda_build
def test_from_a_git_url_the_demo_sizes_its_job_by_a_rehearsal(tmp_path, pytestconfig, cuda_python):
    url = f"git+{pytestconfig.rootpath.as_uri()}"
    build = ["wheel", "--no-deps", "--no-build-isolation", "--wheel-dir", tmp_path, url]
    subprocess.run([sys.executable, "-m", "pip", *build], check=True, capture_output=True)

    demo = run_demo(*install(*tmp_path.glob("*.whl"), cuda_python))

    (digits,) = [job for job in demo["jobs"] if job["name"] == "digits"]
    assert demo["predicted"]["method"] == "rehearsal"
    assert demo["predicted"]["lines"][0]["file"].endswith("digits.py")
    assert (digits["vram_bytes"], digits["evictions"]) == (demo["predicted"]["required_bytes"], 1)
    assert demo["is_exact"]


def test_the_demo_evicts_and_resumes_its_lightning_job_and_claims_no_measurement(installed, demo):
    jobs = {job["name"]: job for job in demo["jobs"]}
    assert {job["status"] for job in jobs.values()} == {"succeeded"}
    assert [jobs[name]["evictions"] for name in ("neighbour", "digits", "urgent")] == [0, 1, 0]
    assert jobs["digits"]["vram_bytes"] == demo["predicted"]["required_bytes"]
    assert any(moment["message"].startswith("resumed at epoch") for moment in demo["timeline"])
    assert demo["is_exact"]
    assert (demo["simulated"], demo["measured"]) == (True, None)

    client, found = runs(Home(Path(installed[1]["CUMULUS_HOME"])))
    (digits,) = [run for run in found if run.info.run_name == "digits"]
    steps = [point.step for point in client.get_metric_history(digits.info.run_id, "val_accuracy")]
    assert len(steps) == len(set(steps)) == 20
    assert digits.data.metrics["val_accuracy"] > 0.9


def test_a_browser_shows_the_runs_with_their_story_memory_curves_and_logs(runs_page, tab):
    expect.set_options(timeout=120_000)
    tab.set_viewport_size({"width": 1600, "height": 1400})
    tab.goto(runs_page)

    expect(tab.get_by_role("link", name="urgent")).to_be_visible()
    tab.get_by_role("link", name="digits", exact=True).click()
    for text in ("Finished", "preempted  Evicted at priority 3", "resumed at epoch"):
        expect(tab.get_by_text(text).first).to_be_visible()
    expect(tab.get_by_text(re.compile(r"predicted +[\d.]+ GiB.*\s+measured +- +- +-"))).to_be_visible()
    expect(tab.get_by_text("cumulus.attempts: 2")).to_be_in_viewport()
    tab.get_by_role("tab", name="Model metrics").click()
    expect(tab.get_by_role("heading", name="val_accuracy")).to_be_visible()
    tab.get_by_role("tab", name="Artifacts").click()
    tab.get_by_text("logs", exact=True).first.click()
    tab.get_by_text("rank-0.log").first.click()
    expect(tab.get_by_text("Validation accuracy").first).to_be_visible()
