"""Keeps the values of a job's variables, and the passwords in URLs, out of text that others may read."""

import re
from collections.abc import Iterable

from cumulus.errors import hide_passwords

# Blanking every "1", "INFO" or "0.001" would ruin a log and protect nothing.
_SHORTEST_SECRET = 6
_DECIMAL = re.compile(r"-?\d{0,4}(\.\d+|(\.\d*)?e-?\d+)", re.IGNORECASE)


def secrets_among(values: Iterable[str]) -> list[str]:
    """Longest first, since one may contain another."""
    lines = {line for value in values for line in value.splitlines()}
    secrets = [line for line in lines if len(line) >= _SHORTEST_SECRET and not _DECIMAL.fullmatch(line)]
    return sorted(secrets, key=len, reverse=True)


def redacted(text: str, secrets: Iterable[str]) -> str:
    for secret in secrets:
        text = text.replace(secret, "[hidden]")
    return hide_passwords(text)
