"""The key that a request must carry."""

import secrets
from collections.abc import Mapping

from cumulus.storage.files import read_record, write_record
from cumulus.storage.home import Home
from cumulus.storage.locks import ProcessLock

FORMAT_VERSION = 1


def api_key(home: Home, environment: Mapping[str, str]) -> str:
    """CUMULUS_API_KEY, or else this home's own key, which is made when first needed. Never empty."""
    if key := environment.get("CUMULUS_API_KEY", "").strip():
        return key
    path = home.gateway / "key.json"
    if not path.exists():
        with ProcessLock(home.create().gateway / "key.lock"):
            if not path.exists():
                write_record(path, {"key": secrets.token_urlsafe(32)}, FORMAT_VERSION)
    record = read_record(path, FORMAT_VERSION)
    return str(record["key"]) if record else api_key(home, environment)
