"""The faults of the chaos benchmark. Each returns whether it found something to strike."""

import json
import os
import random
import shutil
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks.scratch import processes_of
from cumulus.storage.checkpoints import MANIFEST
from cumulus_scheduler.backends.local.control import DaemonControl
from cumulus_scheduler.client import CumulusClient
from cumulus_scheduler.jobs.attempts import AttemptFiles
from cumulus_scheduler.jobs.reports import JobReport

GPUS = 4
_MOST_STRIKES_ON_ONE_JOB = 6
"""After ten deaths in a row a job rightly fails, and its result could then not be checked."""


def settings(without_gpu: int | None = None) -> str:
    allowed = [str(index) for index in range(GPUS) if index != without_gpu]
    return f"simulated_gpus = {[24] * GPUS}\nallowed_gpus = {json.dumps(allowed)}\nminimum_run_seconds = 20\n"


class MlflowServer:
    def __init__(self, folder: Path) -> None:
        with socket.create_server(("127.0.0.1", 0)) as free:
            self._port = free.getsockname()[1]
        self.uri, self._folder = f"http://127.0.0.1:{self._port}", folder
        self._process: subprocess.Popen[bytes] | None = None

    def start(self) -> None:
        if self._process is None:
            environment = {**os.environ, "CUMULUS_HOME": str(self._folder), "MLFLOW_TRACKING_URI": ""}
            argv = [sys.executable, "-m", "cumulus_scheduler", "ui", "--port", str(self._port)]
            quiet = subprocess.DEVNULL
            self._process = subprocess.Popen(argv, env=environment, stdout=quiet, stderr=quiet, start_new_session=True)

    def answers(self) -> bool:
        with suppress(OSError), urllib.request.urlopen(f"{self.uri}/health", timeout=2):
            return True
        return False

    def kill(self) -> None:
        if self._process is not None:
            os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
            self._process = None


class Faults:
    def __init__(self, client: CumulusClient, server: MlflowServer, generator: random.Random) -> None:
        self._client, self._home, self._server, self._random = client, client.home, server, generator
        self._strikes: Counter[str] = Counter()
        self._repairs: dict[Callable[[], object], float] = {}
        self.weights: dict[Callable[[], bool], float] = {
            self.kill_job: 5,
            self.kill_rank: 4,
            self.kill_supervisor: 5,
            self.kill_daemon: 5,
            self.kill_shipper: 1,
            self.kill_in_mid_checkpoint: 4,
            self.damage_checkpoint: 4,
            self.fill_disk: 0.6,
            self.lose_gpu: 0.8,
            self.kill_mlflow: 0.5,
        }

    def repair(self, *, everything: bool = False) -> None:
        for action, due in list(self._repairs.items()):
            if everything or time.monotonic() >= due:
                del self._repairs[action]
                action()

    def kill_job(self) -> bool:
        return any(self._kill(job, self._ranks(job)) for job in self._targets())

    def kill_rank(self) -> bool:
        several = [(job, ranks) for job in self._targets() if len(job.gpus) > 1 and (ranks := self._ranks(job))]
        return any(self._kill(job, [self._random.choice(ranks)]) for job, ranks in several)

    def kill_supervisor(self) -> bool:
        for job in self._targets():
            with suppress(psutil.Error):
                if pid := AttemptFiles(self._client.folder(job.job_id), job.attempt).supervisor_pid():
                    return self._kill(job, [psutil.Process(pid)])
        return False

    def kill_daemon(self) -> bool:
        pid = DaemonControl(self._home).pid()
        return pid is not None and self._kill(None, [psutil.Process(pid)])

    def kill_shipper(self) -> bool:
        with suppress(psutil.Error):
            return self._kill(None, [p for p in processes_of(self._home) if "cumulus.tracking.shipper" in p.cmdline()])
        return False

    def kill_in_mid_checkpoint(self) -> bool:
        """Counts only if the job is found, while frozen, with a checkpoint of this attempt that has no manifest."""
        watched = [(job, self._ranks(job)) for job in self._targets() if self._checkpoints(job)]
        deadline = time.monotonic() + 1
        while watched and time.monotonic() < deadline:
            for job, ranks in watched:
                if self._is_saving(job):
                    _signal(ranks, signal.SIGSTOP)
                    if self._is_saving(job):
                        return self._kill(job, ranks)
                    _signal(ranks, signal.SIGCONT)
        return False

    def damage_checkpoint(self) -> bool:
        """The newest one, of a job that is then killed and so needs it."""
        for job in self._targets():
            ranks = self._ranks(job)
            _signal(ranks, signal.SIGSTOP)
            if committed := [path for path in self._checkpoints(job) if (path / MANIFEST).exists()]:
                with suppress(OSError), self._random.choice(sorted(committed[-1].iterdir())).open("r+b") as file:
                    file.seek(self._random.randrange(max(1, file.seek(0, os.SEEK_END))))
                    file.truncate() if self._random.random() < 0.5 else file.write(b"\xff" * 8)
                return self._kill(job, ranks)
            _signal(ranks, signal.SIGCONT)
        return False

    def fill_disk(self) -> bool:
        """For two seconds, taking back whatever the jobs free."""
        ballast, deadline = self._home.root / "ballast", time.monotonic() + 2
        with ballast.open("wb") as file:
            while time.monotonic() < deadline:
                with suppress(OSError):
                    os.posix_fallocate(file.fileno(), file.seek(0, os.SEEK_END), shutil.disk_usage(ballast).free)
                time.sleep(0.005)
        ballast.unlink()
        return True

    def lose_gpu(self) -> bool:
        """A simulated GPU that is at work vanishes from the daemon's sight for five seconds."""
        busy = [gpu for job in self._targets() for gpu in job.gpus]
        if not busy or self._restore_gpus in self._repairs:
            return False
        self._home.settings.write_text(settings(without_gpu=int(busy[0].removeprefix("sim-"))))
        self._repairs[self._restore_gpus] = time.monotonic() + 5
        return True

    def kill_mlflow(self) -> bool:
        if not self._server.answers():
            return False
        self._server.kill()
        self._repairs[self._server.start] = time.monotonic() + 10
        return True

    def _restore_gpus(self) -> None:
        self._home.settings.write_text(settings())

    def _targets(self) -> list[JobReport]:
        running = [job for job in self._client.list_jobs(ended_since=time.time()) if job.status == "running"]
        self._random.shuffle(running)
        return [job for job in running if self._strikes[job.job_id] < _MOST_STRIKES_ON_ONE_JOB]

    def _ranks(self, job: JobReport) -> list[psutil.Process]:
        return processes_of(self._home, CUMULUS_JOB_ID=job.job_id)

    def _checkpoints(self, job: JobReport) -> list[Path]:
        """Those of its present attempt, oldest first."""
        with suppress(OSError):
            return sorted(self._client.folder(job.job_id).checkpoints.glob(f"*/{job.attempt:04d}-*"))
        return []

    def _is_saving(self, job: JobReport) -> bool:
        return any(not (path / MANIFEST).exists() for path in self._checkpoints(job)[-1:])

    def _kill(self, job: JobReport | None, processes: list[psutil.Process]) -> bool:
        struck = _signal(processes, signal.SIGKILL)
        if job is not None:
            self._strikes[job.job_id] += struck
        return struck


def _signal(processes: list[psutil.Process], number: int) -> bool:
    reached = False
    for process in processes:
        with suppress(psutil.Error):
            process.send_signal(number)
            reached = True
    return reached
