"""Several machines on this one, for a pool with real HTCondor daemons. It takes root.

Each has a user, a private home, terminals and processes of its own, and one link to a router that leads nowhere else.
All but the head are behind NAT.
"""

import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import psutil

ADDRESS = "10.99.1.2:9618"
_FIRST_USER = 61000
_ROOT = Path(__file__).parents[1]
_INIT = "import signal; signal.signal(signal.SIGCHLD, signal.SIG_IGN); print(flush=True); signal.pause()"


def obstacle() -> str | None:
    missing = [name for name in ("condor_version", "ip", "nft", "nsenter") if not shutil.which(name)]
    return f"needs {', '.join(missing)} on the PATH" if missing else "needs root" if os.getuid() else None


class _Namespaces:
    """They end, with all their processes, when the first one does."""

    def __init__(self, setup: str) -> None:
        flags = ["--net", "--mount", "--pid", "--ipc", "--fork", "--mount-proc", "--kill-child"]
        script = f"set -e; ip link set lo up; {setup}; exec {shlex.join([sys.executable, '-Sc', _INIT])}"
        self._holder = subprocess.Popen(["unshare", *flags, "bash", "-c", script], stdout=subprocess.PIPE)
        assert self._holder.stdout is not None
        with self._holder.stdout:
            if not self._holder.stdout.readline():
                raise RuntimeError(f"Could not set up a machine with: {setup}")
        (self.first,) = psutil.Process(self._holder.pid).children()

    def entering(self, *flags: str) -> list[str]:
        return ["nsenter", f"--target={self.first.pid}", "--net", "--mount", "--pid", "--ipc", *flags]

    def shell(self, script: str) -> None:
        subprocess.run([*self.entering(), "sh", "-ec", script], check=True)

    def end(self) -> None:
        self._holder.kill()
        self._holder.wait()
        psutil.wait_procs([self.first])


class Machine:
    def __init__(self, lab: "Lab", name: str, number: int, settings: Mapping[str, object]) -> None:
        self.name, self._lab, self._number, self.user = name, lab, number, _FIRST_USER + number
        self.account, self.disk = lab.folder / name, lab.folder / f"{name}.disk"
        self.home, self.project = self.account / ".cumulus", self.account / "project"
        self.variables = {
            "HOME": str(self.account),
            "USER": name,
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "COLUMNS": "200",
            "CUMULUS_AUTO_SYNC": "0",
            "MLFLOW_DISABLE_TELEMETRY": "true",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        self._namespaces: _Namespaces | None = None
        self.account.mkdir(mode=0o700)
        os.chown(self.account, self.user, self.user)
        self.write(self.project / ".keep", "")
        self.configure(**settings)
        self.boot()

    @property
    def is_on(self) -> bool:
        return self._namespaces is not None

    def write(self, path: Path, text: str) -> Path:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        for made in (path, *path.parents[: len(path.relative_to(self.account).parts) - 1]):
            os.chown(made, self.user, self.user)
        return path

    def configure(self, **settings: object) -> None:
        self.write(self.home / "config.toml", "".join(f"{key} = {json.dumps(it)}\n" for key, it in settings.items()))

    def boot(self) -> None:
        users = self._lab.folder / f"{self.name}.passwd"
        users.write_text(f"root:x:0:0::/root:/bin/sh\n{self.name}:x:{self.user}:{self.user}::{self.account}:/bin/sh\n")
        own = [
            f"mount --bind {users} /etc/passwd",
            f"mkdir -p -m 1777 {self.disk}; mount --bind {self.disk} /var/tmp",
            "mount -t tmpfs shm /dev/shm",
            "mount -t devpts -o newinstance,ptmxmode=0666 pts /dev/pts",
            "mount --bind /dev/pts/ptmx /dev/ptmx",
        ]
        self._namespaces = _Namespaces("; ".join([*own, *_opening_ways()]))
        net, router = f"10.99.{self._number}", self._lab.router
        wire = ["ip", "link", "add", "name", self.name, "netns", str(router.first.pid), "type", "veth"]
        subprocess.run([*wire, "peer", "eth0", "netns", str(self._namespaces.first.pid)], check=True)
        router.shell(f"ip address add {net}.1/24 dev {self.name}; ip link set {self.name} up")
        self._namespaces.shell(
            f"ip address add {net}.2/24 dev eth0; ip link set eth0 up; ip route add 10.99.0.0/16 via {net}.1"
        )

    def cut_power(self) -> None:
        if self._namespaces is not None:
            self._lab.router.shell(f"ip link delete {self.name}")  # So that no farewell gets out.
            self._namespaces.end()
            self._namespaces = None

    def set_link(self, is_up: bool) -> None:
        """A link that is down swallows packets without a word."""
        self._lab.router.shell(f"nft {'delete' if is_up else 'add'} element lab cut {{ {self.name} }}")

    def start(self, *argv: object, **variables: str) -> "subprocess.Popen[str]":
        assert self._namespaces is not None
        entering = self._namespaces.entering(f"--setuid={self.user}", f"--setgid={self.user}", f"--wdns={self.project}")
        pipe, environment = subprocess.PIPE, self.variables | variables
        return subprocess.Popen(
            [*entering, *map(str, argv)], env=environment, text=True, stdin=subprocess.DEVNULL, stdout=pipe, stderr=pipe
        )

    def run(self, *argv: object, expect: int | None = 0, **variables: str) -> "subprocess.CompletedProcess[str]":
        process = self.start(*argv, **variables)
        output, errors = process.communicate()
        if expect not in (None, process.returncode) or "Traceback" in errors:
            raise RuntimeError(f"{argv} on {self.name} ended with status {process.returncode}:\n{output}{errors}")
        return subprocess.CompletedProcess(process.args, process.returncode, output, errors)

    def cumulus(self, *arguments: object, **variables: str) -> str:
        return self.run("cumulus", *arguments, expect=0, **variables).stdout.strip()

    def json(self, *arguments: object) -> Any:
        return json.loads(self.cumulus(*arguments, "--json"))

    def processes(self, word: str = "") -> list[psutil.Process]:
        """Those with this in their command line."""
        found = psutil.process_iter(["uids", "cmdline"])
        return [
            each
            for each in found
            if each.info["uids"].real == self.user and word in " ".join(each.info["cmdline"] or ())
        ]


class Lab:
    def __init__(self, folder: Path, router: _Namespaces, **head_settings: object) -> None:
        self.folder, self.router = folder, router
        self.machines: list[Machine] = []
        self.head = self.machine("head", **head_settings)

    @classmethod
    @contextmanager
    def with_pool(cls, **head_settings: object) -> Iterator["Lab"]:
        rules = (
            "add table lab; add set lab cut { type ifname; };"
            "add chain lab links { type filter hook forward priority 0; };"
            "add rule lab links iifname @cut drop; add rule lab links oifname @cut drop;"
            "add rule lab links oifname != head ct state new drop;"
            "add chain lab hiding { type nat hook postrouting priority 100; };"
            "add rule lab hiding oifname head masquerade"
        )
        with tempfile.TemporaryDirectory(prefix="cumulus-lab-") as folder:
            Path(folder).chmod(0o755)
            router = _Namespaces(f"echo 1 > /proc/sys/net/ipv4/ip_forward; nft {shlex.quote(rules)}")
            lab = cls(Path(folder), router, **head_settings)
            try:
                lab.head.cumulus("pool", "create", "--address", ADDRESS)
                yield lab
            finally:
                for machine in lab.machines:
                    machine.cut_power()
                router.end()

    def machine(self, name: str, **settings: object) -> Machine:
        self.machines.append(Machine(self, name, len(self.machines) + 1, settings))
        return self.machines[-1]

    def member(self, name: str) -> Machine:
        machine = self.machine(name)
        machine.cumulus("pool", "join", self.head.cumulus("pool", "invite", name))
        return machine

    def worker(self, name: str, *flags: str, **settings: object) -> Machine:
        machine = self.machine(name, **{"simulated_gpus": [24], **settings})
        machine.cumulus("pool", "join", *flags, self.head.cumulus("pool", "invite", name, "--worker"))
        return machine


def _opening_ways() -> list[str]:
    """Commands that let other users reach Python and HTCondor, which may lie in root's private home."""
    condor = Path(shutil.which("condor_version") or "/usr/bin/condor_version").resolve().parents[2]
    needed = {Path(path).resolve() for path in (sys.base_prefix, sys.prefix, _ROOT, condor)}
    tops = sorted(path for path in needed if not needed & set(path.parents))
    closed = {path: next((up for up in reversed(path.parents) if not up.stat().st_mode & 1), None) for path in tops}
    hidden = [shlex.quote(str(path)) for path in tops if closed[path]]
    return [
        *(f"exec {10 + index}<{path}" for index, path in enumerate(hidden)),
        *(f"mount -t tmpfs -o mode=755 way {shlex.quote(str(up))}" for up in set(closed.values()) if up),
        *(
            f"mkdir -p {path}; mount --no-canonicalize --bind /proc/self/fd/{10 + index} {path}"
            for index, path in enumerate(hidden)
        ),
    ]
