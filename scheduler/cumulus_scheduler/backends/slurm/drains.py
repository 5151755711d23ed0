"""The nodes that this user keeps their own jobs off. Draining a node for everyone is the admin's business."""

from collections.abc import Set
from pathlib import Path

from cumulus.storage.files import read_record, write_record
from cumulus.storage.home import Home
from cumulus.storage.locks import ProcessLock

FORMAT_VERSION = 1


def login_folder(home: Home) -> Path:
    """Only login nodes write here."""
    return home.scheduler / "slurm"


def drained_nodes(home: Home) -> set[str]:
    record = read_record(login_folder(home) / "drained.json", FORMAT_VERSION)
    return set(record["nodes"]) if record else set()


def set_drained(home: Home, nodes: Set[str], drained: bool) -> None:
    with ProcessLock(login_folder(home.create()) / "drained.lock"):
        before = drained_nodes(home)
        after = before | set(nodes) if drained else before - set(nodes)
        write_record(login_folder(home) / "drained.json", {"nodes": sorted(after)}, FORMAT_VERSION)
