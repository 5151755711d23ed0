"""What a home is in a pool. It can be the head, a worker and a member at once, and has a folder for each."""

import base64
import json
import os
import re
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Literal

from cumulus.errors import CumulusError, InputError
from cumulus.storage.files import check_format, read_as, write_record
from cumulus.storage.home import Home

FORMAT_VERSION = 1
NAME = re.compile(r"[a-z0-9][a-z0-9_-]{0,39}")
PLACER = "placer@pool"

Kind = Literal["head", "worker", "member"]
KINDS: tuple[Kind, ...] = ("head", "worker", "member")

_INVITATION = "cumulus-pool-"
# Enough to find programs, drivers and packages. The rest of an account's variables may be its secrets.
_KEPT = re.compile(
    r"PATH|HOME|USER|LOGNAME|LANG|LC_\w+|TZ|LD_LIBRARY_PATH|XDG_RUNTIME_DIR|CUDA_(HOME|MPS_\w+)|CUMULUS_(?!API_KEY)\w+"
    r"|HF_(HOME|HUB_CACHE|HUB_OFFLINE|ENDPOINT)|PIP_\w+|SSL_CERT_\w+|REQUESTS_CA_BUNDLE|(?i:(https?|no)_proxy)"
    r"|\w+_DISABLE_TELEMETRY|AWS_EC2_METADATA_DISABLED|PYTHONPATH|(CONTAINERS|NCCL|NVIDIA|NVML)_\w+"
)


def identity(kind: Literal["member", "worker", "jobs"], name: str) -> str:
    """Who HTCondor takes a token's holder to be. "jobs" is for the attempts of that member's jobs."""
    return f"{kind}-{name}@pool"


def named(user: str) -> tuple[str, str]:
    """The inverse of `identity`."""
    kind, _, name = user.removesuffix("@pool").partition("-")
    return kind, name


def machine_environment() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if _KEPT.fullmatch(name)}


@dataclass(frozen=True, kw_only=True)
class Invitation:
    kind: Kind
    name: str
    host: str
    port: int
    token: str = field(repr=False)

    def __str__(self) -> str:
        fields = json.dumps([FORMAT_VERSION, self.kind, self.name, self.host, self.port, self.token])
        return _INVITATION + base64.urlsafe_b64encode(fields.encode()).decode().rstrip("=")

    @classmethod
    def parse(cls, text: str) -> "Invitation":
        """Mail and chat programs break long lines."""
        try:
            encoded = "".join(text.split()).removeprefix(_INVITATION)
            version, *fields = json.loads(base64.urlsafe_b64decode(f"{encoded}=="))
            check_format(version, FORMAT_VERSION, "The invitation")
            kind, name, host, port, token = fields
            if kind not in KINDS[1:] or not NAME.fullmatch(name):
                raise ValueError(kind)
            return cls(kind=kind, name=name, host=str(host), port=int(port), token=str(token))
        except (ValueError, TypeError):
            fix = f"Paste the whole line that `cumulus pool invite` printed, which starts with {_INVITATION}."
            raise InputError("invitation", f"{text[: len(_INVITATION)]}...", "is not whole", fix) from None


@dataclass(frozen=True, kw_only=True)
class Terms:
    """What was settled when the role was taken."""

    name: str
    host: str
    port: int
    environment: dict[str, str] = field(default_factory=dict)
    """For its daemons and jobs, so that they are the same however they are started again."""
    is_confined: bool = False

    @property
    def address(self) -> str:
        return f"{self.host}:{self.port}"


@dataclass(frozen=True)
class Role:
    home: Home
    kind: Kind

    @property
    def path(self) -> Path:
        return self.home.pool / self.kind

    @property
    def tokens(self) -> Path:
        return self.path / "tokens"

    @property
    def logs(self) -> Path:
        return self.path / "log"

    @property
    def is_taken(self) -> bool:
        return self._record.exists()

    def take(self, terms: Terms) -> None:
        write_record(self._record, asdict(terms), FORMAT_VERSION)

    def give_up(self) -> None:
        self._record.unlink()

    def terms(self) -> Terms:
        if terms := read_as(Terms, self._record, FORMAT_VERSION):
            return terms
        fixes = {
            "head": "Do this on the machine where `cumulus pool create` was run.",
            "worker": "To lend its GPUs, join with an invitation from `cumulus pool invite NAME --worker`.",
            "member": "To submit, join with an invitation from `cumulus pool invite NAME`.",
        }
        raise CumulusError(f"{self.home.root} is not a pool's {self.kind}. {fixes[self.kind]}")

    @property
    def _record(self) -> Path:
        return self.path / "terms.json"
