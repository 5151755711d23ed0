"""Calling HTCondor's commands."""

import json
import os
import re
import shutil
import socket
import subprocess
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from cumulus.errors import CumulusError
from cumulus.storage.files import replacing

INSTALL = (
    "Install HTCondor 23 or later: `sudo apt install condor` on Debian 13 or Ubuntu, or its makers' package or "
    "tarball from htcondor.org, with its bin folder on the PATH. Its system service is not needed."
)
QUEUE = "queue@pool"
SHARED_SETTINGS = {
    "SEC_DEFAULT_AUTHENTICATION": "REQUIRED",
    "SEC_DEFAULT_ENCRYPTION": "REQUIRED",
    "SEC_DEFAULT_INTEGRITY": "REQUIRED",
    "SEC_DEFAULT_AUTHENTICATION_METHODS": "IDTOKENS",
    "SEC_DEFAULT_CRYPTO_METHODS": "AES",
    **{f"SEC_{level}_{what}": "REQUIRED" for level in ("CLIENT", "READ") for what in ("AUTHENTICATION", "ENCRYPTION")},
    "SEC_CLIENT_AUTHENTICATION_METHODS": "IDTOKENS",
    "SEC_READ_AUTHENTICATION_METHODS": "IDTOKENS",
    "TRUST_DOMAIN": "pool",
    "UID_DOMAIN": "pool",
    "NO_DNS": "true",
    "DEFAULT_DOMAIN_NAME": "pool",
    "ENABLE_IPV6": "false",
    "CONDOR_DEVELOPERS": "NONE",
    "CONDOR_DEVELOPERS_COLLECTOR": "NONE",
}

_NOBODY = 65534
_CAPABILITIES = "+chown,+dac_override,+fowner,+kill,+setgid,+setuid"
_PATIENCE_SECONDS = 120
_CONNECT_SECONDS = 5
_REFUSED = re.compile("AUTHENTICATE:100[34]|Failed to authenticate|PERMISSION DENIED|DENIED. from server")
_NO_QUEUE = re.compile("Couldn.t contact the condor_collector|Can.t find address|no record of schedd")

Ad = dict[str, Any]


class CondorError(CumulusError):
    """HTCondor's own words. It may have done what was asked all the same."""


class UnreachableError(CondorError):
    """The head cannot be reached."""


class RefusedError(CondorError):
    """The head does not take our token."""


def program(name: str) -> str:
    """Debian keeps the daemons in an sbin that is not on a user's PATH."""
    anchor = shutil.which("condor_version")
    near = [str(Path(anchor).resolve().parent.parent / folder) for folder in ("bin", "sbin")] if anchor else []
    if found := shutil.which(name, path=os.pathsep.join(near)):
        return found
    raise CumulusError(f"A pool needs HTCondor's {name}, which is not on the PATH. {INSTALL}")


def unprivileged(*argv: str) -> list[str]:
    """As root, HTCondor would want accounts of its own, and refuses to submit. So it goes by another number."""
    if os.getuid():
        return list(argv)
    keeping = [f"--inh-caps={_CAPABILITIES}", f"--ambient-caps={_CAPABILITIES}", "--securebits=+no_setuid_fixup"]
    return ["setpriv", f"--reuid={_NOBODY}", f"--regid={_NOBODY}", "--keep-groups", *keeping, *argv]


def privileged(*argv: str) -> list[str]:
    """For what HTCondor starts: the inverse of `unprivileged`."""
    return (
        list(argv) if os.getuid() else ["setpriv", "--reuid=0", "--regid=0", "--keep-groups", "--inh-caps=-all", *argv]
    )


def write_secret(path: Path, content: bytes) -> None:
    """HTCondor reads a key or a token only from a file that is its own."""
    with replacing(path, 0o600) as stream:
        stream.write(content)
        if os.getuid() == 0:
            os.fchown(stream.fileno(), _NOBODY, _NOBODY)


def quoted(text: str) -> str:
    """As a ClassAd's string."""
    return json.dumps(text, ensure_ascii=False)


def run(name: str, *arguments: str, settings: Mapping[str, str], **options: Any) -> str:
    """The command's standard output. No configuration file of the machine's or the user's is read."""
    environment = {"CONDOR_CONFIG": "ONLY_ENV", "PATH": os.environ.get("PATH", os.defpath)}
    environment |= {f"_CONDOR_{key}": value for key, value in (SHARED_SETTINGS | dict(settings)).items()}
    environment |= {key: os.environ[key] for key in ["LD_LIBRARY_PATH"] if key in os.environ}
    try:
        result = subprocess.run(
            unprivileged(program(name), *arguments),
            env=environment,
            capture_output=True,
            errors="replace",
            **{"input": "", "timeout": _PATIENCE_SECONDS, "cwd": "/", **options},
        )
    except subprocess.TimeoutExpired:
        raise UnreachableError(f"HTCondor's {name} got no answer in {_PATIENCE_SECONDS} s.") from None
    if result.returncode:
        words = " ".join(f"{result.stderr} {result.stdout}".split())
        raise (RefusedError if _REFUSED.search(words) else CondorError)(f"HTCondor's {name} says: {words[:500]}")
    return str(result.stdout)


def route_to(host: str, port: int) -> tuple[str, str]:
    """The head's IP address, and that of this machine which leads there. Nothing is sent."""
    try:
        with socket.socket(type=socket.SOCK_DGRAM) as probe:
            probe.connect((host, port))
            return probe.getpeername()[0], probe.getsockname()[0]
    except OSError as error:
        raise UnreachableError(f"The pool's head, {host}, cannot be reached from here ({error}).") from None


class Head:
    """The head's HTCondor, as the holder of the tokens in a folder sees it."""

    def __init__(self, host: str, port: int, tokens: Path) -> None:
        self._host, self._port, self._tokens = host, port, tokens

    def submit(self, description: Mapping[str, object], *flags: str, folder: Path) -> int:
        """The id of a new job, whose files are named from `folder`."""
        lines = "".join(f"{key} = {value}\n" for key, value in description.items())
        text = f"transfer_executable = false\nexecutable = /bin/true\n{lines}queue\n"
        answer = self._to_queue("condor_submit", "-terse", *flags, "-", input=text, cwd=folder, timeout=None)
        return int(answer.partition(".")[0])

    def jobs(self, constraint: str, attributes: Iterable[str]) -> list[Ad]:
        query = ["-allusers", "-constraint", constraint, "-json", "-attributes", ",".join(attributes)]
        return list(json.loads(self._to_queue("condor_q", *query).strip() or "[]"))

    def machines(self, attributes: Iterable[str], constraint: str = "true") -> list[Ad]:
        query = ["-constraint", f"PartitionableSlot && {constraint}", "-json", "-attributes", ",".join(attributes)]
        return list(json.loads(run("condor_status", *query, settings=self._settings()).strip() or "[]"))

    def act(self, command: str, job_ids: Iterable[int], **options: Any) -> None:
        if listed := [f"{job_id}.0" for job_id in job_ids]:
            self._to_queue(command, *listed, **options)

    def _to_queue(self, name: str, *arguments: str, **options: Any) -> str:
        try:
            return run(name, "-name", QUEUE, *arguments, settings=self._settings(), **options)
        except CondorError as error:
            if not _NO_QUEUE.search(str(error)):
                raise
        self.machines(["Name"], "false")  # Only this command tells a refusal from a head that is starting.
        raise UnreachableError("The pool's head answers, but its queue is not running yet.")

    def _settings(self) -> dict[str, str]:
        """It knocks first, since HTCondor's commands take minutes to give up."""
        try:
            with socket.socket() as knock:
                knock.settimeout(_CONNECT_SECONDS)
                knock.connect((self._host, self._port))
                theirs, ours = knock.getpeername()[0], knock.getsockname()[0]
        except OSError as error:
            problem = f"The pool's head at {self._host}:{self._port} does not answer ({error})."
            raise UnreachableError(f"{problem} Check the network, and `cumulus pool status` on the head.") from None
        return {
            "COLLECTOR_HOST": f"{theirs}:{self._port}",
            "NETWORK_INTERFACE": ours,
            "SEC_TOKEN_DIRECTORY": str(self._tokens),
            "USE_SHARED_PORT": "false",
        }
