"""This site's measured profiles: what the predictor learns from."""

import fcntl
import json
import os
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from cumulus.errors import CumulusError, NewerFormatError
from cumulus.profiles.profile import Profile
from cumulus.storage.files import append_lines, decode_record, encode_record
from cumulus.storage.home import Home

FORMAT_VERSION = 1

_TAIL_BYTES = 2**20


class History:
    """One profile a line. No line ever moves, which unlike SQLite is safe in a home on NFS."""

    def __init__(self, path: Path | None = None) -> None:
        self.path = path or Home.locate().history

    def add(self, profiles: Iterable[Profile]) -> int:
        """Returns how many it took. A stand-in GPU's are left out here, whoever brings them.

        Adding a profile again is harmless: the last line with an id is the one that counts.
        """
        lines = [encode_record(vars(profile), FORMAT_VERSION) for profile in profiles if not profile.is_stand_in]
        if lines:
            self._refuse_if_newer()
            Home(self.path.parent).create()
            append_lines(self.path, b"".join(lines))
        return len(lines)

    def profiles(self, fingerprint: str | None = None, *, containing: str | None = None) -> list[Profile]:
        """All profiles, or those of one fingerprint, oldest first.

        `containing` keeps those that have this text as some value, and saves parsing the others.
        """
        wanted = fingerprint or containing
        needle = json.dumps(wanted).encode() if wanted else b""
        try:
            with self.path.open("rb") as lines:
                found = {profile.id: profile for profile in self._parse(line for line in lines if needle in line)}
        except FileNotFoundError:
            return []
        return [profile for profile in found.values() if fingerprint in (None, profile.fingerprint)]

    def newest(self) -> list[Profile]:
        """The last few hundred or so that were added, at a cost that does not grow with the history."""
        return list({profile.id: profile for profile in self._parse(self._last_lines())}.values())

    def remove(self, ids: Collection[str]) -> None:
        """Their lines are overwritten with blanks where they are, so that no writer loses what it appends meanwhile."""
        self._refuse_if_newer()
        with suppress(FileNotFoundError), self.path.open("r+b") as stream:
            fcntl.lockf(stream, fcntl.LOCK_EX)
            start = 0
            for line in stream:
                if any(profile.id in ids for profile in self._parse([line])):
                    os.pwrite(stream.fileno(), b" " * len(line.rstrip(b"\n")), start)
                start += len(line)
            os.fsync(stream.fileno())

    def _parse(self, lines: Iterable[bytes]) -> Iterator[Profile]:
        for line in lines:
            try:
                if (profile := Profile.from_dict(decode_record(line, FORMAT_VERSION, self.path))).is_sound:
                    yield profile
            except NewerFormatError:
                raise
            except (CumulusError, ValueError, TypeError, RecursionError):
                continue  # It was removed or damaged, or its writer was killed part-way.

    def _refuse_if_newer(self) -> None:
        """No release appends after a later one's lines, so the last whole line has the highest version."""
        next(self._parse(reversed(self._last_lines())), None)

    def _last_lines(self) -> list[bytes]:
        with suppress(FileNotFoundError), self.path.open("rb") as stream:
            stream.seek(max(0, stream.seek(0, os.SEEK_END) - _TAIL_BYTES))
            return stream.readlines()
        return []
