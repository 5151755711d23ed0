import json
import os
import signal
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from cumulus.runs.standalone.script import Script
from cumulus.storage.checkpoints import CheckpointStore
from cumulus.storage.home import Home
from cumulus.storage.run_folder import RunFolder
from cumulus.tracking.events import read_events, read_profiles

HERE = Path(__file__).parent
sys.path.insert(0, str(HERE))


class Runs:
    """Fits of the toy script. What a run saw is one list, however many attempts it took."""

    def __init__(self, folder, monkeypatch, request):
        self.folder, self._monkeypatch, self._request = folder, monkeypatch, request

    def trace(self, name="run", rank=0):
        path = self.folder / f"{name}.{rank}"
        return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []

    def batches(self, name="run", rank=0):
        return [(line[1], line[2]) for line in self.trace(name, rank) if line[0] == "train"]

    def events(self, kind):
        """Of every standalone run."""
        return [event for folder in self._folders() for event in read_events(folder) if event.kind == kind]

    def profiles(self):
        """From the event logs, which unlike the history also have a stand-in GPU's."""
        return [profile for folder in self._folders() for profile in read_profiles(folder)]

    def _folders(self):
        return [RunFolder(path.parent) for path in Home.locate().runs.glob("*/events")]

    def saved_steps(self):
        return [int(event.fields["message"].split()[2]) for event in self.events("saved")]

    def stores(self):
        return [CheckpointStore(str(path)) for path in sorted(Home.locate().checkpoints.glob("*/*/fit"))]

    def here(self, config, name="run", *, stock=False, **options):
        import toy

        def script():
            self.trainer = toy.fit(config, [] if stock else None)

        return self.execute(script, name, **options)

    def execute(self, script, name="run", *, stop_at=None, arguments=(), **environment):
        """Call `script` in this process, as if that were a new one. Returns the exit status."""
        from lightning_cumulus import launch

        with self._monkeypatch.context() as patch:
            patch.setattr(launch, "_script", Script())
            patch.setattr(launch.atexit, "register", lambda function, *_: function)
            patch.setattr(sys, "argv", [str(HERE / "toy.py"), *arguments])
            patch.chdir(self.folder)
            for variable, value in {"TRACE": self.folder / name, "STOP_AT": stop_at or "", **environment}.items():
                patch.setenv(variable, str(value))
            try:
                script()
            except SystemExit as stopped:
                return stopped.code
        return 0

    def uninterrupted(self, config):
        """What the script sees without Cumulus."""
        assert self.here(config, "stock", stock=True) == 0
        return self.trace("stock")

    def start(self, config, name="run", *, stop_at=None, script=HERE / "toy.py", **environment):
        environment = {"TRACE": self.folder / name, "STOP_AT": stop_at or "", **environment}
        environment["PYTHONPATH"] = f"{HERE}{os.pathsep}{os.environ['PYTHONPATH']}"
        return self._request.getfixturevalue("warm").start(script, json.dumps(config), env=environment)

    def process(self, config, name="run", *, expect=0, **options):
        process = self.start(config, name, **options)
        assert process.wait() == expect, process.output
        return process

    def ranks(self, count, config, name="run", *, expect=0, **options):
        """Ranks started from outside, as torchrun or the scheduler starts them."""
        import socket

        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        shared = {"WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count, "GROUP_RANK": 0, "TORCHELASTIC_RUN_ID": "test"}
        shared |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "GLOO_SOCKET_IFNAME": "lo"}
        processes = [self.start(config, name, RANK=rank, LOCAL_RANK=rank, **shared, **options) for rank in range(count)]
        assert [process.wait() for process in processes] == [expect] * count, [item.output for item in processes]
        return processes[0]


@pytest.fixture
def runs(tmp_path, monkeypatch, request):
    environment = dict(os.environ)
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)}
    yield Runs(tmp_path, monkeypatch, request)
    for name in os.environ.keys() - environment.keys():  # Lightning leaves its seed there.
        with suppress(KeyError):
            del os.environ[name]
    for number, handler in handlers.items():
        signal.signal(number, handler)


def pytest_collection_modifyitems(items):
    for item in items:
        if HERE in item.path.parents:
            item.add_marker(pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning"))
