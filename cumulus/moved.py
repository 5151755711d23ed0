"""Keeps the import paths of earlier releases working, for programs, pickles and `python -m`.

Nothing in Cumulus imports these paths. When a module moves, add it here.
"""

import sys
from collections.abc import Callable
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import CodeType, ModuleType
from typing import Any

from cumulus.lazy import on_demand

# By old and new package: the modules that moved, as "name" or "old name:new name".
_MOVES = {
    ("cumulus", "cumulus.integrations.loops"): "artifacts job state",
    ("cumulus", "cumulus.process"): "preemption:signals processes:background ranks",
    ("cumulus", "cumulus.runs"): "attempt",
    ("cumulus", "cumulus.storage"): "checkpoints files home locks run_folder snapshot",
    ("cumulus", "cumulus.text"): "console user_text:user_files",
    ("cumulus", "cumulus_predictor.kinds"): "workload",
    ("cumulus.standalone", "cumulus.runs.standalone"): "kept last_run run script slots",
    ("cumulus.vram", "cumulus.profiles"): "history profile",
    ("cumulus_predictor", "cumulus_predictor.experience"): "repeats",
    ("cumulus_predictor", "cumulus_predictor.formula"): "sweep",
    ("cumulus_predictor", "cumulus_predictor.learning"): "refitting",
    ("cumulus_predictor.catalogue", "cumulus_predictor.kinds.language"): "sketch",
    ("cumulus_predictor.commands", "cumulus_predictor.catalogue"): "cards",
    ("cumulus_predictor.commands", "cumulus.text"): "documents",
    ("cumulus_predictor.formula", "cumulus_predictor.kinds.diffusion"): "diffusion:formula dit unet",
    ("cumulus_predictor.formula", "cumulus_predictor.kinds.language"): "attention shapes transformer:formula",
    ("cumulus_predictor.jobs", "cumulus_predictor.kinds.diffusion"): "denoisers diffusion:job",
    ("cumulus_predictor.jobs", "cumulus_predictor.kinds.factory"): "factory:job lightning_modules",
    ("cumulus_predictor.jobs", "cumulus_predictor.kinds.language"): "language:job",
    ("cumulus_predictor.learning", "cumulus_predictor.correction"): "correction:trees features",
    ("cumulus_scheduler", "cumulus_predictor.learning"): "learning:refitting",
    ("cumulus_scheduler", "cumulus_scheduler"): "validation:options",
    ("cumulus_scheduler", "cumulus_scheduler.artifacts"): "artifact_sync:sync",
    ("cumulus_scheduler", "cumulus_scheduler.backends"): "cleaning:cleanup settings:registry",
    ("cumulus_scheduler", "cumulus_scheduler.backends.slurm"): "slurm_options:options",
    ("cumulus_scheduler", "cumulus_scheduler.jobs"): "lifecycle reports results spec timeline",
    ("cumulus_scheduler", "cumulus_scheduler.submit"): "job_file sizing submission",
    ("cumulus_scheduler.backends.local", "cumulus_scheduler.backends.local"): "stopping:stops",
    ("cumulus_scheduler.backends.slurm", "cumulus_scheduler.backends.slurm"): (
        "catching_up:reconciliation reporting:reports submitting:sbatch"
    ),
    ("cumulus_scheduler.bundling", "cumulus_scheduler.artifacts"): "unfinished",
    ("cumulus_scheduler.bundling", "cumulus_scheduler.environments"): (
        "environments:venvs images requirement_lines requirements selection tools"
    ),
    ("cumulus_scheduler.bundling", "cumulus_scheduler.submit.bundling"): "code discovery imports references",
    ("cumulus_scheduler.cli", "cumulus_scheduler.cli"): (
        "checking:diagnostics shared:arguments steering:control submitting:submit watching:inspection"
    ),
    ("cumulus_scheduler.cli", "cumulus_scheduler.jobs"): "tables:views",
    ("cumulus_scheduler.gateway", "cumulus_scheduler.cli"): "commands:tunnel",
    ("cumulus_scheduler.gateway", "cumulus_scheduler.supervision"): "endpoints",
    ("cumulus_scheduler.supervision", "cumulus_scheduler.jobs"): "records:attempts",
    ("lightning_cumulus", "cumulus.process"): "signals",
    ("lightning_cumulus", "cumulus.training"): "identity ranks:agreement slurm:requeue",
    ("lightning_cumulus.checkpoints", "cumulus.training.saving"): "background files layouts left_out shards writer",
    ("lightning_cumulus.data", "cumulus.training.data"): "attributes iterators loaders randomness workers",
    ("lightning_cumulus.data", "lightning_cumulus.state"): "feed",
    ("lightning_cumulus.memory", "cumulus.vram"): "watch workload:description",
    ("lightning_cumulus.state", "cumulus.training.state"): "buckets outline packing plain pruning",
}
MODULES = {
    f"{old}.{word.partition(':')[0]}": f"{new}.{word.rpartition(':')[2]}"
    for (old, new), words in _MOVES.items()
    for word in words.split()
}
_EMPTIED = ("cumulus.standalone", "cumulus_scheduler.bundling", "lightning_cumulus.data", "lightning_cumulus.memory")
# Modules that have become packages, and where their names are now.
_SPLIT = {
    "cumulus.storage": {".locations": "Location"},
    "cumulus_scheduler.jobs": {".job": "Job", ".folder": "JobFolder UnknownJobError"},
}


class _Forwarder:
    """An old path gives the new module itself, so that a class is the same class by either path."""

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if name in _EMPTIED:
            return ModuleSpec(name, None, is_package=True)
        return ModuleSpec(name, self) if name in MODULES else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = import_module(MODULES[module.__name__])

    def get_code(self, name: str) -> CodeType:
        """For `python -m`."""
        return compile(f"import runpy; runpy.run_module({MODULES[name]!r}, {{}}, '__main__', True)", name, "exec")


def forward_modules() -> None:
    sys.meta_path.insert(0, _Forwarder())


def forwarded_names(package: str) -> Callable[[str], Any]:
    """That package's `__getattr__`."""
    return on_demand(package, _SPLIT[package])
