"""One execution of a run, from its start until it finishes, fails or is preempted."""

import os
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from cumulus.storage.files import read_record, write_record
from cumulus.storage.run_folder import RunFolder
from cumulus.tracking.events import EventLog

if TYPE_CHECKING:
    from cumulus.storage.checkpoints import CheckpointStore

FORMAT_VERSION = 1
PREEMPTED_EXIT_CODE = 75
DEFAULT_GRACE_SECONDS = 30.0

Outcome = Literal["completed", "preempted", "oom"]


@dataclass(frozen=True, kw_only=True)
class Attempt:
    """Where an attempt keeps things, and the terms that it runs on."""

    folder: RunFolder
    number: int
    checkpoint_url: str
    grace_seconds: float = DEFAULT_GRACE_SECONDS
    """The time from the signal to SIGKILL."""
    vram_limit_bytes: int | None = None
    """Its share of each GPU, if it does not have them to itself."""
    promised_reserved_bytes: int | None = None
    """What PyTorch's allocator was predicted to reserve, if the share covers that prediction."""
    fingerprint: str | None = None

    @classmethod
    def from_environment(cls) -> "Attempt | None":
        """The attempt that this process belongs to, or None outside a scheduled job."""
        if "CUMULUS_JOB_FOLDER" not in os.environ:
            return None
        return cls(
            folder=RunFolder(Path(os.environ["CUMULUS_JOB_FOLDER"])),
            number=int(os.environ["CUMULUS_ATTEMPT"]),
            checkpoint_url=os.environ["CUMULUS_CHECKPOINTS"],
            grace_seconds=float(os.environ["CUMULUS_GRACE_SECONDS"]),
            vram_limit_bytes=int(os.environ["CUMULUS_VRAM_LIMIT_BYTES"] or 0) or None,
            # A job's image may have a later release than the scheduler that started it.
            promised_reserved_bytes=int(os.environ.get("CUMULUS_PROMISED_RESERVED_BYTES") or 0) or None,
            fingerprint=os.environ["CUMULUS_FINGERPRINT"] or None,
        )

    def to_environment(self) -> dict[str, str]:
        return {
            "INSIDE_CUMULUS_JOB": "1",
            "CUMULUS_JOB_ID": self.run_id,
            "CUMULUS_JOB_FOLDER": str(self.folder.path),
            "CUMULUS_ATTEMPT": str(self.number),
            "CUMULUS_ARTIFACTS": str(self.folder.artifacts),
            "CUMULUS_CHECKPOINTS": self.checkpoint_url,
            "CUMULUS_GRACE_SECONDS": str(self.grace_seconds),
            "CUMULUS_VRAM_LIMIT_BYTES": str(self.vram_limit_bytes or ""),
            "CUMULUS_PROMISED_RESERVED_BYTES": str(self.promised_reserved_bytes or ""),
            "CUMULUS_FINGERPRINT": self.fingerprint or "",
        }

    @property
    def run_id(self) -> str:
        return self.folder.run_id

    @cached_property
    def events(self) -> EventLog:
        return EventLog(self.folder, attempt=self.number)

    @property
    def stop_request(self) -> Path:
        """Exists once any rank has been signalled."""
        return self.folder.attempt(self.number) / "stop-requested"

    def with_checkpoints_under(self, url: "str | os.PathLike[str]") -> "Attempt":
        """For a script that names its own checkpoint folder, which other jobs may name too."""
        return replace(self, checkpoint_url=f"{os.fspath(url).rstrip('/')}/{self.run_id}")

    def checkpoints(self, name: str, *, keep: int = 2) -> "CheckpointStore":
        """The store of one training loop. A script with several loops gives each its own `name`."""
        # Every Python process of a job loads this module, and most never need fsspec.
        from cumulus.storage.checkpoints import CheckpointStore

        return CheckpointStore(f"{self.checkpoint_url}/{name}", attempt=self.number, keep=keep)

    def record_outcome(self, outcome: Outcome) -> None:
        """An exit status cannot say this: Lightning exits 0 on SIGTERM, and torchrun turns 75 into 1."""
        write_record(self.folder.outcome(self.number), {"outcome": outcome}, FORMAT_VERSION)

    def clear_outcome(self) -> None:
        """More work begins, so what an earlier loop of this script completed is no longer the end."""
        if self.outcome() == "completed":
            self.folder.outcome(self.number).unlink(missing_ok=True)

    def outcome(self) -> Outcome | None:
        record = read_record(self.folder.outcome(self.number), FORMAT_VERSION)
        return None if record is None else record["outcome"]
