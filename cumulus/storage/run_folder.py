"""The layout of the folder that one job, or one standalone run, keeps across all its attempts."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class RunFolder:
    """Named after the run's id. These are the parts that code inside a job, and MLflow shipping, touch."""

    path: Path

    @property
    def run_id(self) -> str:
        return self.path.name

    @property
    def artifacts(self) -> Path:
        return self.path / "artifacts"

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def events(self) -> Path:
        return self.path / "events"

    @property
    def logs(self) -> Path:
        return self.path / "logs"

    @property
    def destination(self) -> Path:
        """Which MLflow server and experiment the run goes to."""
        return self.path / "destination.json"

    @property
    def shipped(self) -> Path:
        """How much of the run MLflow has received."""
        return self.path / "shipped.json"

    def attempt(self, number: int) -> Path:
        return self.path / "attempts" / str(number)

    def outcome(self, number: int) -> Path:
        """What the script says of how that attempt ended."""
        return self.attempt(number) / "outcome.json"
