"""Starts a command so that nothing it does outlasts it: util-linux's `setpriv` and `unshare` around `sandbox.py`."""

import json
import os
import socket
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from cumulus.errors import CumulusError

_LONGEST_PATH = 4096
_PATIENCE_SECONDS = 120


class NoSandboxError(CumulusError):
    """This machine cannot keep a rehearsal from changing files."""

    @classmethod
    def because(cls, reason: str) -> "NoSandboxError":
        return cls(
            f"A rehearsal cannot be kept from changing your files here ({reason}). It needs Linux 5.11, util-linux "
            "2.35 and user namespaces. Ubuntu 24.04 allows those after `sysctl kernel.apparmor_restrict_unprivileged_"
            "userns=0`, and a container with `--privileged`. In a copy that you can lose, --unconfined runs it anyway."
        )


@dataclass(frozen=True)
class Started:
    process: "subprocess.Popen[bytes]"
    hub: socket.socket
    """It listens where the command takes the Hugging Face Hub to be."""


@dataclass(frozen=True, kw_only=True)
class ConfinedCommand:
    command: Sequence[str]
    working_folder: Path
    environment: Mapping[str, str]
    scratch: Path
    """An empty folder of ours."""
    shared: Sequence[Path]
    """The folders that it may really write."""
    size_bytes: int
    """The most that it may write elsewhere."""
    is_offline: bool

    def start_unconfined(self) -> Started:
        hub = socket.create_server(("127.0.0.1", 0))
        environment = {**self.environment, "HF_ENDPOINT": f"http://127.0.0.1:{hub.getsockname()[1]}"}
        return Started(self._popen([], environment), hub)

    def start(self) -> Started:
        ours, theirs = socket.socketpair()
        with ours:
            with theirs:
                process = self._start_sandbox(theirs.fileno())
            ours.settimeout(_PATIENCE_SECONDS)
            try:
                _, descriptors, *_ = socket.recv_fds(ours, 16, 1)
            except TimeoutError:
                process.kill()
                raise NoSandboxError.because("a mounted filesystem does not answer") from None
        if not descriptors:
            raise NoSandboxError.because(process.communicate()[0].decode(errors="replace").strip()[-300:])
        return Started(process, socket.socket(fileno=descriptors[0]))

    def _start_sandbox(self, channel: int) -> "subprocess.Popen[bytes]":
        (self.scratch / "view").mkdir()
        plan = {
            "scratch": str(self.scratch.resolve() / "view"),
            "size_bytes": self.size_bytes,
            "expected": [str(path) for path in self._expected_folders()],
            "shared": [str(path.resolve()) for path in self.shared],
            "is_offline": self.is_offline,
            "channel": channel,
            "environment": dict(self.environment),
        }
        (self.scratch / "plan.json").write_text(json.dumps(plan))
        # Root needs no user namespace, and in one it would lose sight of other users' files.
        flags = ["--map-current-user", "--keep-caps"] if os.geteuid() else []
        flags += ["--mount", "--ipc", "--pid", "--kill-child", *(["--net", "--uts"] if self.is_offline else [])]
        sandbox = [sys.executable, "-I", "-S", str(Path(__file__).with_name("sandbox.py"))]
        try:
            return self._popen(
                ["setpriv", "--pdeathsig=KILL", "unshare", *flags, *sandbox, str(self.scratch / "plan.json")],
                os.environ,
                channel,
            )
        except FileNotFoundError:
            raise NoSandboxError.because("the program setpriv is missing") from None

    def _expected_folders(self) -> list[Path]:
        """The working folder, then those that the command or a variable names, where it may want to write."""
        words = [word.rpartition("=")[2] for word in (*self.command, *self.environment.values())]
        paths = [self.working_folder / word for word in words if "/" in word and len(word) < _LONGEST_PATH]
        nearest = (next(filter(os.path.isdir, (path, *path.parents))) for path in paths)
        return [
            path.resolve()
            for path in (self.working_folder, *nearest)
            if path is self.working_folder or os.access(path, os.W_OK)
        ]

    def _popen(
        self, launcher: list[str], environment: Mapping[str, str], *descriptors: int
    ) -> "subprocess.Popen[bytes]":
        return subprocess.Popen(
            # It searches the command's own PATH, takes NAME=VALUE as a shell does, and says what it cannot start.
            [*launcher, "/usr/bin/env", "--", *self.command],
            cwd=self.working_folder,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            pass_fds=descriptors,
            start_new_session=True,
        )
