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
from cumulus_scheduler.backends.pool.configuration import journal
from cumulus_scheduler.backends.pool.head import attempts, machines
from cumulus_scheduler.backends.pool.head.decisions import decide
from cumulus_scheduler.backends.pool.head.letters import KINDS, Letters
from cumulus_scheduler.backends.pool.head.publisher import Publisher
from cumulus_scheduler.backends.pool.head.roll import Roll
from cumulus_scheduler.backends.pool.head.store import Store
from cumulus_scheduler.backends.pool.order import evicted_by
from cumulus_scheduler.backends.pool.packs import Shelf, read_compressed
from cumulus_scheduler.backends.pool.roles import PLACER, Role, named
from cumulus_scheduler.backends.registry import Settings
from cumulus_scheduler.jobs.folder import FOLDER_DAMAGE
from cumulus_scheduler.jobs.spare import is_lack_of_room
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
        self._head, self._queue, self.store = head, queue, Store(head)
        self._condor = Head(terms.host, terms.port, head.path / "placer-tokens")
        self.machines = machines.Machines(queue)
        self._attempts = attempts.PinnedAttempts(head, queue, self.store, self._condor)
        self._letters = Letters(queue, self.store, self.machines, terms.name)
        self._publisher = Publisher(queue, self.store, head.home.history)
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
            self.machines.update(self._condor.machines(machines.ATTRIBUTES), roll.current("worker"))
            self._workers_read_at = time.monotonic()
        if members.keys() != self._members:  # The jobs of one who has been shut out end.
            strangers = [job.job_id for job in self._queue.reports() if self.store.owner(job.job_id) not in members]
            changes.cancel(self._queue, strangers, self._letters.record_ending)
            self._attempts.give_up(strangers)
            self._members = set(members)
        is_all_read = self._read_letters([ad for ad in ads if ad.get("CumulusLetter")], members)
        done = [ad["ClusterId"] for ad in ads if ad["User"] != PLACER and self._has_served(ad)]
        if is_all_read:  # Or an attempt that has sent its results would seem lost.
            ours = [ad for ad in ads if ad["User"] == PLACER]
            done += self._attempts.settle(ours, self.machines, self._settings.pool_lost_seconds)
        self.place(members)
        with suppress(CondorError):  # Some have left the queue by themselves.
            self._condor.act("condor_rm", done)

    def place(self, members: Collection[str]) -> None:
        queue, workers, owner = self._queue, self.machines.workers, self.store.owner
        changes.follow_up(queue, self._letters.record_ending)
        (waiting, kept_back), running = queue.waiting(), queue.running()
        for job in running:
            worker = workers.get(job.shares[0].node)
            if worker and not job.stopping and (why := worker.objection(job)):
                changes.evict(queue, job.job_id, evicted_by(worker.name, why))
        for waiter in waiting:
            waiter.claim = self._claims.get(waiter.job_id, ())
        decisions = decide(
            list(workers.values()),
            running,
            waiting,
            owner=owner,
            barred=self._barred,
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

    def _barred(self, job_id: str) -> frozenset[str]:
        """The workers that cannot run it."""
        group = job_id.partition("_")[0]
        if group not in self._images:
            self._images[group] = False
            with suppress(*FOLDER_DAMAGE):  # It fails when it starts.
                self._images[group] = bool(self.store.order(job_id).job().spec.worker_image)
        unfit = self._attempts.unfit.get(group, frozenset())
        return unfit | self.machines.without_images if self._images[group] else unfit

    def _read_letters(self, ads: list[Ad], members: Collection[str]) -> bool:
        """Returns False if one must wait for room on the disk. Its sender's later ones then wait too."""
        self._read &= {ad["ClusterId"] for ad in ads}
        self.awaited, held_up = [], set()
        for ad in sorted(ads, key=lambda ad: ad["ClusterId"]):
            number, folder = ad["ClusterId"], self.store.spooled(ad["ClusterId"])
            if number in self._read or ad["User"] in held_up:
                continue
            if not ("StageInFinish" in ad or post.has_arrived(folder)):
                self.awaited.append(folder)
            elif self._act_on(Shelf(folder), ad["User"], members):
                self._read.add(number)
            else:
                held_up.add(ad["User"])
        return not held_up

    def _has_served(self, ad: Ad) -> bool:
        """Of a letter or a window. One that is still open after a day has been abandoned."""
        if "StageInFinish" in ad and ad.get("CumulusLetter"):
            return ad["ClusterId"] in self._read
        is_young = isinstance(ad.get("QDate"), int) and abs(time.time() - ad["QDate"]) < _ABANDONED_SECONDS
        return "StageOutFinish" in ad or not is_young

    def _act_on(self, files: Shelf, sender: str, members: Collection[str]) -> bool:
        kind, member = named(sender)
        receipts, letter_id, refusal = self._queue.fact("receipts"), "", None
        try:
            letter = read_compressed(files.path / post.LETTER)
            letter_id = str(letter["id"])
            if kind == "jobs":
                self._attempts.receive(member, files, **letter["fields"])
            elif member not in members or any(letter_id == receipt[1] for receipt in receipts):
                return True
            elif letter["kind"] in KINDS:
                getattr(self._letters, letter["kind"])(member, files, **letter["fields"])
            else:
                raise CumulusError("The head runs an earlier release of Cumulus, which cannot do this. Upgrade it.")
        except Exception as error:  # Whatever is wrong with one letter must not hold up the others.
            logger.warning("Could not act on a letter of %s: %r", sender, error)
            if kind == "jobs" and is_lack_of_room(error):
                return False
            refusal = str(error) if isinstance(error, CumulusError) else f"The pool's head could not do it: {error}"
        if kind == "member":
            self._queue.set_fact("receipts", [*receipts[-_RECEIPTS_KEPT:], [member, letter_id, refusal]])
        return True


def serve(head: Role) -> None:
    logging.basicConfig(stream=sys.stderr, level=logging.INFO, format="%(asctime)s %(message)s")
    stop, changing = PreemptionFlag(), journal(head)
    stop.install()
    with ProcessLock(head.path / "placer.lock"), Queue(Home(head.path)) as queue:
        placer, seen, due = Placer(head, queue), None, 0.0
        while not stop.wait(_LOOK_SECONDS):
            state = changing.exists() and changing.stat().st_mtime_ns, queue.changes
            if state != seen or time.monotonic() >= due or any(map(post.has_arrived, placer.awaited)):
                seen, due = state, time.monotonic() + _LONGEST_PAUSE_SECONDS
                try:
                    placer.run_pass()
                except (CondorError, OSError, sqlite3.OperationalError) as error:
                    logger.error("This pass failed: %s", error)


if __name__ == "__main__":
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # The master passes it on to all when it reads its configuration.
    serve(Role(Home.locate(), "head"))
