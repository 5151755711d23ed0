"""This site's measured profiles: what the predictor learns from."""

from collections.abc import Iterable
from pathlib import Path

from cumulus.files import append_lines, decode_record, encode_record
from cumulus.home import Home
from cumulus.vram.profile import Profile

FORMAT_VERSION = 1


class History:
    """One profile a line, only ever appended to, which unlike SQLite is safe in a home on NFS."""

    def __init__(self, path: Path | None = None) -> None:
        self.path = path or Home.locate().create().history

    def add(self, profiles: Iterable[Profile]) -> None:
        """Adding a profile again is harmless: the last line with an id is the one that counts."""
        if lines := b"".join(encode_record(profile.to_dict(), FORMAT_VERSION) for profile in profiles):
            append_lines(self.path, lines)

    def profiles(self, fingerprint: str | None = None) -> list[Profile]:
        """All profiles, or those of one fingerprint, oldest first."""
        if not self.path.exists():
            return []
        needle = (fingerprint or "").encode()
        found: dict[str, Profile] = {}
        with self.path.open("rb") as lines:
            for line in lines:
                if needle not in line:
                    continue
                try:
                    profile = Profile.from_dict(decode_record(line, FORMAT_VERSION, self.path))
                except (ValueError, TypeError):
                    continue  # Its writer was killed part-way.
                if fingerprint in (None, profile.fingerprint):
                    found[profile.id] = profile
        return list(found.values())
