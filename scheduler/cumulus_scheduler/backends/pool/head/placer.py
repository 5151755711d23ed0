"""The placer: it reads letters, settles attempts, asks placement what to do, and has HTCondor do it.

HTCondor's master runs it as one of the head's daemons.
"""

import logging
import signal
import sqlite3
import sys
import time
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from cumulus.errors import CumulusError
from cumulus.process.signals import PreemptionFlag
from cumulus.storage.home import Home
from cumulus.storage.locks import ProcessLock
from cumulus_scheduler.backends.local import changes
from cumulus_scheduler.backends.local.queue import Queue
from cumulus_scheduler.backends.pool import post
from cumulus_scheduler.backends.pool.condor import Ad, CondorError, Head
from cumulus_scheduler.backends.pool.head import attempts, machines
from cumulus_scheduler.backends.pool.head.decisions import decide
from cumulus_scheduler.backends.pool.head.letters import KINDS, Letters
from cumulus_scheduler.backends.pool.head.publisher import Publisher
from cumulus_scheduler.backends.pool.head.roll import Roll
from cumulus_scheduler.backends.pool.head.store import Store
from cumulus_scheduler.backends.pool.packs import Shelf, read_compressed
from cumulus_scheduler.backends.pool.roles import PLACER, Role, named
from cumulus_scheduler.backends.registry import Settings
from cumulus_scheduler.jobs.folder import FOLDER_DAMAGE
from cumulus_scheduler.placement import Share, Start, Wait

_ATTRIBUTES = ("ClusterId", "User", "QDate", "CumulusLetter", "StageInFinish", "StageOutFinish", *attempts.ATTRIBUTES)
_NOT_REMOVED = "JobStatus != 3"
_ABANDONED_SECONDS = 24 * 3600
_LOOK_SECONDS, _LONGEST_PAUSE_SECONDS = 0.1, 2.0
_RECEIPTS_KEPT = 500

logger = logging.getLogger("cumulus")


class Placer:
    def __init__(self, head: Role, queue: Queue) -> None:
        terms = head.terms()
        self._head, self._queue, self._store = head, queue, Store(head)
        self._condor = Head(terms.host, terms.port, head.path / "placer-tokens")
        self._machines = machines.Machines(queue)
        self._attempts = attempts.Attempts(head, queue, self._store, self._condor)
        self._letters = Letters(queue, self._store, self._machines, terms.name)
        self._publisher = Publisher(queue, self._store, head.home.history)
        self._settings = Settings.load(head.home)
        self._reasons: dict[str, str] = {}
        self._claims: dict[str, tuple[Share, ...]] = {}
        self._last_start: dict[str | None, float] = {}
        self._members: set[str] = set()
        self._read: set[int] = set()
        self.awaited: list[Path] = []
        """The folders of letters that are still arriving."""
        self._images: dict[str, bool] = {}
        self._workers_read_at, self._is_known = 0.0, False

    def run_pass(self) -> None:
        if not self._is_known:  # HTCondor lets only one who has submitted a job remove those of others.
            self._condor.submit({"hold": "true", "MY.CumulusAttempt": '""'}, folder=self._head.path)
            self._is_known = True
        roll, ads = Roll(self._head), self._condor.jobs(_NOT_REMOVED, _ATTRIBUTES)
        members = roll.current("member")
        if time.monotonic() - self._workers_read_at > 1:
            with suppress(CumulusError):  # `cumulus doctor` tells of a mistake, and the earlier ones hold.
                self._settings = Settings.load(self._head.home)
            self._machines.update(self._condor.machines(machines.ATTRIBUTES), roll.current("worker"))
            self._workers_read_at = time.monotonic()
        letters = sorted((ad for ad in ads if ad.get("CumulusLetter")), key=lambda ad: ad["ClusterId"])
        self._read &= {ad["ClusterId"] for ad in letters}
        self.awaited = [self._store.spooled(ad["ClusterId"]) for ad in letters if not self._read_if_whole(ad, members)]
        ours = [ad for ad in ads if ad["User"] == PLACER]
        done = self._attempts.settle(ours, self._machines, self._settings.pool_lost_seconds)
        done += [ad["ClusterId"] for ad in ads if ad["User"] != PLACER and _has_served(ad)]
        if members.keys() != self._members:  # The jobs of one who has been shut out end.
            strangers = [job.job_id for job in self._queue.reports() if self._store.owner(job.job_id) not in members]
            changes.cancel(self._queue, strangers, self._letters.record_ending)
            self._members = set(members)
        self.place(members)
        with suppress(CondorError):  # Some have left the queue by themselves.
            self._condor.act("condor_rm", done)

    def place(self, members: Collection[str]) -> None:
        queue, workers, owner = self._queue, self._machines.workers, self._store.owner
        changes.follow_up(queue, self._letters.record_ending)
        (waiting, kept_back), running = queue.waiting(), queue.running()
        for job in running:
            worker = workers.get(job.shares[0].node)
            if worker and not job.stopping and (worker.offer.closed or (worker.is_drained and job.preemptible)):
                changes.evict(queue, job.job_id, f"Evicted: {worker.name} {worker.offer.closed or machines.DRAINED}")
        for waiter in waiting:
            waiter.claim = self._claims.get(waiter.job_id, ())
        decisions = decide(
            list(workers.values()),
            running,
            waiting,
            owner=owner,
            has_image=self._has_image,
            last_start=self._last_start,
            past=queue.past_requests() if waiting else (),
        )
        reasons, self._claims = dict.fromkeys(kept_back, changes.ARRAY_IS_FULL), {}
        for decision in decisions:
            if isinstance(decision, Wait):
                reasons[decision.job_id], self._claims[decision.job_id] = decision.reason, decision.claim
            elif isinstance(decision, Start):
                (share,), protection = decision.shares, self._settings.minimum_run_seconds
                self._attempts.start(decision.job_id, share, decision.reason, workers[share.node], protection)
                self._last_start[owner(decision.job_id)] = time.time()
            else:
                changes.evict(queue, decision.job_id, decision.reason)
        self._reasons = changes.explain(queue, reasons, self._reasons)
        self._publisher.publish(members, workers)

    def _has_image(self, job_id: str) -> bool:
        if job_id not in self._images:
            self._images[job_id] = False
            with suppress(*FOLDER_DAMAGE):  # It fails when it starts.
                self._images[job_id] = bool(self._store.order(job_id).jobs[0]["spec"]["worker_image"])
        return self._images[job_id]

    def _read_if_whole(self, ad: Ad, members: Collection[str]) -> bool:
        folder = self._store.spooled(ad["ClusterId"])
        if ad["ClusterId"] not in self._read and ("StageInFinish" in ad or post.has_arrived(folder)):
            self._act_on(Shelf(folder), ad["User"], members)
            self._read.add(ad["ClusterId"])
        return ad["ClusterId"] in self._read

    def _act_on(self, files: Shelf, sender: str, members: Collection[str]) -> None:
        kind, member = named(sender)
        receipts, letter_id, refusal = self._queue.fact("receipts"), "", None
        try:
            letter = read_compressed(files.path / post.LETTER)
            letter_id = str(letter["id"])
            if kind == "jobs":
                self._attempts.receive(member, files, **letter["fields"])
            elif member not in members or any(letter_id == receipt[1] for receipt in receipts):
                return
            elif letter["kind"] in KINDS:
                getattr(self._letters, letter["kind"])(member, files, **letter["fields"])
            else:
                raise CumulusError("The head runs an earlier release of Cumulus, which cannot do this. Upgrade it.")
        except Exception as error:  # Whatever is wrong with one letter must not hold up the others.
            if isinstance(error, OSError | sqlite3.OperationalError) and not isinstance(error, FileNotFoundError):
                raise
            refusal = str(error)
            logger.warning("Refused a letter of %s: %r", sender, error)
        if kind == "member":
            self._queue.set_fact("receipts", [*receipts[-_RECEIPTS_KEPT:], [member, letter_id, refusal]])


def _has_served(ad: Ad) -> bool:
    """Of a letter or a window."""
    mark = "StageInFinish" if ad.get("CumulusLetter") else "StageOutFinish"
    return mark in ad or time.time() - ad["QDate"] > _ABANDONED_SECONDS


def serve(head: Role) -> None:
    logging.basicConfig(stream=sys.stderr, level=logging.INFO, format="%(asctime)s %(message)s")
    stop, journal = PreemptionFlag(), head.path / "spool" / "job_queue.log"
    stop.install()
    with ProcessLock(head.path / "placer.lock"), Queue(Home(head.path)) as queue:
        placer, seen, due = Placer(head, queue), None, 0.0
        while not stop.wait(_LOOK_SECONDS):
            # HTCondor appends to its journal whenever a letter comes or an attempt ends.
            state = journal.exists() and journal.stat().st_mtime_ns, queue.changes
            if state != seen or time.monotonic() >= due or any(map(post.has_arrived, placer.awaited)):
                seen, due = state, time.monotonic() + _LONGEST_PAUSE_SECONDS
                try:
                    placer.run_pass()
                except (CondorError, OSError, sqlite3.OperationalError) as error:
                    logger.error("This pass failed: %s", error)


if __name__ == "__main__":
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # The master passes it on to all when it reads its configuration.
    serve(Role(Home.locate(), "head"))
