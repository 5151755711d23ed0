"""Who has been invited, and the tokens that let them in."""

import base64
import json
import secrets
from dataclasses import asdict, dataclass, field

from cumulus.errors import InputError, suggest
from cumulus.storage.files import read_record, write_record
from cumulus.storage.locks import ProcessLock
from cumulus_scheduler.backends.pool import condor
from cumulus_scheduler.backends.pool.configuration import signing_settings
from cumulus_scheduler.backends.pool.roles import NAME, PLACER, Invitation, Kind, Role, identity

FORMAT_VERSION = 1
_WRITE = ("READ", "WRITE")
_ADVERTISE = ("READ", "ADVERTISE_STARTD", "ADVERTISE_MASTER")


@dataclass(frozen=True)
class Invited:
    kind: Kind
    name: str
    token: str = field(repr=False)
    jobs_token: str | None = field(default=None, repr=False)
    """With this a member's running jobs send back what they write."""
    is_revoked: bool = False


class Roll:
    def __init__(self, head: Role) -> None:
        self._head, self._path = head, head.path / "roll.json"
        self._lock = ProcessLock(head.path / "roll.lock")

    def found(self) -> None:
        """Make the key that signs all tokens, and the head's own. A head that was here before keeps its key."""
        if not (key := self._head.path / "keys" / "POOL").exists():
            condor.write_secret(key, secrets.token_hex(32).encode())
        condor.write_secret(self._head.tokens / "token", self._token("condor@pool", ()).encode() + b"\n")
        condor.write_secret(self._head.path / "placer-tokens" / "token", self._token(PLACER, _WRITE).encode() + b"\n")

    def invite(self, name: str, kind: Kind) -> Invitation:
        """Asked again, it gives the same invitation."""
        if not NAME.fullmatch(name):
            fix = "Use up to 40 small letters, digits, hyphens and underscores."
            raise InputError("name", name, "will not do in a pool", fix)
        terms = self._head.terms()
        with self._lock:
            if (entry := self.current(kind).get(name)) is None:
                if kind == "worker":
                    entry = Invited(kind, name, self._token(identity("worker", name), _ADVERTISE))
                else:
                    own, of_jobs = (self._token(identity(whose, name), _WRITE) for whose in ("member", "jobs"))
                    entry = Invited(kind, name, own, of_jobs)
                self._write([*self._entries(), entry])
        return Invitation(kind=kind, name=name, host=terms.host, port=terms.port, token=entry.token)

    def revoke(self, name: str, kind: Kind) -> None:
        with self._lock:
            if (found := self.current(kind).get(name)) is None:
                fix = suggest(name, known) if (known := self.current(kind)) else "There is none."
                raise InputError(kind, name, "has no invitation", fix)
            gone = Invited(kind, name, found.token, found.jobs_token, is_revoked=True)
            self._write([gone if entry == found else entry for entry in self._entries()])

    def current(self, kind: Kind) -> dict[str, Invited]:
        return {entry.name: entry for entry in self._entries() if entry.kind == kind and not entry.is_revoked}

    def revoked(self) -> list[str]:
        """The ids of their tokens."""
        tokens = [token for entry in self._entries() if entry.is_revoked for token in (entry.token, entry.jobs_token)]
        return [json.loads(base64.urlsafe_b64decode(f"{token.split('.')[1]}=="))["jti"] for token in tokens if token]

    def _entries(self) -> list[Invited]:
        return [Invited(**entry) for entry in (read_record(self._path, FORMAT_VERSION) or {}).get("entries", ())]

    def _write(self, entries: list[Invited]) -> None:
        write_record(self._path, {"entries": list(map(asdict, entries))}, FORMAT_VERSION)

    def _token(self, user: str, levels: tuple[str, ...]) -> str:
        limits = [word for level in levels for word in ("-authz", level)]
        settings = signing_settings(self._head) | {"NETWORK_INTERFACE": "127.0.0.1"}
        return condor.run("condor_token_create", "-identity", user, *limits, settings=settings).strip()
