"""Python imports this at start-up in every process on the stand-in GPU, since its folder is on PYTHONPATH."""

from __future__ import annotations

import importlib.machinery
import importlib.util
import os
import sys
from pathlib import Path

_HERE = Path(__file__).parent
_NAME = "cumulus_stand_in"


def _load(spec: importlib.machinery.ModuleSpec | None, name: str) -> None:
    if spec is not None and spec.loader is not None:
        sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])


if sys.version_info < (3, 10):  # noqa: UP036 - this is the user's Python.
    print(f"{sys.executable} gets no stand-in GPU, which needs Python 3.10 or later.", file=sys.stderr)
elif _NAME not in sys.modules:
    _load(importlib.util.spec_from_file_location(_NAME, _HERE.with_name("stand_in") / "__init__.py"), _NAME)
    importlib.import_module(f"{_NAME}.plug").plug_in()
    _later_folders = sys.path[sys.path.index(str(_HERE)) + 1 :]
    _load(importlib.machinery.PathFinder.find_spec("sitecustomize", _later_folders), "hidden_sitecustomize")
if "CUMULUS_SNAPSHOT_OF" in os.environ:  # As in the job that is being sized.
    sys.path += [f"{os.environ['CUMULUS_JOB_FOLDER']}/work{folder}" for folder in ("", "/src")]
