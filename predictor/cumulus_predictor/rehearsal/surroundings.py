"""What a rehearsed command finds around it: trackers that are off, and caches that it may add to."""

import os
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from cumulus.process.background import outside_job
from cumulus_predictor.rehearsal.request import RehearsalRequest

# Without a network, trackers would wait or fail. With one, these are all that keeps them quiet.
_QUIET = {
    "WANDB_MODE": "disabled",
    "SWANLAB_MODE": "disabled",
    "COMET_START_ONLINE": "0",
    "COMET_MODE": "offline",
    "NEPTUNE_MODE": "offline",
    "CLEARML_OFFLINE_MODE": "1",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_ALLOW_FILE_STORE": "true",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_XET": "1",  # Its storage lies outside the Hub.
    "AWS_EC2_METADATA_DISABLED": "true",
    "CUMULUS_AUTO_SYNC": "0",
    "PYTHONUNBUFFERED": "1",
}
# Those of a run, a job or an allocation that we are started from.
_NOT_INHERITED = ("MLFLOW_RUN_ID", "MLFLOW_EXPERIMENT_ID", "SLURM_", "TORCHELASTIC_", "LOCAL_RANK", "STAND_IN_")


def variables(request: RehearsalRequest, home: Path) -> dict[str, str]:
    """`home` takes the place of CUMULUS_HOME, so that the command neither resumes a real run nor passes for one."""
    inherited = {name: value for name, value in outside_job().items() if not name.startswith(_NOT_INHERITED)}
    given = {**inherited, **request.env}
    direct = ",".join(filter(None, [given.get("no_proxy") or given.get("NO_PROXY"), "127.0.0.1"]))
    return {
        "OMP_NUM_THREADS": "1",  # The CPU's kernels get only small tensors, for which threads would just spin.
        **given,
        **_QUIET,
        "no_proxy": direct,
        "NO_PROXY": direct,
        "PWD": str(request.working_folder),
        "CUMULUS_HOME": str(home),
        **dict.fromkeys(("MLFLOW_TRACKING_URI", "STAND_IN_MLFLOW_URI"), (home / "mlruns").as_uri()),
        **({"STAND_IN_STEPS": str(request.steps)} if request.steps else {}),
        **({"STAND_IN_SNAPSHOT": "1"} if request.snapshot is not None else {}),
    }


def hub_endpoint(environment: Mapping[str, str]) -> str:
    return environment.get("HF_ENDPOINT") or "https://huggingface.co"


def download_caches(environment: Mapping[str, str], working_folder: Path) -> list[Path]:
    """Not the cache of `datasets`: a real run would take up what a `map` had computed with the stand-in's garbage."""

    def named(*names: str, otherwise: Path) -> Path:
        text = next(filter(None, map(environment.get, names)), None)
        return working_folder / os.path.expanduser(text) if text else otherwise  # noqa: PTH111 - it never raises.

    caches = named("XDG_CACHE_HOME", otherwise=named("HOME", otherwise=Path.home()) / ".cache")
    hub = named(
        "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", otherwise=named("HF_HOME", otherwise=caches / "huggingface") / "hub"
    )
    # A cache that is set to a folder of wider use would expose all that is in it.
    in_wider_use = [path.resolve() for path in (working_folder, Path.home(), Path(tempfile.gettempdir()))]
    found = []
    for folder in (hub, named("TORCH_HOME", otherwise=caches / "torch") / "hub"):
        if not any(path.is_relative_to(folder.resolve()) for path in in_wider_use):
            with suppress(OSError):
                folder.mkdir(parents=True, exist_ok=True)
                found.append(folder)
    return found
