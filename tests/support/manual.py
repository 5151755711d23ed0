"""Reads the snippets of the README and the manual, and runs them as a user would."""

import os
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def snippets(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE)


def start_shell(lines, folder, **variables):
    """`cumulus` is this environment's, and so is `python` unless the PATH has another."""
    environment = {**os.environ, "COLUMNS": "200", **variables}
    environment["PATH"] += f"{os.pathsep}{Path(sys.executable).parent}"
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    return subprocess.Popen(["bash", "-c", lines], cwd=folder, env=environment, text=True, **output)


def shell(lines, folder, **variables):
    """What the lines print. Each must succeed."""
    process = start_shell(
        f'set -e; cumulus() {{ "{sys.executable}" -m cumulus_scheduler "$@"; }}\n{lines}', folder, **variables
    )
    output, _ = process.communicate()
    assert process.returncode == 0, output
    return output
