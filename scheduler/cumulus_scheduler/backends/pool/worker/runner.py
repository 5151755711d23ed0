"""One attempt on a worker. HTCondor starts this in a folder that has the job's files, and signals it to evict the job.

The supervisor is a child of its own, since it ends all its descendants and the sender has some too.
"""

import logging
import math
import multiprocessing
import os
import shutil
import sys
import threading
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from cumulus.errors import CumulusError
from cumulus.process.signals import PreemptionFlag
from cumulus.storage.home import Home
from cumulus.tracking.destination import Destination
from cumulus_scheduler.backends.local.reservations import Compute, sign
from cumulus_scheduler.backends.pool import packs
from cumulus_scheduler.backends.pool.condor import Head, write_secret
from cumulus_scheduler.backends.pool.order import ASSIGNMENT, TOLD_TO_LEAVE, Order, assigned_job, evicted_by
from cumulus_scheduler.backends.pool.roles import Role
from cumulus_scheduler.backends.pool.worker.berths import berth_for, usual_berth
from cumulus_scheduler.backends.pool.worker.sender import Sender
from cumulus_scheduler.backends.pool.worker.site import closed_note, guests_home, guests_lock, machine_of, shut_in
from cumulus_scheduler.backends.registry import Settings
from cumulus_scheduler.environments.images import choose_runtime, resolve_mounts
from cumulus_scheduler.jobs.announcement import SIMULATED_TAGS
from cumulus_scheduler.jobs.attempts import AttemptFiles, Exit, Launch
from cumulus_scheduler.jobs.folder import JobFolder
from cumulus_scheduler.jobs.spec import swept_variables
from cumulus_scheduler.supervision.process_tree import adopt_orphans, kill_descendants
from cumulus_scheduler.supervision.supervisor import Supervisor


class Runner:
    def __init__(self, worker: Role, settings: Settings, scratch: Path, folder: JobFolder, condor_id: int) -> None:
        self._worker, self._settings, self._folder = worker, settings, folder
        self._assignment = assignment = packs.read_compressed(scratch / ASSIGNMENT)
        self._order, self._launch = Order(**assignment["order"]), Launch(**assignment["launch"])
        self._files, self._shelf = AttemptFiles(folder, self._launch.attempt), packs.Shelf(scratch)
        self._indexes = {part: self._shelf.index(part) for part in packs.PARTS}
        write_secret(scratch / "tokens" / "token", f"{assignment['token']}\n".encode())
        head = Head(assignment["host"], assignment["port"], scratch / "tokens")
        self._sender = Sender(
            head, self._folder, self._launch.attempt, assignment["secret"], condor_id, dict(self._indexes)
        )

    def run(self) -> None:
        flag = PreemptionFlag()
        flag.install()
        self._folder.path.mkdir(mode=0o700)
        for index in self._indexes.values():
            packs.unpack(index, {}, self._shelf, self._folder.path)
        shutil.rmtree(self._shelf.blobs)
        try:
            self._settle_in()
        except CumulusError as error:
            self._sender.finish(Exit("failed", f"could not start on {self._worker.terms().name}: {error}"))
            return
        adopt_orphans()
        supervisor, over = self._start_supervisor(), threading.Event()
        sending = threading.Thread(target=self._sender.follow, args=[over])
        sending.start()
        while supervisor.is_alive() and not (flag.is_set() or self._sender.is_given_up):
            supervisor.join(0.1)
        if supervisor.is_alive():
            self._files.request_stop(Exit("preempted", self._why_it_leaves()))
        supervisor.join()
        over.set()
        sending.join()
        kill_descendants()
        self._sender.finish(self._files.exit() or Exit("lost", "lost its supervisor, to a kill or a full disk"))

    def _why_it_leaves(self) -> str:
        with suppress(FileNotFoundError):
            if why := closed_note(self._worker).read_text():
                return evicted_by(self._worker.terms().name, why)
        return TOLD_TO_LEAVE

    def _settle_in(self) -> None:
        """Write the job as it is on this machine."""
        job, settings, terms = self._order.job(), self._settings, self._worker.terms()
        if missing := [path for path in self._order.data if not Path(path).exists()]:
            raise CumulusError(f"its data {missing[0]} is not there. Put it at that path on every worker.")
        runtime, image = choose_runtime(job.spec.worker_image, settings.container_runtime)
        job = replace(
            job,
            spec=replace(job.spec, worker_image=image, mounts=resolve_mounts(job.spec.mounts)),
            python=sys.executable,
            simulated=bool(settings.simulated_gpus and job.spec.gpu_count),
            grace_seconds=min(job.grace_seconds, settings.grace_seconds),
            container_runtime=runtime,
            container_options=settings.container_options if runtime else [],
        )
        guests = guests_home(self._worker).create()
        own = {**terms.environment, **({"HOME": str(guests.root)} if terms.is_confined else {})}
        given = self._order.environment | swept_variables(job.sweep_point)
        self._folder.save(job, {**own, **given, "CUMULUS_HOME": str(guests.root)})
        Destination(**self._order.destination).save_once(self._folder)
        events, usual = (
            self._folder.event_log(self._launch.attempt, "worker"),
            usual_berth(settings.job_parent, job.job_id),
        )
        if job.simulated:
            events.tags(SIMULATED_TAGS)
        if self._folder.path.parent != usual:
            events.note(f"{usual} is taken, so paths that the script has saved may not hold in this attempt")

    def _start_supervisor(self) -> multiprocessing.process.BaseProcess:
        shares = dict(zip(self._launch.gpu_ids, self._assignment["vram_bytes"], strict=True))
        machine = machine_of(self._worker, self._settings)
        reservation = machine.reservations.publish(shares, Compute.of(self._folder.job().request))
        process = multiprocessing.get_context("fork").Process(target=self._supervise, args=[reservation])
        process.start()
        os.close(reservation)
        return process

    def _supervise(self, reservation: int) -> None:
        sign(reservation)
        terms, variables = self._worker.terms(), self._folder.environment()
        os.environ.clear()
        os.environ.update(terms.environment, CUMULUS_HOME=variables["CUMULUS_HOME"])
        if terms.is_confined:
            shut_in(self._worker, self._folder.path)
        Supervisor(self._folder, self._launch).run()


def main(worker: Role, scratch: Path, condor_id: int) -> None:
    guests_lock(worker).acquire(math.inf, shared=True)
    settings, job_id = Settings.load(worker.home), assigned_job(scratch / ASSIGNMENT)
    with berth_for(settings.job_parent, job_id) as berth:
        Runner(worker, settings, scratch, JobFolder(berth / job_id), condor_id).run()


if __name__ == "__main__":
    logging.basicConfig(stream=sys.stderr, format="%(asctime)s %(message)s")
    main(Role(Home.locate(), "worker"), Path.cwd(), int(sys.argv[-1]))
