"""An array's tasks. A submit writes the first one's folder and lists the others, whose folders follow on demand."""

from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

from cumulus.storage.files import read_record, write_record
from cumulus.storage.home import Home
from cumulus.storage.locks import ProcessLock
from cumulus_scheduler.jobs.announcement import announced_git, write_folder
from cumulus_scheduler.jobs.folder import JobFolder
from cumulus_scheduler.jobs.job import Job
from cumulus_scheduler.jobs.spec import swept_variables

FORMAT_VERSION = 1
_LIST = "tasks.json"
_WRITERS = 32


def list_tasks(first: JobFolder, jobs: Sequence[Job]) -> None:
    """Each by what it does not share with the first."""
    shared = jobs[0].to_record()[0]
    tasks = []
    for record, _ in map(Job.to_record, jobs):
        tasks.append({**_changes(record, shared), "spec": _changes(record["spec"], shared["spec"])})
    write_record(first.path / _LIST, {"tasks": tasks}, FORMAT_VERSION)


def is_unwritten(folder: JobFolder) -> bool:
    return folder.first != folder and not folder.record.exists() and (folder.first.path / _LIST).exists()


def write_task(folder: JobFolder) -> bool:
    """Returns whether the folder was still to be written."""
    if not is_unwritten(folder):
        return False
    first, number = folder.first, int(folder.run_id.partition("_")[2])
    if number >= len(tasks := _listed(first.path / _LIST)):
        return False
    folder.path.mkdir(mode=0o700, exist_ok=True)
    with ProcessLock(folder.path / "layout.lock"):
        if folder.record.exists():
            return False
        shared, own = first.job().to_record()[0], tasks[number]
        job = Job.from_record(**{**shared, **own, "spec": shared["spec"] | own["spec"]})
        write_folder(folder, job, first.environment() | swept_variables(job.sweep_point), announced_git(first))
    return True


def write_tasks(home: Home, job_ids: Iterable[str]) -> None:
    # Nearly all of the time goes into syncing, and a filesystem does many syncs at the price of one.
    with ThreadPoolExecutor(_WRITERS) as writers:
        list(writers.map(write_task, map(partial(JobFolder.of, home), job_ids)))


def _changes(values: dict[str, Any], shared: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value != shared[name]}


@lru_cache(maxsize=8)
def _listed(path: Path) -> list[dict[str, Any]]:
    return list((read_record(path, FORMAT_VERSION) or {}).get("tasks", ()))
