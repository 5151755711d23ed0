"""What the settings can say about the scheduler on one machine."""

from dataclasses import dataclass

from cumulus_scheduler.jobs.settings import SharedSettings
from cumulus_scheduler.options import option


@dataclass(frozen=True, kw_only=True)
class LocalSettings(SharedSettings):
    allowed_gpus: list[str] = option([], "The GPUs that jobs may use, by nvidia-smi's index or by UUID. Empty is all.")
    minimum_run_seconds: float = option(300.0, "Seconds that an evicted job may run once it is back.", ge=0)
    yield_to_owner: bool = option(False, "Whether to evict jobs from a GPU as soon as another program uses it.")
    owner_idle_seconds: float = option(60.0, "Seconds that the GPU must then be left alone before jobs return.", ge=0)
    reservations_folder: str | None = option(None, "A folder that all users can write, where shares are published.")


DAEMON_SETTINGS = tuple(LocalSettings.__annotations__)
"""These hold for all jobs, as the daemon has them."""
