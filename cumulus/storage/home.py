"""The layout of CUMULUS_HOME."""

import os
from dataclasses import dataclass
from pathlib import Path

from cumulus.errors import InputError
from cumulus.storage.files import expand_home


@dataclass(frozen=True)
class Home:
    """The folder that holds all of one user's state. Every path directly under it is named here."""

    root: Path

    @classmethod
    def locate(cls) -> "Home":
        """The home that the environment selects. Nothing is created."""
        return cls(expand_home(os.environ.get("CUMULUS_HOME") or "~/.cumulus").absolute())

    def create(self) -> "Home":
        """Make the folder, private to its owner, unless it exists."""
        try:
            self.root.mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError as error:
            problem = f"cannot be created ({error.strerror})"
            raise InputError("CUMULUS_HOME", str(self.root), problem, "Set it to a folder you can write.") from None
        return self

    @property
    def settings(self) -> Path:
        return self.root / "config.toml"

    @property
    def queue(self) -> Path:
        return self.root / "queue.db"

    @property
    def jobs(self) -> Path:
        """One folder for each submitted job."""
        return self.root / "jobs"

    @property
    def runs(self) -> Path:
        """One folder for each run of a script that was started without the scheduler."""
        return self.root / "runs"

    @property
    def checkpoints(self) -> Path:
        """Checkpoints of those runs, unless the script names another place."""
        return self.root / "checkpoints"

    @property
    def scheduler(self) -> Path:
        """The daemon's lock, state and log."""
        return self.root / "scheduler"

    @property
    def pool(self) -> Path:
        """What this home keeps as the head, a worker or a member of a pool."""
        return self.root / "pool"

    @property
    def gateway(self) -> Path:
        """The service gateway's key, address, lock and log."""
        return self.root / "gateway"

    @property
    def history(self) -> Path:
        return self.root / "history.jsonl"

    @property
    def predictor(self) -> Path:
        """The model refitted on this site's history."""
        return self.root / "predictor"

    @property
    def cache(self) -> Path:
        """What can be deleted at any time and made again."""
        return self.root / "cache"

    @property
    def shipping(self) -> Path:
        """The outbox, lock and log of the process that sends events to MLflow."""
        return self.root / "shipping"

    @property
    def mlflow_database(self) -> Path:
        return self.root / "mlflow.db"

    @property
    def mlflow_artifacts(self) -> Path:
        return self.root / "mlflow-artifacts"
