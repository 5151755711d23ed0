import json
import re
import socket
from pathlib import Path

import pytest

from cumulus.storage.home import Home
from cumulus.storage.run_folder import RunFolder
from cumulus.tracking.events import read_events

SCRIPTS = Path(__file__).with_name("scripts")


class Toy:
    """Runs of one script in `scripts`. What a run saw is one list for each rank, however many attempts it took."""

    def __init__(self, name, warm):
        self.script, self._warm = SCRIPTS / name, warm

    def run(self, config, name="run", *, expect=0, **environment):
        """Returns the output of the first rank. `config["ranks"]` are started from outside, as torchrun does."""
        environment["TRACE"] = self._warm.folder / name
        ranks = [{}]
        if (count := config.get("ranks", 1)) > 1:
            with socket.create_server(("127.0.0.1", 0)) as probe:
                environment |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": probe.getsockname()[1]}
            environment |= {"WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count, "GROUP_RANK": 0, "TORCHELASTIC_RUN_ID": "a"}
            environment |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
            ranks = [{"RANK": rank, "LOCAL_RANK": rank} for rank in range(count)]
        argument = json.dumps({**config, "ranks": None}, sort_keys=True)
        started = [self._warm.start(self.script, argument, env=environment | rank) for rank in ranks]
        assert [rank.wait(240) for rank in started] == [expect] * count, "\n".join(rank.output for rank in started)
        return started[0].output

    def trace(self, name="run"):
        paths = sorted(self._warm.folder.glob(f"{name}.[0-9]"))
        return [list(map(json.loads, path.read_text().splitlines())) for path in paths]

    def places(self, name="run"):
        return [line[0] for line in self.trace(name)[0]]

    def stock(self, config, **environment):
        """What the script sees without Cumulus."""
        self.run(config, "stock", STOCK=1, **environment)
        return self.trace("stock")

    def check_exact(self, config, stops, **environment):
        """It is stopped at each of these places, and sees what it does undisturbed."""
        expected = self.stock(config, **environment)
        outputs = [self.run(config, expect=75, STOP_AT=place, **environment) for place in stops]
        outputs.append(self.run(config, **environment))
        for seen, lines in zip(self.trace(), expected, strict=True):
            assert seen == lines
        assert not re.findall(".*(?:not exact|Traceback).*", "".join(outputs))
        return outputs

    def events(self, kind):
        """Of every standalone run."""
        folders = [RunFolder(path.parent) for path in Home.locate().runs.glob("*/events")]
        return [event.fields for folder in folders for event in read_events(folder) if event.kind == kind]


@pytest.fixture
def trainer(warm):
    return Toy("trainer_toy.py", warm)


@pytest.fixture
def loop(warm):
    return Toy("loop_toy.py", warm)


@pytest.fixture
def habits(warm):
    return Toy("habits.py", warm)
