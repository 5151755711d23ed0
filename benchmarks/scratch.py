"""A scheduler of the benchmark's own, on simulated GPUs, which leaves nothing behind."""

import os
import tempfile
import textwrap
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

import psutil

from cumulus.storage.home import Home

T = TypeVar("T")


@contextmanager
def scratch_home(settings: str) -> Iterator[Home]:
    """It is this process's CUMULUS_HOME meanwhile. `settings` is the text of its config.toml."""
    with tempfile.TemporaryDirectory(prefix="cumulus-benchmark-") as folder:
        home = Home(Path(folder, "home")).create()
        home.settings.write_text(settings)
        os.environ["CUMULUS_HOME"] = str(home.root)
        try:
            yield home
        finally:
            while processes := processes_of(home):
                for process in processes:
                    with suppress(psutil.Error):
                        process.kill()


def processes_of(home: Home, **variables: str) -> list[psutil.Process]:
    """Those that were started for this home, however indirectly, and have these variables too."""
    marks, found = {"CUMULUS_HOME": str(home.root), **variables}, []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.pid != os.getpid() and marks.items() <= process.environ().items():
                found.append(process)
    return found


def write_script(home: Home, name: str, source: str) -> Path:
    path = home.root.with_name("project") / name
    path.parent.mkdir(exist_ok=True)
    path.write_text(textwrap.dedent(source))
    return path


def wait_for(condition: Callable[[], T | None], seconds: float = 120) -> T:
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"Nothing happened in {seconds:g} s.")
        time.sleep(0.02)
    return value
