"""Shipping many runs now, and waiting for it: for `cumulus sync`, and before their folders are deleted."""

import json
import subprocess
import sys
from collections import Counter
from collections.abc import Iterable
from contextlib import redirect_stdout
from pathlib import Path

from cumulus.errors import CumulusError, hide_passwords
from cumulus.process.background import outside_job
from cumulus.storage.home import Home
from cumulus.storage.run_folder import RunFolder
from cumulus.tracking.destination import Destination
from cumulus.tracking.mlflow_store import is_served
from cumulus.tracking.progress import has_news
from cumulus.tracking.shipper import ship

_FAILURES_IN_A_ROW = 5
"""A server that does not answer costs each run a timeout, so after this many its other runs are not tried."""


def ship_all(home: Home, folders: Iterable[RunFolder]) -> tuple[list[str], dict[str, str]]:
    """The ids of the runs that were brought up to date, and of those that could not be, each with the reason."""
    shipped, failed = [], {}
    failures: Counter[str] = Counter()
    for folder in filter(_may_lack_something, folders):
        server = None
        try:
            destination = Destination.load(folder)
            server = destination.uri if destination and is_served(destination.uri or "") else None
            if server and failures[server] >= _FAILURES_IN_A_ROW:
                raise CumulusError(f"Its server failed {_FAILURES_IN_A_ROW} times in a row.")
            if ship(home, folder):
                shipped.append(folder.run_id)
            failures[server or ""] = 0
        except Exception as error:  # MLflow and its stores raise many kinds, and none may stop the other runs.
            failed[folder.run_id] = hide_passwords(str(error))
            failures[server or ""] += 1
    return shipped, failed


def ship_apart(home: Home, folders: Iterable[RunFolder]) -> dict[str, str]:
    """The failures of `ship_all` in another process: it changes MLflow's variables, and the caller's are the user's."""
    if not (paths := [str(folder.path) for folder in folders if _may_lack_something(folder)]):
        return {}
    result = subprocess.run(
        [sys.executable, "-m", __name__],
        input=json.dumps(paths).encode(),
        stdout=subprocess.PIPE,
        cwd=home.root,
        env={**outside_job(), "CUMULUS_HOME": str(home.root)},
    )
    if result.returncode:
        raise CumulusError(f"Shipping to MLflow ended with status {result.returncode}. Try `cumulus sync`.")
    return dict(json.loads(result.stdout))


def _may_lack_something(folder: RunFolder) -> bool:
    try:
        return has_news(folder)
    except (CumulusError, OSError):
        return True  # Shipping then meets the same, and reports it.


if __name__ == "__main__":
    with redirect_stdout(sys.stderr):
        _, problems = ship_all(Home.locate(), [RunFolder(Path(path)) for path in json.load(sys.stdin)])
    print(json.dumps(problems))
