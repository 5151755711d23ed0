import os
import subprocess
import sys

import pytest

from cumulus.attempt import Attempt
from cumulus.run_folder import RunFolder
from cumulus.units import GIB, MIB
from cumulus.vram import STARTUP_FOLDER, guard


def test_a_script_that_imports_torch_gets_the_guard_and_keeps_its_own_sitecustomize(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('theirs')")
    search_path = [STARTUP_FOLDER, tmp_path, os.environ["PYTHONPATH"]]
    attempt = Attempt(folder=RunFolder(tmp_path), number=1, checkpoint_url=str(tmp_path))
    environment = {**os.environ, **attempt.to_environment(), "PYTHONPATH": os.pathsep.join(map(str, search_path))}
    code = (
        "import sys; print('torch' in sys.modules); import torch;"
        "print(torch.cuda.is_initialized(), torch.cuda._queued_calls[-1][0].__module__)"
    )

    result = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)

    assert (result.stdout.split(), result.stderr) == (["theirs", "False", "False", "cumulus.vram.guard"], "")


@pytest.mark.parametrize(("share", "cap"), [(8 * GIB, 7.5 * GIB), (600 * MIB, 300 * MIB), (40 * GIB, 24 * GIB)])
def test_the_allocators_cap_leaves_room_for_the_context(share, cap):
    assert guard.allocator_fraction(share, 24 * GIB) * 24 * GIB == pytest.approx(cap)
