"""What the batch script becomes: `python -m ... JOB_FOLDER TOKEN [FAILED_SET_UP_LINE]`.

It runs one attempt with a supervisor on each node, and then puts the job back in the queue if it should go on. Slurm
does not: a job that ends within its grace time, or at its time limit, counts as over.
"""

import itertools
import os
import random
import re
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from cumulus.errors import CumulusError
from cumulus.process.signals import PreemptionFlag
from cumulus.storage.home import Home
from cumulus_scheduler.backends.slurm import endings
from cumulus_scheduler.backends.slurm.commands import OutageError, SlurmError, expand_nodes, is_outage, run
from cumulus_scheduler.backends.slurm.drafts import flags, warning_seconds
from cumulus_scheduler.backends.slurm.ledger import Entry, Ledger
from cumulus_scheduler.backends.slurm.options import SlurmOptions
from cumulus_scheduler.backends.slurm.queue import SlurmJob, own_id, read_job
from cumulus_scheduler.backends.slurm.sbatch import holds, resubmit, unpin, withdraw
from cumulus_scheduler.jobs import lifecycle
from cumulus_scheduler.jobs.attempts import AttemptFiles, Exit
from cumulus_scheduler.jobs.folder import JobFolder
from cumulus_scheduler.jobs.lifecycle import Stop

_NODE_MODULE = "cumulus_scheduler.backends.slurm.node"
_EARLIEST_WARNING_SECONDS = 60
_LONGEST_PAUSE_SECONDS = 30
_OUT_OF_RAM = re.compile(r"oom[-_]kill|Out Of Memory|exceeded memory limit")


class Batch:
    def __init__(self, folder: JobFolder, token: str) -> None:
        self._flag = PreemptionFlag()
        self._flag.install()
        self._ledger, self._job, self._token = Ledger(folder), folder.job(), token
        self._slurm_id, self._restarts = own_id(), int(os.environ.get("SLURM_RESTART_COUNT", "0"))
        self._attempt = 0
        self._is_requeued = False
        # Set-up lines such as `module purge` can take Slurm's commands off the PATH.
        search_path = [*os.get_exec_path(), *os.get_exec_path(self._ledger.plan().environment)]
        os.environ["PATH"] = os.pathsep.join(dict.fromkeys(search_path))

    def run(self) -> int:
        """The Slurm job's exit status."""
        nodes = expand_nodes([os.environ["SLURM_JOB_NODELIST"]])
        nodes.sort(key=lambda name: name != os.environ["SLURMD_NODENAME"])  # Rank 0 is here, where its port is picked.
        entry = self._ledger.change(lambda entry: self._begin(entry, nodes))
        if entry is not None and entry.status == "running":
            self._attempt = entry.attempt
            try:
                self._await_earlier_attempt()
                silence = self._run_nodes(entry)
            except (CumulusError, OSError) as error:
                silence = Exit("failed", f"could not start: {error}")
            entry = self._finish(silence)
        if entry is None:
            return 0
        if entry.status == "pending" and entry.ticket is None:
            resubmit(Home.locate(), [self._ledger])
        if self._is_requeued and (entry.ticket is None or entry.status != "pending"):
            withdraw([self._slurm_id])
        elif self._is_requeued and entry.ticket and entry.ticket.pinned_nodes:
            unpin(self._ledger, self._slurm_id)
        if entry.ended_at:
            resubmit(Home.locate(), self._ledger.followers())
        return int(entry.status == "failed")

    def fail_in_setup(self, line: str) -> int:
        message = f"its set-up line `{line}` failed. {self._ledger.log_tail()}".strip()

        def fail(entry: Entry) -> Entry | None:
            return endings.ended(self._ledger, entry, "failed", message) if self._is_due(entry) else None

        self._ledger.change(fail)
        return 1

    def _is_due(self, entry: Entry) -> bool:
        if entry.ticket is None or entry.ended_at or not holds(entry, self._token, self._slurm_id):
            return False
        return entry.ticket.restarts is None or entry.ticket.restarts < self._restarts

    def _is_current(self, entry: Entry) -> bool:
        """False for a stale copy, whose job has gone on without it."""
        return entry.status == "running" and entry.attempt == self._attempt

    def _begin(self, entry: Entry, nodes: list[str]) -> Entry | None:
        if not self._is_due(entry):
            return None
        if entry.status == "running":
            entry = endings.settled(self._ledger, lifecycle.stopping(entry, "requeued"))
        if entry.status != "pending" or entry.ticket is None:
            return entry
        if entry.is_outdated:
            return replace(entry, ticket=None)
        reason = f"Has {entry.ticket.description}, on {', '.join(nodes)}, as Slurm job {self._slurm_id}."
        self._ledger.folder.event_log(entry.attempt + 1, writer="slurm").status("running", reason)
        self._ledger.folder.event_log(entry.attempt + 1, writer="slurm").tags({"slurm.job_id": self._slurm_id})
        gpus = os.environ.get("SLURM_JOB_GPUS") or os.environ.get("CUDA_VISIBLE_DEVICES", "")
        entry = lifecycle.started(
            entry.with_ticket(slurm_id=self._slurm_id, restarts=self._restarts), reason, time.time()
        )
        return replace(entry, exit=None, nodes=nodes, gpus=gpus.split(",") if gpus and entry.request.gpu_count else [])

    def _await_earlier_attempt(self) -> None:
        """It may still run on a node that Slurm has lost. It has been asked to stop, and shares our folder."""
        deadline = time.monotonic() + self._job.grace_seconds + 5
        for rank in range(self._job.spec.num_nodes):
            earlier = AttemptFiles(self._ledger.folder, self._attempt - 1, rank)
            while earlier.lock.is_held() and time.monotonic() < deadline and not self._flag.wait(0.2):
                pass

    def _run_nodes(self, entry: Entry) -> Exit:
        """Returns what a node that left no record is taken to have ended with."""
        count, log_start = str(len(entry.nodes)), self._ledger.log_size()
        # A supervisor exits with 0 whatever its script did, so srun kills the others only if one has died.
        options: dict[str, str | None] = {"nodes": count, "ntasks": count, "kill-on-bad-exit": "1", "wait": "0"}
        if cpus := os.environ.get("SLURM_CPUS_PER_TASK"):
            options["cpus-per-task"] = cpus  # Some releases do not hand it down from sbatch.
        if entry.ticket and (shards := entry.ticket.shards):
            # Slurm refuses a step that inherits their type, and one that asks in another way than its job did.
            is_per_task = "shard" in os.environ.get("SLURM_TRES_PER_TASK", "")
            options.update({"tres-per-task": f"gres/shard:{shards}"} if is_per_task else {"gres": f"shard:{shards}"})
        own = SlurmOptions.of(self._job)
        options.update(own.extra_srun, export="ALL")
        port = _free_port(own.ports)
        arguments = [str(self._ledger.folder.path), str(self._attempt), str(port)]
        signal.signal(signal.SIGCHLD, lambda *_: None)  # A handled signal ends the flag's wait.
        argv = ["srun", *flags(options), sys.executable, "-m", _NODE_MODULE, *arguments]
        with subprocess.Popen(argv, stdin=subprocess.DEVNULL) as srun:
            while srun.poll() is None and not self._flag.wait(1):
                pass
            if self._flag.is_set():
                # Slurm kills us within seconds, perhaps before the ranks have saved, so this cannot wait for them.
                endings.stop_nodes(endings.node_files(self._ledger, entry))
                if self._consult_slurm() and self._ledger.read().stop in ("time limit", "preempted"):
                    self._requeue()
        words = self._ledger.log_tail(log_start)
        if _OUT_OF_RAM.search(words):
            return endings.OUT_OF_RAM
        has_launched = any(files.launch() for files in endings.node_files(self._ledger, entry))
        if has_launched or self._flag.is_set() or is_outage(words) or srun.returncode - 128 in (9, 15):
            return endings.VANISHED
        return Exit("failed", f"could not start: {words}")

    def _finish(self, silence: Exit) -> Entry | None:
        """Requeues before it settles. If we are killed in between, the next run settles in our place."""
        if self._should_requeue(silence) is not None and not self._consult_slurm() and self._flag.is_set():
            return None  # It may have been cancelled. The next run, or the next command, will know.
        if self._should_requeue(silence):
            self._requeue()

        def settle(entry: Entry) -> Entry | None:
            if not self._is_current(entry):
                return None
            entry = endings.settled(self._ledger, entry, silence)
            return replace(entry, ticket=None) if entry.status == "pending" and not self._is_requeued else entry

        return self._ledger.change(settle)

    def _should_requeue(self, silence: Exit) -> bool | None:
        """False if the job goes on as another Slurm job, and None if it does not go on through us."""
        if not self._is_current(entry := self._ledger.read()):
            return None
        after = endings.conclude(self._ledger, entry, silence).state
        return None if after.ended_at else after.ticket is not None

    def _consult_slurm(self) -> bool:
        """Note why the attempt was stopped, since the signal is the same for every cause. False without an answer.

        It waits out a controller that is down, unless Slurm is about to kill us.
        """
        for tries in itertools.count():
            try:
                job = read_job(self._slurm_id)
                break
            except SlurmError as error:
                print(error, file=sys.stderr)
                pause = min(tries, _LONGEST_PAUSE_SECONDS)
                if not isinstance(error, OutageError) or (tries and self._flag.wait(pause)):
                    return False
        self._is_requeued |= job is not None and job.restarts > self._restarts
        stop = self._cause(job)
        self._ledger.change(lambda entry: lifecycle.stopping(entry, stop) if self._is_current(entry) else None)
        return True

    def _cause(self, job: SlurmJob | None) -> Stop | None:
        if job is None:
            return None
        if job.is_preempted:
            return "preempted"
        if job.restarts > self._restarts:
            return "requeued"
        if job.state == "TIMEOUT" or job.reason == "TimeLimit":
            return "time limit"
        if job.state in ("COMPLETING", "CANCELLED"):
            return "cancelled"
        warned_at = warning_seconds(self._job) + _EARLIEST_WARNING_SECONDS
        return "time limit" if job.seconds_left is not None and job.seconds_left <= warned_at else None

    def _requeue(self) -> None:
        if not self._is_requeued and self._is_current(self._ledger.read()):
            try:
                run("scontrol", "requeue", self._slurm_id)
                self._is_requeued = True
            except SlurmError as error:
                print(error, file=sys.stderr)
                self._consult_slurm()  # It may have been done all the same.


def _free_port(ports: range) -> int:
    """At random, so that jobs which start on one node at the same moment do not pick the same."""
    for port in random.sample(ports, len(ports)):
        with suppress(OSError), socket.socket() as probe:
            probe.bind(("", port))
            return port
    raise CumulusError(f"every port from {ports[0]} to {ports[-1]} is in use. Widen port_range")


def main(folder: str, token: str, failed_line: str | None = None) -> int:
    batch = Batch(JobFolder(Path(folder)), token)
    return batch.run() if failed_line is None else batch.fail_in_setup(failed_line)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
