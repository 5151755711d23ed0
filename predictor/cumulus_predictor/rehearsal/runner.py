"""Runs a command on the stand-in GPU within its limits, and returns what the probe saw."""

import itertools
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections import deque
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import IO

import psutil

from cumulus.errors import CumulusError
from cumulus.storage.files import replacing
from cumulus.storage.home import Home
from cumulus.units import format_duration, format_size
from cumulus_predictor.rehearsal.confinement import ConfinedCommand
from cumulus_predictor.rehearsal.hub_relay import HubRelay
from cumulus_predictor.rehearsal.machine import StandInMachine
from cumulus_predictor.rehearsal.observation import Ending, Observation
from cumulus_predictor.rehearsal.request import RehearsalRequest
from cumulus_predictor.rehearsal.stand_in.plug import PROBLEM_FILE
from cumulus_predictor.rehearsal.surroundings import download_caches, hub_endpoint, variables

_LOOK_SECONDS = 0.1
_LOOKS_PER_WEIGHING = 5
_SECONDS_TO_REPORT = 20
_LINES_KEPT = 200
_LONGEST_LINE = 4096
_OUR_FRAME = re.compile(r'^.*File ".*/rehearsal/(stand_in|startup)/.*\n(?:(?:\[rank\d+\]: )?    .*\n)*', re.MULTILINE)
_EXCEPTION = re.compile(r"\b[\w.]*(?:Error|Exception): .*")
_HINTS = {
    r"Network is unreachable|failure in name resolution|Name or service not known|Connection refused": (
        "A rehearsal reaches nothing but the Hugging Face Hub. If the script must download something else, "
        "fetch that first or add --allow-network."
    ),
    r"invalid device ordinal|machine only has": "If it needs more GPUs, say how many with --gpu-count.",
    r"No space left on device": "What a rehearsal writes is kept in RAM. --memory-limit gives it more.",
    r"Value too large for defined data type|Read-only file system": (
        "A rehearsal cannot imitate a change to another owner's file or folder. Point the script's output elsewhere."
    ),
}


class RehearsalError(CumulusError):
    """The command gave no size. `reason` says why, and `output` has its own last words."""

    def __init__(self, reason: str, output: str = "") -> None:
        super().__init__(reason, output)
        self.reason, self.output = reason, output

    @property
    def last_words(self) -> str:
        """The line that names the exception. A launcher reports its own after its rank's."""
        named = [line for line in _EXCEPTION.findall(self.output) if "ChildFailedError" not in line]
        return str(named[-1] if named else self.output.rpartition("\n")[2])

    def __str__(self) -> str:
        hints = [hint for pattern, hint in _HINTS.items() if re.search(pattern, self.output)]
        return "\n\n".join([self.reason, *filter(None, [self.output]), *hints])


def observe(request: RehearsalRequest) -> Observation:
    home, card = (request.home or Home.locate()).create(), request.card
    machine = StandInMachine(
        gpu=request.stand_in, gpu_count=request.gpu_count, capacity_bytes=card.usable_bytes if card else None
    )
    with tempfile.TemporaryDirectory(prefix="cumulus-rehearsal-") as name:
        scratch, cache = Path(name).resolve(), (home.cache / "stand-in").resolve()
        folder, inherited = scratch / "machine", {**os.environ, **request.env}
        environment = machine.environment(variables(request, scratch / "home"), folder, cache)
        launch = ConfinedCommand(
            command=request.command,
            working_folder=request.working_folder,
            environment=environment,
            scratch=scratch,
            shared=[folder, cache, *download_caches(inherited, request.working_folder)],
            size_bytes=request.ram_bytes,
            is_offline=not request.allow_network,
        )
        started = launch.start_unconfined() if request.unconfined else launch.start()
        with HubRelay(started.hub, hub_endpoint(inherited)).serving() as relay:
            _Run(request, started.process, folder).follow()
        return replace(_largest(folder, request), tried_to_push=relay.was_written_to)


class _Run:
    def __init__(self, request: RehearsalRequest, process: "subprocess.Popen[bytes]", folder: Path) -> None:
        self._request, self._process, self._folder = request, process, folder
        self._lines: deque[str] = deque(maxlen=_LINES_KEPT)
        self._descendants: set[psutil.Process] = set()

    def follow(self) -> None:
        """Until there is a report to read. No process of the command's is left afterwards."""
        reader = threading.Thread(target=self._read, args=(self._process.stdout,), name="rehearsal output", daemon=True)
        reader.start()
        try:
            reason = self._wait()
        finally:
            self._kill()
            reader.join(timeout=5)
        if (problem := self._folder / PROBLEM_FILE).exists() and not any(_reports(self._folder)):
            raise RehearsalError(problem.read_text())
        if reason:
            raise RehearsalError(reason, _OUR_FRAME.sub("", "".join(self._lines)).strip())

    def _wait(self) -> str | None:
        """Why it failed, if it did."""
        seconds, ram_bytes, started = self._request.seconds, self._request.ram_bytes, time.monotonic()
        looks = itertools.count()
        while not any(self._folder.glob("*.stopped")):
            if (status := self._process.poll()) is not None:
                if status:
                    return f"The command failed on the stand-in GPU, with exit status {status}."
                unused = "The command put nothing on the GPU through PyTorch, so there is nothing to size."
                return None if any(_reports(self._folder)) else unused
            if next(looks) % _LOOKS_PER_WEIGHING == 0 and (used := self._ram_bytes()) > ram_bytes:
                limit = f"above the limit of {format_size(ram_bytes)}. Raise that with --memory-limit"
                return f"The command took {format_size(used)} of RAM, {limit}."
            if (late := time.monotonic() - started - seconds) > 0:
                (self._folder / "time-is-up").touch()
                if late > _SECONDS_TO_REPORT or not (self._folder / "in-use").exists():
                    waited = format_duration(seconds)
                    return f"The command had not used the GPU after {waited}. Allow more with --time-limit."
            time.sleep(_LOOK_SECONDS)
        return None

    def _ram_bytes(self) -> int:
        """Pages of mapped files cost nothing, since the kernel can drop them. Loader workers share most of theirs."""
        sizes: dict[psutil.Process, int] = {}
        with suppress(psutil.Error):
            first = psutil.Process(self._process.pid)
            self._descendants.update([first, *first.children(recursive=True)])
        for process in list(self._descendants):
            try:
                memory = process.memory_info()
                sizes[process] = memory.rss - memory.shared
            except psutil.Error:
                self._descendants.remove(process)
        if sum(sizes.values()) <= self._request.ram_bytes:
            return sum(sizes.values())
        total = 0
        for process, size in sizes.items():
            with suppress(psutil.Error):
                total += min(size, process.memory_full_info().pss)
        return total

    def _kill(self) -> None:
        self._ram_bytes()
        for process in self._descendants:
            with suppress(psutil.Error):
                process.kill()
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()

    def _read(self, output: IO[bytes]) -> None:
        with open(output.fileno(), errors="replace", closefd=False) as text, output:
            while line := text.readline(_LONGEST_LINE):
                self._lines.append(line)
                if self._request.show_output:
                    sys.stderr.write(line)


def _reports(folder: Path) -> list[Path]:
    return [*folder.glob("*.stopped"), *folder.glob("*.ended")]


def _largest(folder: Path, request: RehearsalRequest) -> Observation:
    found = {path: Observation(**json.loads(path.read_text())) for path in _reports(folder)}
    path = max(found, key=lambda path: found[path].reserved_bytes)
    if request.snapshot is not None:
        with replacing(Path(request.snapshot)) as stream:
            stream.write(path.with_suffix(".snapshot").read_bytes())
    # The command as a whole ended as the process that stopped it did.
    ending: Ending = next((item.ending for item in found.values() if item.ending != "end"), "end")
    return replace(found[path], ending=ending, other_processes=len(found) - 1)
