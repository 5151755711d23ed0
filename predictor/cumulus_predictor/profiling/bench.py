"""Talks to the process that owns the GPU, and ends it when the time is up."""

import json
import os
import select
import signal
import subprocess
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cumulus.errors import CumulusError
from cumulus.process.background import command_for, outside_job
from cumulus.profiles.profile import Profile
from cumulus_predictor.kinds.workload import Workload

WORKER = command_for("cumulus_predictor.profiling.worker")
ALLOCATOR_VARIABLES = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")

_SECONDS_PER_WORKLOAD = 300


class TimeIsUpError(Exception):
    pass


@dataclass(frozen=True)
class Hardware:
    gpu_name: str
    total_bytes: int
    has_bf16: bool
    versions: dict[str, str]


class Bench:
    """`deadline` is on the monotonic clock. With a `device` other than CUDA the steps run, and nothing is measured."""

    def __init__(self, deadline: float, device: str = "cuda") -> None:
        self._deadline, self._device = deadline, device
        self._scratch = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        self._log = Path(self._scratch.name) / "worker.log"
        with self._log.open("wb") as log:
            self._worker = subprocess.Popen(
                WORKER,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                env=_environment(self._scratch.name),
                start_new_session=True,
            )

    def machine(self) -> Hardware:
        """The first GPU that CUDA shows."""
        return Hardware(**self._ask({"task": "describe"}))

    def measure(self, workload: Workload, loop: str) -> Profile | None:
        request = {"task": "measure", "workload": workload.to_dict(), "loop": loop, "device": self._device}
        values = self._ask(request)["profile"]
        return Profile.from_dict(values) if values else None

    def close(self) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self._worker.pid, signal.SIGKILL)
        with suppress(BrokenPipeError):
            self._worker.__exit__(None, None, None)
        self._scratch.cleanup()

    def _ask(self, request: dict[str, Any]) -> dict[str, Any]:
        requests, replies = self._worker.stdin, self._worker.stdout
        assert requests is not None
        assert replies is not None
        with suppress(BrokenPipeError):
            requests.write(json.dumps({**request, "seconds": _SECONDS_PER_WORKLOAD}).encode() + b"\n")
            requests.flush()
        left = self._deadline - time.monotonic()
        if left <= 0 or not select.select([replies], [], [], min(left, 10**6))[0]:
            raise TimeIsUpError
        if not (line := replies.readline()):
            last_words = self._log.read_text(errors="replace").strip().rpartition("\n")[2]
            raise CumulusError(f"The measuring process has ended. {last_words}".strip())
        reply: dict[str, Any] = json.loads(line)
        if "error" in reply:
            raise CumulusError(reply["error"])
        return reply


def _environment(scratch: str) -> dict[str, str]:
    return {
        # The allocator is set up as each workload says, whatever the caller's shell has.
        **{name: value for name, value in outside_job().items() if name not in ALLOCATOR_VARIABLES},
        # Asking whether CUDA is there must not start it, or the worker could not fork.
        "PYTORCH_NVML_BASED_CUDA_CHECK": "1",
        # The meter adds what it reads to its home's history, where it would be a second profile without a workload.
        "CUMULUS_HOME": scratch,
        "TMPDIR": scratch,
    }
