"""What would keep a rehearsal from running in this environment, for `cumulus doctor`."""

import importlib.util
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

from cumulus.units import MIB
from cumulus_predictor.rehearsal.confinement import ConfinedCommand, NoSandboxError
from cumulus_predictor.rehearsal.stand_in.libraries import UnavailableError, cuda_core, machine_library


def obstacles() -> list[str]:
    """Each with its fix."""
    checks: list[Callable[[Path], object]] = [_find_torch, machine_library, _enter_sandbox]
    found = []
    with tempfile.TemporaryDirectory(prefix="cumulus-doctor-") as scratch:
        for check in checks:
            try:
                check(Path(scratch))
            except (UnavailableError, NoSandboxError) as error:
                found.append(str(error))
    return found


def _find_torch(_: Path) -> None:
    if (spec := importlib.util.find_spec("torch")) is None:
        raise UnavailableError("PyTorch is not installed. Run `pip install torch`.")
    cuda_core(Path(str(spec.origin)).parent)


def _enter_sandbox(scratch: Path) -> None:
    launch = ConfinedCommand(
        command=["true"],
        working_folder=Path.cwd(),
        environment=os.environ,
        scratch=scratch,
        shared=[],
        size_bytes=64 * MIB,
        is_offline=True,
    )
    started = launch.start()
    started.hub.close()
    started.process.communicate()
