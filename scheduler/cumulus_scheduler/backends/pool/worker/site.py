"""A worker's machine, as the pool's jobs have it."""

import os
import pwd
from dataclasses import replace
from pathlib import Path

from cumulus.storage.home import Home
from cumulus.storage.locks import ProcessLock
from cumulus_scheduler.backends.local.machine import Machine
from cumulus_scheduler.backends.pool.options import PoolSettings
from cumulus_scheduler.backends.pool.roles import Role


def guests_home(worker: Role) -> Home:
    """The CUMULUS_HOME of the pool's jobs, which holds their environments. The owner's own jobs are strangers to it."""
    return Home(worker.path / "guests")


def machine_of(worker: Role, settings: PoolSettings) -> Machine:
    folder = settings.reservations_folder or (str(worker.home.scheduler) if settings.simulated_gpus else None)
    return Machine(guests_home(worker), replace(settings, reservations_folder=folder), settings.simulated_gpus)


def guests_lock(worker: Role) -> ProcessLock:
    """Every attempt shares it until it has sent its last. HTCondor may keep an attempt's folder for hours after."""
    return ProcessLock(worker.path / "guests.lock")


def has_guests(worker: Role) -> bool:
    is_free = (lock := guests_lock(worker)).acquire()
    lock.release()
    return not is_free


def pause_mark(worker: Role) -> Path:
    return worker.path / "paused"


def leaving_mark(worker: Role) -> Path:
    return worker.path / "leaving"


def closed_note(worker: Role) -> Path:
    """Why it takes no jobs now, or nothing."""
    return worker.path / "closed"


def shut_in(worker: Role, job_folder: Path) -> None:
    """Confine this process to that folder and the guests' home. Its /tmp lies beside the folder, in its berth."""
    from cumulus_scheduler.backends.pool.worker.confinement import confine

    (temporary := job_folder.with_name("tmp")).mkdir(exist_ok=True)
    account = [Path.home(), Path(pwd.getpwuid(os.getuid()).pw_dir)]
    confine(
        [*account, worker.home.root, job_folder.parents[1]], [job_folder, guests_home(worker).create().root], temporary
    )
