"""The workers, from their ads. One that has fallen silent is remembered, since it may only be switched off."""

import logging
import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from cumulus.errors import CumulusError
from cumulus_scheduler.backends.local.queue import Queue
from cumulus_scheduler.backends.pool.condor import Ad
from cumulus_scheduler.backends.pool.offer import SILENT_SECONDS, Offer, decode_offer
from cumulus_scheduler.backends.pool.roles import named
from cumulus_scheduler.jobs.reports import NodeReport
from cumulus_scheduler.placement.records import Running

ATTRIBUTES = ("AuthenticatedIdentity", "LastHeardFrom", "DaemonStartTime", "CumulusOffer")
_DRAINED = "is drained"

logger = logging.getLogger("cumulus")


@dataclass(frozen=True)
class Workstation:
    name: str
    offer: Offer
    heard_at: float
    boot: int | None = None
    """When its HTCondor started, by its own clock. None if it has not been heard since the placer started."""
    is_drained: bool = False
    rest: tuple[float, str] = (0.0, "")
    """Until when it gets no jobs, whatever it offers, and why."""

    def silence(self) -> float:
        return time.time() - self.heard_at

    @property
    def closed(self) -> str | None:
        if self.boot is None or self.silence() > SILENT_SECONDS:
            return "is off, or cannot be reached"
        resting = self.rest[1] if time.time() < self.rest[0] else None
        return self.offer.closed or (_DRAINED if self.is_drained else resting)

    def objection(self, job: Running) -> str | None:
        """Why a job that it has must leave."""
        if set(job.shares[0].gpu_ids) - {gpu.id for gpu in self.offer.gpus} and self.boot is not None:
            return "no longer lends that GPU"
        return self.offer.closed or (_DRAINED if self.is_drained and job.preemptible else None)

    def report(self, running: Sequence[Running] = ()) -> NodeReport:
        """`running` are the jobs that it has."""
        offer, gpus, closed = self.offer, [], self.closed
        for gpu in offer.gpus:
            shares = {
                job.job_id: size
                for job in running
                for gpu_id, size in zip(job.shares[0].gpu_ids, job.shares[0].vram_bytes, strict=True)
                if gpu_id == gpu.id
            }
            unavailable = closed and closed.removeprefix("is ")
            gpus.append(
                replace(gpu, reserved_bytes=sum(shares.values()), job_ids=list(shares), unavailable=unavailable)
            )
        return NodeReport(
            name=self.name,
            cpus=offer.cpus,
            ram_bytes=offer.ram_bytes,
            gpus=gpus,
            simulated=offer.simulated,
            left_out=offer.left_out,
        )


class Machines:
    def __init__(self, queue: Queue) -> None:
        self._queue, self._stored = queue, dict(queue.fact("offers"))
        self.workers = {
            name: Workstation(name, replace(decode_offer(text), closed=None), time.time())
            for name, text in self._stored.items()
        }
        self.without_images: frozenset[str] = frozenset()
        self._updated_at = self._listening_since = time.time()

    def has_listened(self, seconds: float) -> bool:
        """A worker is not to blame for a time in which the head was asleep or busy, or its collector down."""
        return time.time() - self._updated_at <= SILENT_SECONDS and time.time() - self._listening_since >= seconds

    def rest(self, name: str, seconds: float, why: str) -> None:
        self.workers[name] = replace(self.workers[name], rest=(time.time() + seconds, why))

    def update(self, ads: Sequence[Ad], invited: Collection[str]) -> None:
        workers, stored = dict(self.workers), dict(self._stored)
        if time.time() - self._updated_at > SILENT_SECONDS:
            self._listening_since = time.time()
        self._updated_at = time.time()
        for ad in ads:
            kind, name = named(ad.get("AuthenticatedIdentity", ""))
            if kind != "worker" or "CumulusOffer" not in ad:
                continue
            try:
                offer = decode_offer(ad["CumulusOffer"])
                worker = Workstation(name, offer, min(time.time(), ad["LastHeardFrom"]), int(ad["DaemonStartTime"]))
            except (CumulusError, ValueError, TypeError, KeyError) as error:
                logger.warning("Passing over the worker %s: %s", name, error)
                continue
            if (earlier := workers.get(name)) and earlier.boot is not None and earlier.heard_at > worker.heard_at:
                continue  # The ad of its last address lingers.
            if name not in stored or _cards(decode_offer(stored[name])) != _cards(offer):
                stored[name] = ad["CumulusOffer"]
            workers[name] = replace(worker, rest=earlier.rest) if earlier else worker
        drained = self._queue.fact("drained")
        self.workers = {
            name: replace(worker, is_drained=name in drained)
            for name, worker in sorted(workers.items())
            if name in invited and not worker.offer.has_left
        }
        self.without_images = frozenset(name for name, worker in self.workers.items() if not worker.offer.runs_images)
        if (stored := {name: stored[name] for name in self.workers}) != self._stored:
            self._queue.set_fact("offers", list(stored.items()))
            self._stored = stored


def _cards(offer: Offer) -> list[tuple[str, int | None]]:
    return [(gpu.id, gpu.memory_bytes) for gpu in offer.gpus]
