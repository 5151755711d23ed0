"""Python imports this at start-up in every process of a job, since the scheduler puts its folder on PYTHONPATH.

It waits for the job to import certain modules, and then lets Cumulus see to them. It must stay this small.
"""

import importlib.machinery
import importlib.util
import os
import sys
from collections.abc import Sequence
from types import ModuleType

# By module: our module and its function, and what is lost if that fails.
_HOOKS = {
    "torch": ("cumulus.vram.guard", "guard_process", "cap or profile this process's GPU memory"),
    "lightning": ("cumulus.integrations.lightning", "attach", "attach to Lightning"),
    "pytorch_lightning": ("cumulus.integrations.lightning", "attach", "attach to Lightning"),
    "mlflow.tracking._tracking_service.utils": ("cumulus.integrations.mlflow.hook", "lead_into_job", "see to MLflow"),
    "transformers.trainer": ("cumulus.integrations.transformers.attaching", "attach", "attach to transformers"),
    "accelerate.commands.launch": (
        "cumulus.integrations.accelerate",
        "tell_launcher",
        "tell Accelerate the job's nodes",
    ),
}


class _AfterImport:
    def __init__(self) -> None:
        self._searching = False

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if name not in _HOOKS or self._searching:
            return None
        self._searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec is None or spec.loader is None:
            return spec
        execute = spec.loader.exec_module

        def execute_then_hook(module: ModuleType) -> None:
            execute(module)
            ours, function, purpose = _HOOKS[name]
            try:
                getattr(importlib.import_module(ours), function)()
            except Exception as error:  # The command may have started a Python that lacks what Cumulus needs.
                print(f"Cumulus cannot {purpose}: {error!r}", file=sys.stderr)

        spec.loader.exec_module = execute_then_hook  # type: ignore[method-assign]
        return spec


class _Lent:
    """For a command whose own environment lacks Cumulus. What runs in a job needs little beyond PyTorch."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if name not in ("cumulus", "lightning_cumulus"):
            return None
        return importlib.machinery.PathFinder.find_spec(name, [__file__.rsplit(os.sep, 4)[0]])


def _import_from_the_snapshot(project: str, snapshot: str) -> None:
    """An installed project is replaced by its copy. The copy's root comes last, so that it hides no library."""
    for index, entry in enumerate(sys.path):
        copy = snapshot + entry.removeprefix(project)
        if f"{entry}/".startswith(f"{project}/") and os.access(copy, os.F_OK):
            sys.path[index] = copy
    sys.path += [snapshot] if os.access(f"{snapshot}/src/__init__.py", os.F_OK) else [snapshot, f"{snapshot}/src"]


def _run_the_one_that_this_hides() -> None:
    here = os.path.dirname(__file__)  # noqa: PTH120 - pathlib would add milliseconds to every start.
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", [entry for entry in sys.path if entry != here])
    if spec is not None and spec.loader is not None and spec.origin != __file__:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


sys.meta_path.insert(0, _AfterImport())
sys.meta_path.append(_Lent())
if "CUMULUS_SNAPSHOT_OF" in os.environ and "CUMULUS_JOB_FOLDER" in os.environ:
    _import_from_the_snapshot(os.environ["CUMULUS_SNAPSHOT_OF"], f"{os.environ['CUMULUS_JOB_FOLDER']}/work")
_run_the_one_that_this_hides()
