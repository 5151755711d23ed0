"""Asking for a run to be shipped. Each request is a link to the run's folder, which the shipper removes when done."""

import logging
import os
import uuid
from pathlib import Path

from cumulus.process.background import start_detached
from cumulus.storage.home import Home
from cumulus.storage.locks import ProcessLock
from cumulus.storage.run_folder import RunFolder
from cumulus.tracking.mlflow_store import may_open

logger = logging.getLogger("cumulus")


def outbox(home: Home) -> Path:
    return home.shipping / "outbox"


def shipper_lock(home: Home) -> ProcessLock:
    return ProcessLock(home.shipping / "shipper.lock")


def starting_lock(home: Home) -> ProcessLock:
    return ProcessLock(home.shipping / "starting.lock")


def follower_lock(folder: RunFolder) -> ProcessLock:
    """Held while more events may come."""
    return ProcessLock(folder.path / "following.lock")


def request(home: Home, folder: RunFolder, *, start: bool = True) -> None:
    """Have the run's events so far shipped soon. Never waits for MLflow, and never fails."""
    try:
        outbox(home).mkdir(parents=True, exist_ok=True)
        # A name of its own, so that the shipper cannot remove a request made while it served an earlier one.
        (outbox(home) / f"{folder.run_id}.{uuid.uuid4().hex[:8]}").symlink_to(folder.path)
        if start:
            start_shipper(home)
    except OSError as error:
        logger.warning("Cannot ship %s to MLflow (%s). Run `cumulus sync` later.", folder.run_id, error)


def follow(home: Home, folder: RunFolder, *, start: bool = True) -> ProcessLock:
    """Have the run shipped as it goes, until the returned lock is released or this process dies."""
    lock = follower_lock(folder)
    lock.acquire(timeout=1)
    request(home, folder, start=start)
    return lock


def start_shipper(home: Home) -> None:
    if os.environ.get("CUMULUS_AUTO_SYNC") == "0" or not any(outbox(home).glob("*")):
        return
    if not may_open(os.environ.get("MLFLOW_TRACKING_URI")):
        return
    with starting_lock(home):
        if not shipper_lock(home).is_held():
            start_detached("cumulus.tracking.shipper", home=home, log=home.shipping / "shipper.log")
