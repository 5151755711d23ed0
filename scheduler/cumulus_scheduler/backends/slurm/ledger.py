"""What a job's folder holds for Slurm. Login and compute nodes both write it, and either may die at any moment."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from cumulus.errors import CumulusError
from cumulus.storage.files import append_lines, decode_record, encode_record, read_record, write_record
from cumulus.storage.locks import ProcessLock
from cumulus_scheduler.backends.slurm.options import SlurmSettings
from cumulus_scheduler.jobs.attempts import Exit
from cumulus_scheduler.jobs.folder import JobFolder
from cumulus_scheduler.jobs.job import request_from_dict
from cumulus_scheduler.jobs.lifecycle import JobState, Transition

FORMAT_VERSION = 1
_TAIL_BYTES = 600


@dataclass(frozen=True, kw_only=True)
class LoginPlan:
    """What a submission took from the login node, so that any node can submit it again."""

    settings: SlurmSettings
    environment: dict[str, str]
    """The one for sbatch, which has none of the job's `env`."""
    python: str | None = None
    """One that has the job's requirements."""
    image: str | None = None
    """A file that holds its `worker_image`."""


@dataclass(frozen=True, kw_only=True)
class Ticket:
    """One call of sbatch. A Slurm job that does not hold its job's latest ticket runs nothing."""

    token: str
    issued_at: float
    slurm_id: str | None = None
    """None until Slurm is known to have taken it."""
    restarts: int | None = None
    """Slurm's count when it last started an attempt."""
    description: str
    shards: int
    share_bytes: int | None
    is_capped: bool
    largest_gpu_bytes: int
    pinned_nodes: list[str] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class Entry(JobState):
    priority: int
    ticket: Ticket | None
    """None while it waits to be submitted again."""
    is_outdated: bool = False
    """Whether its next attempt needs other terms than the ticket's."""
    exit: Exit | None = None
    """That of `attempt`, once it has ended."""
    nodes: list[str] = field(default_factory=list)
    gpus: list[str] = field(default_factory=list)
    learned: int = 0
    """The attempts whose profiles are in the history."""
    is_shipped: bool = False
    """Whether MLflow's shipper has been told of its end."""

    @property
    def slurm_id(self) -> str | None:
        return self.ticket.slurm_id if self.ticket else None

    def with_ticket(self, **changes: Any) -> "Entry":
        return replace(self, ticket=self.ticket and replace(self.ticket, **changes))


class Ledger:
    """Each change is a line added to one file. Over NFS, a file that was replaced can look old for a minute."""

    def __init__(self, folder: JobFolder) -> None:
        self.folder = folder
        self.path = folder.path / "slurm"
        self.log = self.path / "slurm.log"
        self.common = folder.code.with_name("slurm")
        """The tasks of an array share the first one's."""
        self._journal = self.path / "journal.jsonl"

    def exists(self) -> bool:
        return self._journal.exists()

    def create(self, entry: Entry) -> None:
        self._append(entry)

    def read(self) -> Entry:
        return _entry(self._records()[-1])

    def change(self, change: Callable[[Entry], Entry | None]) -> Entry | None:
        """Apply `change` to the latest entry, with all others shut out. Where it gives None, nothing changes."""
        with ProcessLock(self.path / "journal.lock"):
            before = self.read()
            after = change(before)
            if after is not None and after != before:
                self._append(after)
            return after

    def recorded(self, transition: Transition[Entry]) -> Entry:
        """For use in `change`: writes the job's events, and gives its next entry."""
        return transition.recorded(self.folder.event_log(transition.state.attempt, writer="slurm"))

    def exits(self) -> list[Exit]:
        by_attempt = {record["attempt"]: record["exit"] for record in self._records() if record["exit"]}
        return [Exit(**exit) for exit in by_attempt.values()]

    def add_follower(self, job_id: str) -> None:
        (self.path / "followers").mkdir(exist_ok=True)
        (self.path / "followers" / job_id).touch()

    def followers(self) -> list["Ledger"]:
        """Of the jobs and tasks that come after this one."""
        names = (path.name for path in self.path.glob("followers/*"))
        ledgers = (Ledger(JobFolder(path)) for name in names for path in self.folder.path.parent.glob(f"{name}*"))
        return [ledger for ledger in ledgers if ledger.exists()]

    def save_plan(self, plan: LoginPlan) -> None:
        write_record(self.common / "plan.json", asdict(plan), FORMAT_VERSION)

    def plan(self) -> LoginPlan:
        if (record := read_record(self.common / "plan.json", FORMAT_VERSION)) is None:
            raise CumulusError(f"{self.common / 'plan.json'} is missing. Submit the job again.")
        return LoginPlan(**{**record, "settings": SlurmSettings(**record["settings"])})

    def log_size(self) -> int:
        return self.log.stat().st_size if self.log.exists() else 0

    def log_tail(self, start: int = 0) -> str:
        """The last that Slurm, the set-up lines and our own processes printed, on one line."""
        if not self.log.exists():
            return ""
        with self.log.open("rb") as stream:
            stream.seek(max(start, self.log_size() - _TAIL_BYTES))
            return " ".join(stream.read().decode(errors="replace").split())

    def _append(self, entry: Entry) -> None:
        append_lines(self._journal, encode_record(asdict(entry), FORMAT_VERSION))

    def _records(self) -> list[dict[str, Any]]:
        records = []
        for line in self._journal.read_bytes().splitlines():
            with suppress(ValueError):  # It is being written, or its writer was killed.
                records.append(decode_record(line, FORMAT_VERSION, self._journal))
        if not records:
            raise EmptyLedgerError(f"{self._journal} holds no state. Restore it, or delete the job's folder.")
        return records


class EmptyLedgerError(CumulusError):
    """The job is being submitted at this moment, or its submitter was killed before Slurm heard of it."""


def _entry(record: dict[str, Any]) -> Entry:
    ticket, exit = record["ticket"] and Ticket(**record["ticket"]), record["exit"] and Exit(**record["exit"])
    return Entry(**{**record, "request": request_from_dict(record["request"]), "ticket": ticket, "exit": exit})


def script_path(ledger: Ledger, token: str) -> Path:
    """squeue shows this path, by which a job is found when sbatch gave no answer."""
    return ledger.common / f"batch-{token}.sh"
