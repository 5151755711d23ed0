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
DRAINED = "is drained"
_REST_SECONDS = 30

logger = logging.getLogger("cumulus")


@dataclass(frozen=True)
class Worker:
    name: str
    offer: Offer
    heard_at: float
    boot: int | None = None
    """When its HTCondor started, by its own clock. None if it has not been heard since the placer started."""
    is_drained: bool = False
    rests_until: float = 0.0
    """After it has lost an attempt without a word, so that a broken machine does not swallow every job."""

    def silence(self) -> float:
        return time.time() - self.heard_at

    @property
    def closed(self) -> str | None:
        if self.boot is None or self.silence() > SILENT_SECONDS:
            return "is off, or cannot be reached"
        is_resting = time.time() < self.rests_until
        return self.offer.closed or (DRAINED if self.is_drained else "has just lost a job" if is_resting else None)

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
        self.workers = {name: Worker(name, decode_offer(text), time.time()) for name, text in self._stored.items()}

    def rest(self, name: str) -> None:
        self.workers[name] = replace(self.workers[name], rests_until=time.time() + _REST_SECONDS)

    def update(self, ads: Sequence[Ad], invited: Collection[str]) -> None:
        workers, stored = dict(self.workers), dict(self._stored)
        for ad in sorted(ads, key=lambda ad: ad["LastHeardFrom"]):
            kind, name = named(ad.get("AuthenticatedIdentity", ""))
            if kind != "worker" or "CumulusOffer" not in ad:
                continue
            try:
                offer = decode_offer(ad["CumulusOffer"])
                worker = Worker(name, offer, ad["LastHeardFrom"], int(ad["DaemonStartTime"]))
            except (CumulusError, ValueError, TypeError, KeyError) as error:
                logger.warning("Passing over the worker %s: %s", name, error)
                continue
            if name not in stored or _cards(decode_offer(stored[name])) != _cards(offer):
                stored[name] = ad["CumulusOffer"]
            workers[name] = replace(worker, rests_until=workers[name].rests_until) if name in workers else worker
        drained = self._queue.fact("drained")
        self.workers = {
            name: replace(worker, is_drained=name in drained)
            for name, worker in sorted(workers.items())
            if name in invited and not worker.offer.has_left
        }
        if (stored := {name: stored[name] for name in self.workers}) != self._stored:
            self._queue.set_fact("offers", list(stored.items()))
            self._stored = stored


def _cards(offer: Offer) -> list[tuple[str, int | None]]:
    return [(gpu.id, gpu.memory_bytes) for gpu in offer.gpus]
