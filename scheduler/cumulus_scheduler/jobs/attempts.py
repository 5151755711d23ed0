"""The files through which a backend and a supervisor talk. Either may die at any moment, so nothing else passes."""

import os
import signal
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from typing import Literal

from cumulus.storage.files import read_as, write_record
from cumulus.storage.locks import ProcessLock
from cumulus_scheduler.jobs.folder import JobFolder
from cumulus_scheduler.jobs.job import Job
from cumulus_scheduler.placement.records import Request, Share

FORMAT_VERSION = 1

SIGNALLED_FROM_OUTSIDE = "was signalled from outside, and saved"

ExitKind = Literal["succeeded", "failed", "cancelled", "preempted", "lost", "oom", "over_limit"]


@dataclass(frozen=True, kw_only=True)
class Launch:
    """The terms of one attempt on one node."""

    attempt: int
    gpu_ids: list[str] = field(default_factory=list)
    """UUIDs, or on Slurm what it put in CUDA_VISIBLE_DEVICES."""
    share_bytes: int | None = None
    """The memory that it has on each GPU, whether that is a part or all."""
    is_capped: bool = False
    """Whether it is held to that, because others may be given the rest."""
    seconds_left: float | None = None
    node_rank: int = 0
    num_nodes: int = 1
    master_address: str = "127.0.0.1"
    master_port: int | None = None
    """None picks a free one, which works only on a single node."""


@dataclass(frozen=True)
class Exit:
    """How an attempt ended. "lost" is a death from outside, and "over_limit" one that running again cannot help."""

    kind: ExitKind
    message: str
    exit_code: int | None = None
    seconds: float = 0.0
    share_bytes: int | None = None
    used_bytes: int | None = None


class AttemptFiles:
    def __init__(self, folder: JobFolder, attempt: int, node_rank: int = 0) -> None:
        self.path = folder.attempt(attempt) / f"node-{node_rank}"
        self.lock = ProcessLock(self.path / "supervisor.lock")
        self.supervisor_log = self.path / "supervisor.log"

    def write_launch(self, launch: Launch) -> None:
        write_record(self.path / "launch.json", asdict(launch), FORMAT_VERSION)

    def launch(self) -> Launch | None:
        return read_as(Launch, self.path / "launch.json", FORMAT_VERSION)

    def write_exit(self, exit: Exit) -> None:
        write_record(self.path / "exit.json", asdict(exit), FORMAT_VERSION)

    def exit(self) -> Exit | None:
        return read_as(Exit, self.path / "exit.json", FORMAT_VERSION)

    def announce_supervisor(self) -> None:
        """Only once it handles signals. It then reads `stop_request`, so one made at any moment is seen."""
        (self.path / "supervisor.pid").write_text(str(os.getpid()))

    def supervisor_pid(self) -> int | None:
        with suppress(FileNotFoundError, ValueError):
            pid = int((self.path / "supervisor.pid").read_text())
            return pid if self.lock.is_held() else None
        return None

    def leave_stop_request(self, ending: Exit) -> None:
        """Ask a supervisor on any machine to end its attempt at its next look, and to report `ending` as the cause."""
        if self.stop_request() != ending:
            write_record(self.path / "stop.json", asdict(ending), FORMAT_VERSION)

    def request_stop(self, ending: Exit) -> None:
        """The same for a supervisor on this machine, which is woken."""
        self.leave_stop_request(ending)
        if pid := self.supervisor_pid():
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGTERM)

    def stop_request(self) -> Exit | None:
        return read_as(Exit, self.path / "stop.json", FORMAT_VERSION)


def launch_on(share: Share, request: Request, job: Job, folder: JobFolder, attempt: int) -> Launch:
    """For a job on one node, whose time limit is for all its attempts together."""
    limit = job.spec.time_limit_seconds
    return Launch(
        attempt=attempt,
        gpu_ids=list(share.gpu_ids),
        share_bytes=min(share.vram_bytes, default=None),
        is_capped=request.vram_bytes in share.vram_bytes,
        seconds_left=limit and limit - sum(exit.seconds for exit in read_exits(folder, attempt)),
    )


def read_exits(folder: JobFolder, attempts: int) -> list[Exit]:
    """Those of the first node, for the attempts that have ended."""
    return [exit for number in range(1, attempts + 1) if (exit := AttemptFiles(folder, number).exit())]
