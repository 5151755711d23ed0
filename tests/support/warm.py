"""Runs scripts as real processes, forked from an interpreter that has already imported torch and Lightning."""

import atexit
import multiprocessing
import os
import runpy
import signal
import sys
from contextlib import suppress
from pathlib import Path

from waiting import until

QUICK_START = str(Path(__file__).with_name("startup"))
"""On PYTHONPATH, it speeds up the processes that cannot be forked."""

_context = multiprocessing.get_context("forkserver")
# The server has only PYTHONPATH to find this by.
_context.set_forkserver_preload(["tests.support.preloaded"])


def _become(script, arguments, environment, folder, log):
    os.setsid()
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    output = os.open(log, os.O_WRONLY | os.O_APPEND)
    for descriptor, stream in ((1, sys.stdout), (2, sys.stderr)):
        os.dup2(output, descriptor)
        stream.reconfigure(line_buffering=True)
    multiprocessing.set_start_method("fork", force=True)
    sys.argv = [script, *arguments]
    sys.path.insert(0, str(Path(script).parent))
    try:
        runpy.run_path(script, run_name="__main__")
    finally:
        atexit._run_exitfuncs()


class Script:
    """One running script. It leads its own process group."""

    def __init__(self, script, arguments, environment, folder, log):
        self.log = log
        log.touch()
        self._process = _context.Process(target=_become, args=(script, arguments, environment, folder, log))
        self._process.start()
        self.pid = self._process.pid

    @property
    def output(self):
        return self.log.read_text()

    @property
    def returncode(self):
        return self._process.exitcode

    def wait(self, timeout=90):
        self._process.join(timeout)
        assert self.returncode is not None, f"The script is still running:\n{self.output}"
        return self.returncode

    def wait_for_output(self, text):
        until(lambda: self.returncode is not None or text in self.output, lambda: f"{text!r} in:\n{self.output}")
        assert text in self.output, f"The script ended without printing {text!r}:\n{self.output}"

    def send_signal(self, number, group=False):
        (os.killpg if group else os.kill)(self.pid, number)

    def kill(self):
        with suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)
        self._process.kill()
        self._process.join()


class Warm:
    def __init__(self, folder):
        self.folder = folder
        self.started = []

    def start(self, script, *arguments, env=None, cwd=None):
        environment = {**os.environ, **{name: str(value) for name, value in (env or {}).items()}}
        log = self.folder / f"warm-{len(self.started)}.log"
        self.started.append(Script(str(script), list(map(str, arguments)), environment, cwd or self.folder, log))
        return self.started[-1]

    def run(self, script, *arguments, expect=0, **options):
        """Run to the end, and check the exit status."""
        process = self.start(script, *arguments, **options)
        assert process.wait() == expect, f"Exit status {process.returncode}:\n{process.output}"
        return process

    def close(self):
        for process in self.started:
            process.kill()
