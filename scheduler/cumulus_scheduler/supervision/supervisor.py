"""Runs one attempt on one node: prepares it, starts its ranks, watches them, and leaves nothing behind."""

import os
import shutil
import signal
import subprocess
import time
from dataclasses import replace

from cumulus.errors import CumulusError
from cumulus.process.signals import PreemptionFlag
from cumulus.profiles.profile import Profile
from cumulus.storage.locks import ProcessLock
from cumulus.tracking.destination import Destination
from cumulus.tracking.events import read_profiles
from cumulus_scheduler.jobs.attempts import AttemptFiles, Exit, Launch
from cumulus_scheduler.jobs.folder import JobFolder
from cumulus_scheduler.supervision import verdict
from cumulus_scheduler.supervision.commands import Command, attempt_of, is_mps_running, job_environment, rank_commands
from cumulus_scheduler.supervision.containers import worker_for
from cumulus_scheduler.supervision.disk import Disk
from cumulus_scheduler.supervision.endpoints import ServiceWatch
from cumulus_scheduler.supervision.limits import Limits
from cumulus_scheduler.supervision.log_limit import cut_if_too_long
from cumulus_scheduler.supervision.process_tree import adopt_orphans, kill_descendants, stop_descendants, survivors
from cumulus_scheduler.supervision.relay import Relay
from cumulus_scheduler.supervision.storage_copy import StorageCopy

_CHECK_SECONDS = 0.5
_SECONDS_TO_FOLLOW = 2.0
_TAIL_BYTES = 16_384


class _Ended(Exception):
    """The attempt is over before its script has started."""

    def __init__(self, exit: Exit) -> None:
        self.exit = exit


class Supervisor:
    """It takes over its process: the signals, the environment and all children."""

    def __init__(self, folder: JobFolder, launch: Launch) -> None:
        self._folder, self._launch = folder, launch
        self._files = AttemptFiles(folder, launch.attempt, launch.node_rank)
        self._job = folder.job()
        self._attempt = attempt_of(folder, self._job, launch)
        self._flag = PreemptionFlag()
        self._worker = worker_for(folder, self._job, launch)
        self._limits = Limits(self._job, launch, self._worker.processes)
        self._service = ServiceWatch(self._files, self._job.spec.service_port, self._worker.processes)
        self._disk = Disk(folder.path)
        self._log_starts: dict[int, int] = {}
        self._destination: Destination | None = None

    def run(self) -> Exit | None:
        """Returns None, having run nothing, if the attempt has another supervisor or was given up as lost."""
        self._flag.install()
        signal.signal(signal.SIGCHLD, lambda *_: None)  # A handled signal ends the flag's wait.
        if not self._files.lock.acquire(timeout=1) or self._files.exit() is not None:
            return None
        self._files.announce_supervisor()
        adopt_orphans()
        started = time.monotonic()
        try:
            exit = self._prepare_and_run()
        except _Ended as ended:
            exit = ended.exit
        except (CumulusError, OSError) as error:
            exit = Exit("failed", f"could not start: {error}")
        finally:
            kill_descendants()
        exit = self._disk.explain(exit)
        self._limit_logs()
        self._record_profile(exit)
        exit = replace(
            exit,
            message=self._redact(exit.message),
            seconds=time.monotonic() - started,
            share_bytes=self._launch.share_bytes,
        )
        self._disk.insist(lambda: self._files.write_exit(exit))
        return exit

    def _prepare_and_run(self) -> Exit:
        job, launch = self._job, self._launch
        self._destination = Destination.load(self._folder)
        environment = job_environment(self._folder, job, launch)
        self._lay_out_folders()
        if job.spec.sm_percent and launch.node_rank == 0:
            how = "enforced by MPS" if is_mps_running(environment) else "counted in placement only: MPS is not running"
            self._attempt.events.note(f"sm_percent {job.spec.sm_percent} is {how}")
        with StorageCopy(self._folder, job, launch.attempt, is_active=launch.node_rank == 0), self._worker:
            python = self._install_requirements(environment)
            return self._run(rank_commands(job, launch, python, {**environment, **self._service.claim_port()}))

    def _lay_out_folders(self) -> None:
        folder = self._folder
        folder.logs.mkdir(exist_ok=True)
        folder.artifacts.mkdir(exist_ok=True)
        with ProcessLock(folder.path / "layout.lock"):
            if not folder.work.exists():
                partial = folder.work.with_suffix(".partial")
                shutil.rmtree(partial, ignore_errors=True)
                shutil.copytree(folder.code, partial, symlinks=True)
                partial.rename(folder.work)

    def _install_requirements(self, environment: dict[str, str]) -> str:
        """The Python to run the script with. Installing is a child process, so that it can be stopped like one."""
        job = self._job
        if not job.spec.requirements:
            return self._worker.python
        result = self._files.path / "python.txt"
        argv = self._worker.installer(job.spec.requirements, result)
        rank = self._launch.node_rank * job.spec.ranks_per_node
        exit = self._run([Command(argv, environment, rank)], is_script=False)
        if exit.kind == "failed":
            words = verdict.installers_words(self._output(rank))
            raise _Ended(replace(exit, message=f"its requirements could not be installed: {words}"))
        if exit.kind != "succeeded":
            raise _Ended(exit)
        return result.read_text().strip()

    def _run(self, commands: list[Command], *, is_script: bool = True) -> Exit:
        """Start these side by side, and return when all have ended. Once one fails, the others are stopped."""
        if cause := self._stop_request():
            return cause
        processes = {command.rank: self._start(command, is_script) for command in commands}
        deadline = next_check = relay = None
        while True:
            polled = {rank: process.poll() for rank, process in processes.items()}
            codes = {rank: self._worker.status(code) for rank, code in polled.items() if code is not None}
            if cause is None:
                cause = self._stop_request() or self._failure(codes)
            if len(codes) == len(processes):
                return self._conclude(list(codes.values()), cause, deadline)
            now = time.monotonic()
            if cause is None and now >= (next_check or 0) and is_script:
                # The first reading waits too: the script has only just been started, and needs the CPU more.
                cause = self._limits.breach() if next_check else None
                next_check = now + _CHECK_SECONDS
                self._service.look()
                self._limit_logs()
            if cause is not None and deadline is None:
                deadline = now + self._job.grace_seconds
                relay = self._signal(list(processes.values()), is_script)
            if relay is not None and relay.is_over():
                relay = None
            if deadline is not None and now >= deadline:
                for process in processes.values():
                    process.kill()
            if not self._flag.is_set() and relay is None:
                self._flag.wait(_CHECK_SECONDS)
            else:
                time.sleep(0.02)

    def _limit_logs(self) -> None:
        is_disk_full = self._disk.look()
        for rank in self._log_starts:
            if message := cut_if_too_long(self._folder.log(rank), is_disk_full=is_disk_full):
                self._log_starts[rank] = 0
                self._attempt.events.note(message)

    def _signal(self, processes: "list[subprocess.Popen[bytes]]", is_script: bool) -> Relay | None:
        running = [process.pid for process in processes if process.returncode is None]
        if is_script and self._job.spec.command and (pids := self._worker.first_processes(running)):
            return Relay(pids)
        for process in processes:
            process.terminate()
        return None

    def _conclude(self, codes: list[int], cause: Exit | None, deadline: float | None) -> Exit:
        is_command = bool(self._job.spec.command)
        if cause is not None and (-signal.SIGTERM in codes or is_command) and self._attempt.outcome() != "preempted":
            # What has ended may be a launcher or a shell, whose workers are still to save.
            stop_descendants(deadline or time.monotonic() + self._job.grace_seconds * is_command)
        left = survivors(_SECONDS_TO_FOLLOW) if is_command and cause is None else []
        kill_descendants()
        outcome = self._attempt.outcome()
        if left and outcome != "preempted":
            return Exit("succeeded", f"finished, and what it left running was ended: {', '.join(left)}", 0)
        # That one of its programs has completed does not mean that a command has.
        return verdict.judge(codes, None if is_command and outcome == "completed" else outcome, cause)

    def _start(self, command: Command, is_script: bool) -> "subprocess.Popen[bytes]":
        folder = self._folder.work / self._job.start_folder if is_script else self._files.path
        command = self._worker.wrap(command, folder)
        # Straight to a file: through a pipe of ours, the script would die of our death, or stall while we are busy.
        with self._folder.log(command.rank).open("ab") as log:
            if self._launch.attempt > 1 and command.rank not in self._log_starts:
                log.write(f"\n--- attempt {self._launch.attempt} ---\n".encode())
                log.flush()
            self._log_starts[command.rank] = log.tell()
            return subprocess.Popen(
                command.argv,
                env=command.environment,
                cwd=folder,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,  # A script that signals its own process group must not hit us.
            )

    def _stop_request(self) -> Exit | None:
        signalled = self._flag.is_set()
        return self._files.stop_request() or (Exit("preempted", "was told to stop") if signalled else None)

    def _failure(self, codes: dict[int, int]) -> Exit | None:
        failed = {rank: code for rank, code in codes.items() if code}
        if not failed:
            return None
        output = "\n".join(self._output(rank) for rank in reversed(failed))
        return verdict.judge_failure(list(failed.values()), self._attempt.outcome(), output)

    def _output(self, rank: int) -> str:
        """The end of what that rank's latest command printed. Secrets go now: once it is cut, they cannot be found."""
        with self._folder.log(rank).open("rb") as log:
            log.seek(max(self._log_starts[rank], log.seek(0, os.SEEK_END) - _TAIL_BYTES))
            return self._redact(log.read().decode(errors="replace")).strip()

    def _redact(self, text: str) -> str:
        return self._destination.redact(text) if self._destination else text

    def _record_profile(self, exit: Exit) -> None:
        """The driver's figure, for a job that is not PyTorch or that we stopped for its memory."""
        if (gpu := self._limits.fullest_gpu) is None:
            return
        if exit.kind != "oom" and any(
            profile.attempt == self._launch.attempt for profile in read_profiles(self._folder)
        ):
            return
        profile = Profile(
            gpu_name=gpu.name,
            gpu_total_bytes=gpu.capacity_bytes,
            device_bytes=self._limits.peak_vram_bytes,
            oom=exit.kind == "oom",
            limit_bytes=self._attempt.vram_limit_bytes,
            complete=exit.kind == "succeeded",
            fingerprint=self._job.fingerprint,
            run_id=self._job.job_id,
            attempt=self._launch.attempt,
        )
        self._attempt.events.profile(profile)
