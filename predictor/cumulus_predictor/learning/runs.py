"""Sends the results of a refit or a benchmark to MLflow, the way that a job's go."""

import os
import shutil
import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path

from cumulus.storage.home import Home
from cumulus.storage.run_folder import RunFolder
from cumulus.tracking import outbox
from cumulus.tracking.destination import Destination
from cumulus.tracking.events import EventLog


def record_run(
    name: str, params: Mapping[str, object], metrics: Mapping[str, float], files: Sequence[Path] = ()
) -> None:
    """Returns at once. Another process does the shipping."""
    home = Home.locate().create()
    folder = RunFolder(home.runs / f"{name}-{uuid.uuid4().hex[:12]}")
    folder.artifacts.mkdir(parents=True)
    Destination.from_environment(os.environ, name=f"predictor {name}").save_once(folder)
    log = EventLog(folder)
    log.params(params)
    log.metrics(metrics)
    for file in files:
        shutil.copy(file, folder.artifacts)
        log.artifact(file.name)
    log.status("succeeded", "finished")
    outbox.request(home, folder)
