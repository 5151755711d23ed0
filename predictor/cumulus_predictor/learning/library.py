"""Getting XGBoost without changing the user's environment.

It cannot be a dependency. `xgboost-cpu` overwrites the files of `xgboost`, which in turn overwrites PyTorch's NCCL.
"""

import importlib
import subprocess
import sys
import sysconfig
import tempfile
from importlib.util import find_spec
from pathlib import Path

from cumulus.errors import CumulusError
from cumulus.storage.home import Home

REQUIREMENT = "xgboost>=3.0" if sys.platform == "darwin" else "xgboost-cpu>=3.0"


def provide_xgboost(home: Home) -> None:
    """Make `import xgboost` work: the environment's own, or else a copy in the home. Hold the refit's lock."""
    if find_spec("xgboost"):
        return
    if not (folder := home.cache / f"xgboost-{sys.implementation.cache_tag}-{sysconfig.get_platform()}").exists():
        _install(folder)
    sys.path.append(str(folder))
    importlib.invalidate_caches()


def _install(folder: Path) -> None:
    print(f"Installing XGBoost into {folder}, once.", file=sys.stderr, flush=True)
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        target = Path(scratch, "packages")
        options = ["--quiet", "--no-deps", "--only-binary", ":all:", "--target", str(target)]
        command = [sys.executable, "-m", "pip", "install", *options, REQUIREMENT]
        result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, errors="replace")
        if result.returncode:
            cause = result.stderr.strip().rpartition("\n")[2]
            raise CumulusError(
                f"Learning from the history needs XGBoost, which could not be installed ({cause}). "
                f"The history is kept. Install '{REQUIREMENT}', and run `cumulus train`."
            )
        target.rename(folder)
