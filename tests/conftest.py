import ctypes
import gc
import os
import shutil
import signal
from pathlib import Path

import pytest

from warm import QUICK_START, Warm

ROOT = Path(__file__).parents[1]

# A shell starts background commands with Ctrl-C ignored, and the scripts that we interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
os.environ["OMP_NUM_THREADS"] = "1"
# Child processes must find the source tree even where it is not installed, as under `make gpu-check`.
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [str(ROOT), str(ROOT / "predictor"), str(ROOT / "scheduler"), os.environ.get("PYTHONPATH")])
)

SYSTEM_FIXTURES = {"site", "login", "login_with_accounting", "small_pool", "image_root", "image", "tab"}


def pytest_itemcollected(item):
    # A parameter called `fixture` names one that the test asks for as it runs.
    named = item.callspec.params.get("fixture") if hasattr(item, "callspec") else None
    if SYSTEM_FIXTURES.intersection([*item.fixturenames, named]):
        item.add_marker("system")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """What the tests' modules import stays to the end, so the garbage collector need never walk it."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs an NVIDIA GPU")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    from gpu import ON_STAND_IN

    # A real machine may lack a GPU, or a second one. The stand-in lacks nothing.
    may_skip = item.get_closest_marker("cuda") and not ON_STAND_IN
    if os.environ.get("FAIL_ON_SKIP") and report.skipped and not may_skip:
        report.outcome, report.longrepr = "failed", f"Skipped, which FAIL_ON_SKIP forbids: {report.longrepr}"
    return report


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """Every test gets its own CUMULUS_HOME, and none of the developer's settings."""
    from cumulus.storage.home import Home

    for name in list(os.environ):
        if name.startswith(("CUMULUS_", "INSIDE_CUMULUS", "MLFLOW_TRACKING_", "MLFLOW_EXPERIMENT_")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("CUMULUS_HOME", str(tmp_path / "home"))
    # Starting MLflow costs seconds, so only the tests that look at it turn shipping on.
    monkeypatch.setenv("CUMULUS_AUTO_SYNC", "0")
    return Home.locate()


@pytest.fixture(autouse=True)
def quick_processes(request, monkeypatch):
    """Not where GPU memory is measured, which depends on when garbage is collected."""
    if not any(map(request.node.get_closest_marker, ("cuda", "cuda_build"))):
        monkeypatch.setenv("PYTHONPATH", f"{os.environ['PYTHONPATH']}{os.pathsep}{QUICK_START}")


@pytest.fixture(autouse=True)
def cuda_python(request, monkeypatch):
    """For a test that is marked `cuda_build`, it is the `python` on PATH."""
    if not request.node.get_closest_marker("cuda_build"):
        return None
    if not os.environ.get("CUDA_PYTHON"):
        pytest.skip("needs CUDA_PYTHON, a Python with PyTorch's CUDA build; `make test-cuda` makes one")
    python = Path(os.environ["CUDA_PYTHON"]).absolute()
    monkeypatch.setenv("PATH", f"{python.parent}{os.pathsep}{os.environ['PATH']}")
    return python


@pytest.fixture
def two_gpus():
    import torch

    if torch.cuda.device_count() < 2:
        pytest.skip("needs two NVIDIA GPUs")


@pytest.fixture
def listed_processes():
    import torch

    from cumulus.vram.nvml import read_gpus

    torch.empty(1, device="cuda")
    if not any(gpu.process_bytes.get(os.getpid()) for gpu in read_gpus()):
        pytest.skip("needs a driver that tells each process's memory, which in a container it may not")


@pytest.fixture
def warm(tmp_path):
    """Starts scripts without the seconds that importing torch and Lightning takes, and ends them after the test."""
    scripts = Warm(tmp_path)
    yield scripts
    scripts.close()


@pytest.fixture
def bucket(monkeypatch):
    from moto.server import ThreadedMotoServer
    from s3fs import S3FileSystem

    server = ThreadedMotoServer("127.0.0.1", port=0, verbose=False)
    server.start()
    monkeypatch.delenv("AWS_PROFILE", raising=False)
    monkeypatch.delenv("AWS_ENDPOINT_URL_S3", raising=False)
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.get_host_and_port()[1]}")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "test")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "test")
    monkeypatch.setenv("AWS_DEFAULT_REGION", "us-east-1")
    S3FileSystem.clear_instance_cache()
    S3FileSystem().mkdir("models")
    yield "s3://models"
    S3FileSystem().rm("models", recursive=True)
    S3FileSystem.clear_instance_cache()
    server.stop()


@pytest.fixture
def cluster(home, tmp_path):
    from cluster import Cluster

    scheduler = Cluster(home, tmp_path / "project")
    yield scheduler
    scheduler.close()


@pytest.fixture(scope="session")
def nvml_library(tmp_path_factory):
    from nvidia_driver import build_library

    return build_library(tmp_path_factory.mktemp("nvml"))


@pytest.fixture
def driver(nvml_library, tmp_path, monkeypatch):
    import pynvml

    from nvidia_driver import Driver

    hardware = Driver(tmp_path / "gpus.txt")
    for name, value in hardware.environment(nvml_library).items():
        monkeypatch.setenv(name, value)
    # This process read LD_LIBRARY_PATH when it started.
    monkeypatch.setattr(pynvml, "nvmlLib", ctypes.CDLL(nvml_library))
    monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer_cache", {})
    yield hardware
    hardware.close()


@pytest.fixture
def wheel(tmp_path, monkeypatch):
    """Builds wheels in a folder that is pip's only source."""
    from wheels import build_wheel

    folder = tmp_path / "wheels"
    folder.mkdir()
    monkeypatch.setenv("PIP_CONFIG_FILE", "/dev/null")
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(folder))
    monkeypatch.delenv("PIP_CONSTRAINT", raising=False)
    return lambda *arguments, **options: build_wheel(folder, *arguments, **options)


@pytest.fixture(scope="session")
def image_root(tmp_path_factory):
    """A folder that Apptainer runs as it is, and that Podman can import."""
    from image_root import build_root

    return build_root(tmp_path_factory.mktemp("root"))


@pytest.fixture
def tab():
    """In a browser that reaches only loopback."""
    from playwright.sync_api import sync_playwright

    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs Chromium: apt-get install chromium")
    loopback_only = ["--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium, args=loopback_only).new_page()
        page.set_default_timeout(120_000)
        page.route("**/assistant/**", lambda route: route.abort())  # MLflow would look for language models there.
        yield page


@pytest.fixture(scope="session")
def site():
    from site_under_test import Site

    with Site.started() as started:
        yield started


@pytest.fixture
def login(site, home, tmp_path, monkeypatch):
    from login_node import logged_in

    with logged_in(site, home, tmp_path, monkeypatch) as node:
        yield node
        site.clear()


@pytest.fixture(scope="session")
def small_pool(tmp_path_factory):
    from small_pool import SmallPool

    with SmallPool.started(tmp_path_factory.mktemp("pool")) as pool:
        yield pool


@pytest.fixture
def member(small_pool, home, tmp_path):
    with small_pool.member(home, tmp_path / "project") as user:
        yield user


@pytest.fixture
def login_with_accounting(home, tmp_path, monkeypatch):
    from login_node import logged_in
    from site_under_test import Site

    with Site.started(accounting=True) as site, logged_in(site, home, tmp_path, monkeypatch) as node:
        yield node
