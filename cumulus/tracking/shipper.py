"""The background process that serves the outbox."""

import logging
import os
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from cumulus.storage.home import Home
from cumulus.storage.locks import ProcessLock
from cumulus.storage.run_folder import RunFolder
from cumulus.tracking import mlflow_store
from cumulus.tracking.destination import ACCESS_PREFIXES, Destination
from cumulus.tracking.ending import record_kill
from cumulus.tracking.outbox import follower_lock, outbox, shipper_lock, starting_lock
from cumulus.tracking.progress import has_news

_PASS_SECONDS = 2.0
_LONGEST_PAUSE_SECONDS = 120.0
_TRIES_FOR_AN_ENDED_RUN = 8

logger = logging.getLogger("cumulus")


def ship(home: Home, folder: RunFolder) -> bool:
    """Send what MLflow lacks of this run. Returns whether there was anything."""
    if (destination := Destination.load(folder)) is None:
        return False
    with ProcessLock(folder.path / "shipping.lock"):
        if not has_news(folder):
            return False
        record_kill(folder)
        mlflow_store.configure()
        from cumulus.tracking.shipment import Shipment

        with _only_access_of(destination):
            Shipment(mlflow_store.open_client(home, destination.uri), home, folder, destination).send()
    return True


@contextmanager
def _only_access_of(destination: Destination) -> Iterator[None]:
    """MLflow takes credentials from the environment only, and one server must not be sent another's."""
    ours = {name: os.environ.pop(name) for name in list(os.environ) if name.startswith(ACCESS_PREFIXES)}
    os.environ.update(destination.access)
    try:
        yield
    finally:
        for name in destination.access:
            del os.environ[name]
        os.environ.update(ours)


class _Shipper:
    def __init__(self, home: Home) -> None:
        self._home = home
        self._failures: dict[Path, int] = defaultdict(int)
        self._next_try: dict[Path, float] = defaultdict(float)

    def run(self) -> None:
        lock = shipper_lock(self._home)
        if not lock.acquire(timeout=1):
            return
        while outbox(self._home).exists():
            for path, requests in self._requests().items():
                if time.monotonic() >= self._next_try[path]:
                    self._serve(RunFolder(path), requests)
            time.sleep(_PASS_SECONDS)
            # Under this lock nobody can be deciding that a shipper is running and will see their request.
            with starting_lock(self._home):
                if not self._requests():
                    lock.release()
                    return

    def _requests(self) -> dict[Path, list[Path]]:
        """By run. Those that we have given up on stay in the outbox for the next shipper."""
        found = defaultdict(list)
        for request in sorted(outbox(self._home).glob("*")):
            found[request.readlink()].append(request)
        return {path: links for path, links in found.items() if self._failures[path] < _TRIES_FOR_AN_ENDED_RUN}

    def _serve(self, folder: RunFolder, requests: list[Path]) -> None:
        # Asked first: if the run ends while we ship, its last events need one more pass.
        is_live = follower_lock(folder).is_held()
        try:
            if (destination := Destination.load(folder)) and not mlflow_store.may_open(destination.uri):
                self._failures[folder.path] = _TRIES_FOR_AN_ENDED_RUN
                return
            ship(self._home, folder)
        except Exception as error:  # MLflow and its stores raise many kinds, and none may stop the other runs.
            failures = self._failures[folder.path] + 1
            self._failures[folder.path] = min(failures, _TRIES_FOR_AN_ENDED_RUN - 2) if is_live else failures
            self._next_try[folder.path] = time.monotonic() + min(2**failures, _LONGEST_PAUSE_SECONDS)
            logger.warning("Could not ship %s: %s", folder.run_id, error)
            return
        self._failures[folder.path] = 0
        for request in requests[1:] if is_live else requests:
            request.unlink(missing_ok=True)


if __name__ == "__main__":
    logging.basicConfig(stream=sys.stderr, format="%(asctime)s %(message)s")
    os.nice(10)
    _Shipper(Home.locate()).run()
