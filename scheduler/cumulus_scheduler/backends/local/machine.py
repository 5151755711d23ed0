"""This machine as placement sees it: its GPUs, and how much of each other people hold."""

import os
import socket
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from cumulus.storage.home import Home
from cumulus.units import GIB
from cumulus.vram.nvml import GpuReading, LeftOutGpu, NoDriverError, Survey, survey_gpus
from cumulus_scheduler.backends.local.options import LocalSettings
from cumulus_scheduler.backends.local.reservations import Reservation, Reservations, shared_folder
from cumulus_scheduler.placement import Gpu, Node, Share
from cumulus_scheduler.placement.records import DESKTOP_BYTES
from cumulus_scheduler.supervision.commands import is_mps_running
from cumulus_scheduler.supervision.process_tree import descendants


@dataclass(frozen=True)
class GpuState:
    id: str
    index: int
    model: str
    memory_bytes: int
    used_bytes: int | None
    foreign_bytes: int
    unreserved_bytes: int
    """The part of that which no Cumulus has reserved."""
    has_outsider: bool
    """Whether a program that no Cumulus started is at work on it."""
    has_stranger: bool
    """The same, but a large desktop does not count, where the driver tells it from a program that computes."""
    is_exclusive: bool


class Machine:
    def __init__(self, home: Home, settings: LocalSettings, simulated_gpus: Sequence[float]) -> None:
        self._settings, self.simulated_gpus = settings, list(simulated_gpus)
        # Pretend GPUs are nobody else's business, unless the settings name a folder to share them through.
        folder = settings.reservations_folder or (home.scheduler if simulated_gpus else shared_folder())
        self.reservations = Reservations(Path(folder), home)
        self.name = socket.gethostname()
        self.cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        self.ram_bytes = psutil.virtual_memory().total
        self.driver_problem: str | None = None
        self.present_ids: set[str] = set()
        """At the last reading, whether allowed or not."""
        self.left_out: list[LeftOutGpu] = []
        """At the last reading, the allowed GPUs that no job can have."""
        self._of_others: list[Reservation] = []

    def gpus(self) -> list[GpuState]:
        survey = self._survey()
        self.present_ids = {reading.uuid for reading in survey.readings}
        self.left_out = [gpu for gpu in survey.left_out if self._is_allowed(gpu)]
        readings = [reading for reading in survey.usable if self._is_allowed(reading)]
        reservations = self.reservations.read()
        self._of_others = [reservation for reservation in reservations if not reservation.is_ours]
        at_work = {pid for reading in readings for pid in reading.process_bytes}
        covered = [(reservation, _pids(reservation, at_work)) for reservation in reservations]
        return [_state(reading, covered, is_real=not self.simulated_gpus) for reading in readings]

    @property
    def has_neighbours(self) -> bool:
        """At the last reading, whether other users' jobs were running or waiting."""
        return bool(self._of_others or self.reservations.wishes())

    def node(self, gpus: Sequence[GpuState], unavailable: Sequence[str] = (), *, shared: bool = False) -> Node:
        """With `shared`, less the compute, the cores and the RAM that other users held at the last reading."""
        held = self._of_others if shared else []
        offered = (
            Gpu(
                *(gpu.id, gpu.model, gpu.memory_bytes, gpu.foreign_bytes, gpu.id not in unavailable, gpu.is_exclusive),
                sum(each.compute.sm_percent for each in held if gpu.id in each.gpu_bytes),
            )
            for gpu in gpus
        )
        cpu_milli, ram_bytes = (
            sum(each.compute.cpu_milli for each in held),
            sum(each.compute.ram_bytes for each in held),
        )
        return Node(self.name, tuple(offered), self.cpus * 1000, self.ram_bytes, cpu_milli, ram_bytes)

    def _is_allowed(self, gpu: GpuReading | LeftOutGpu) -> bool:
        allowed = self._settings.allowed_gpus
        if gpu.uuid is None and not all(name.isdigit() for name in allowed):
            return True  # It may be one of those that are named by UUID.
        return not allowed or str(gpu.index) in allowed or gpu.uuid in allowed

    def _survey(self) -> Survey:
        if self.simulated_gpus:
            readings = [
                GpuReading(f"sim-{index}", index, f"simulated {size:g} GiB", round(size * GIB), 0, {})
                for index, size in enumerate(self.simulated_gpus)
            ]
            return Survey(readings, [])
        try:
            return survey_gpus()
        except NoDriverError as error:
            self.driver_problem = str(error)
            return Survey([], [])


def free_bytes(node: Node, held: Iterable[Share]) -> dict[str, int]:
    """By GPU, what neither other people nor these shares have. Below zero where too much is booked."""
    free = {gpu.id: gpu.memory_bytes - gpu.foreign_bytes for gpu in node.gpus}
    for share in held:
        for gpu_id, size in zip(share.gpu_ids, share.vram_bytes, strict=True):
            free[gpu_id] = free.get(gpu_id, 0) - size
    return free


def is_exclusive(gpu: GpuReading) -> bool:
    """Under MPS the one process that an exclusive GPU admits is the server, through which jobs share it."""
    return gpu.compute_mode == "exclusive" and not is_mps_running(os.environ)


def _pids(reservation: Reservation, among: set[int]) -> set[int]:
    """Its job's processes. Those in a Docker container do not descend from the supervisor, but have its id."""
    if not (reservation.supervisor_pid and among):
        return set()
    pids = {process.pid for process in descendants(reservation.supervisor_pid)}
    for pid in among - pids:
        with suppress(psutil.Error, OSError):
            if psutil.Process(pid).environ().get("CUMULUS_SUPERVISOR") == str(reservation.supervisor_pid):
                pids.add(pid)
    return pids


def _state(reading: GpuReading, covered: list[tuple[Reservation, set[int]]], *, is_real: bool) -> GpuState:
    known = {pid: size for pid, size in reading.process_bytes.items() if size is not None and psutil.pid_exists(pid)}
    # In a container the driver may give the host's ids, or no sizes. Each share is then taken to be in full use.
    is_opaque = len(known) < len(reading.process_bytes) or not reading.process_bytes
    accounted = others = 0
    outsiders = set(known)
    for reservation, pids in covered:
        if (reserved := reservation.gpu_bytes.get(reading.uuid)) is None:
            continue
        used = sum(size for pid, size in known.items() if pid in pids)
        accounted += used or (reserved if is_opaque else 0)
        others += 0 if reservation.is_ours else max(reserved, used)
        outsiders -= pids
    unaccounted = max(0, reading.used_bytes - accounted)
    holders = [reservation for reservation, _ in covered if reading.uuid in reservation.gpu_bytes]
    if is_exclusive(reading) and (holders or reading.process_bytes) and not any(each.is_ours for each in holders):
        others = reading.capacity_bytes  # However little they use, nothing else can start.
    # Unified memory also fills with what our own jobs keep in RAM.
    is_taken = unaccounted >= DESKTOP_BYTES and not reading.is_unified
    return GpuState(
        id=reading.uuid,
        index=reading.index,
        model=reading.name,
        memory_bytes=reading.capacity_bytes,
        used_bytes=reading.used_bytes if is_real else None,
        foreign_bytes=min(reading.capacity_bytes, others + unaccounted),
        unreserved_bytes=min(reading.capacity_bytes, unaccounted),
        has_outsider=bool(outsiders) or is_taken,
        has_stranger=bool(outsiders) or (is_taken and len(known) < len(reading.process_bytes)),
        is_exclusive=is_exclusive(reading),
    )
