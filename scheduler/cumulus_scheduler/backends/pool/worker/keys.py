"""Looking for what the pool's jobs should not be able to read."""

from contextlib import suppress
from pathlib import Path

from cumulus.storage.home import Home
from cumulus_scheduler.backends.pool.roles import Role

_FILES = (".aws/credentials", ".kube/config", ".netrc", ".git-credentials", ".cache/huggingface/token")
_HEAD_BYTES = 200


def private_keys(account: Path, home: Home) -> list[Path]:
    """In the usual places of that account's folder, and the pool's own in that home."""
    found = [path for name in _FILES if (path := account / name).is_file()]
    found += [path for kind in ("head", "member") for path in Role(home, kind).tokens.glob("*")]
    found += account.glob(".gnupg/private-keys-v1.d/*")
    for path in (*account.glob(".ssh/**/*"), *account.glob("*.pem"), *account.glob("*.key")):
        with suppress(OSError):
            if path.is_file():
                with path.open("rb") as stream:
                    found += [path] * (b"PRIVATE KEY" in stream.read(_HEAD_BYTES))
    return sorted(found)
