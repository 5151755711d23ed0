"""Watching a worker's GPUs and its owner. HTCondor reads what this prints, and evicts the jobs when it says so."""

import threading
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from cumulus.errors import CumulusError
from cumulus.storage.home import Home
from cumulus.units import MIB
from cumulus_scheduler.backends.local.machine import GpuState
from cumulus_scheduler.backends.pool.offer import Offer
from cumulus_scheduler.backends.pool.roles import Role
from cumulus_scheduler.backends.pool.worker.berths import clear_abandoned
from cumulus_scheduler.backends.pool.worker.owner import OwnerWatch
from cumulus_scheduler.backends.pool.worker.site import closed_note, has_guests, leaving_mark, machine_of
from cumulus_scheduler.backends.registry import Settings
from cumulus_scheduler.environments.images import NoRuntimeError, find_runtime
from cumulus_scheduler.jobs.reports import GpuReport

_LOOK_SECONDS, _TIDY_SECONDS = 0.5, 3.0
_FRESH_SECONDS = 60
"""If this process hangs for longer, as on a broken driver, HTCondor takes the machine to be closed."""
_STEP_BYTES = 256 * MIB


def watch(worker: Role) -> None:
    settings, owner, said = Settings.load(worker.home), OwnerWatch(worker), None
    runs_images = not worker.terms().is_confined and _has_runtime(settings)
    threading.Thread(target=_tidy, args=[settings.job_parent], daemon=True).start()
    while True:
        problem = None
        try:
            settings = Settings.load(worker.home)
        except CumulusError as error:  # The owner may have been about to limit the GPUs or the hours.
            problem = f"has a mistake in its settings: {str(error).rstrip('.')}"
        machine = machine_of(worker, settings)
        gpus = machine.gpus()
        offer = Offer(
            cpus=machine.cpus,
            ram_bytes=machine.ram_bytes,
            gpus=list(map(_report, gpus)),
            simulated=bool(machine.simulated_gpus),
            left_out=[*map(str, machine.left_out), *filter(None, [machine.driver_problem])],
            runs_images=runs_images,
            closed=problem or owner.objection(settings, machine, gpus),
        )
        if leaving_mark(worker).exists():
            offer = replace(
                offer,
                closed="is leaving the pool",
                has_left=bool(leaving_mark(worker).read_text()) and not has_guests(worker),
            )
        if said != (said := (offer, int(time.time()) // 20 * 20 + _FRESH_SECONDS)):
            with suppress(OSError):  # On a full disk the jobs must leave all the same.
                closed_note(worker).write_text(offer.closed or "")
            lines = [f"CumulusIsOpen = {not offer.closed}", f"CumulusFreshUntil = {said[1]}"]
            print(*lines, f'CumulusOffer = "{offer.encode()}"', "- update:true", sep="\n", flush=True)
        time.sleep(_LOOK_SECONDS)


def _tidy(parent: Path) -> None:
    """Apart, since deleting a large folder must not put off noticing the owner."""
    while True:
        clear_abandoned(parent)
        time.sleep(_TIDY_SECONDS)


def _has_runtime(settings: Settings) -> bool:
    with suppress(NoRuntimeError):
        return bool(find_runtime(settings.container_runtime))
    return False


def _report(gpu: GpuState) -> GpuReport:
    """In steps, so that the head is not told of every flicker."""
    return GpuReport(
        id=gpu.id,
        index=gpu.index,
        model=gpu.model,
        memory_bytes=gpu.memory_bytes,
        foreign_bytes=min(gpu.memory_bytes, -(-gpu.foreign_bytes // (_STEP_BYTES // 4)) * (_STEP_BYTES // 4)),
        used_bytes=gpu.used_bytes and gpu.used_bytes // _STEP_BYTES * _STEP_BYTES,
        is_exclusive=gpu.is_exclusive,
    )


if __name__ == "__main__":
    watch(Role(Home.locate(), "worker"))
