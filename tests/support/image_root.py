"""A container image's files, made from this machine's Python. The `image_root` fixture builds them."""

import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path


def build_root(root):
    """A filesystem with a shell and a bare Python: no torch, no fsspec, no Cumulus."""
    python = Path(sys.executable).resolve()
    library = Path(sysconfig.get_path("stdlib"))
    # Every container is a full copy of it.
    unused = shutil.ignore_patterns(
        *("site-packages", "test", "_test*", "config-*", "idlelib", "lib2to3", "pydoc_data", "*tkinter*", "turtle*"),
        *("_codecs_*", "_curses*", "_sqlite3*", "_decimal*", "*.opt-?.pyc"),
    )
    shutil.copytree(library, root / library.relative_to("/"), ignore=unused)
    programs = [python, "/bin/sh", *root.rglob("*.so")]
    needed = re.findall(r"\s(/\S+) \(0x", subprocess.run(["ldd", *programs], capture_output=True, text=True).stdout)
    for file in map(Path, {python, "/bin/sh", *needed}):
        (root / file.parent.relative_to("/")).mkdir(parents=True, exist_ok=True)
        shutil.copy(file, root / file.relative_to("/"))
    (root / "bin/python3").symlink_to(python)
    for folder in ("tmp", "etc"):
        (root / folder).mkdir(exist_ok=True)
    (root / "this-is-the-image").touch()
    return root
