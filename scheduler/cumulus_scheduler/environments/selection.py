"""Which files may travel: the user's patterns, clutter and secrets."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from cumulus.errors import InputError
from cumulus.storage.home import Home

_CLUTTER = re.compile(r"\.(git|hg|svn|tox|cumulus|ipynb_checkpoints|DS_Store|\w+_cache)|__pycache__|node_modules")
_SECRET_FILE = re.compile(
    r"\.env([._-].*|rc)?|.*\.(env|pem|key|p12|pfx|ppk|jks|keystore)|id_(rsa|dsa|ecdsa|ed25519).*"
    r"|\.(netrc|pypirc|npmrc|pgpass|git-credentials)|credentials(\.json)?|kaggle\.json|secrets?\.(json|toml|ya?ml)",
    re.IGNORECASE,
)
_SECRET_FOLDERS = {".ssh", ".aws", ".azure", ".gnupg", ".kube", ".docker"}
_PRIVATE_KEY = re.compile(rb"-----BEGIN [A-Z ]*PRIVATE KEY")
_LARGEST_KEY_BYTES = 16 * 1024


class Patterns:
    """Patterns as in a .gitignore file: `*` stays in one folder, `**` crosses them, and `!` takes a match back."""

    def __init__(self, name: str, lines: Sequence[str]) -> None:
        if isinstance(lines, str):
            raise InputError(name, lines, "is one string", f"Pass a list, such as [{lines!r}].")
        self.lines = [re.sub(r"^(!?)\./", r"\1/", line) for line in lines]
        self._match: Callable[[str], bool] = lambda _: False
        for line in self.lines:
            if ".." in line.split("/"):
                fix = "Write it relative to the script's folder, or link the files into that folder."
                raise InputError(name, line, "leads out of the script's folder", fix)
        if self.lines:
            import pathspec

            try:
                self._match = pathspec.GitIgnoreSpec.from_lines(self.lines).match_file
            except (ValueError, re.error) as error:
                fix = "Write patterns as in a .gitignore file, such as 'data/*.csv'."
                raise InputError(name, list(lines), f"has a bad pattern ({error})", fix) from None

    def matches(self, path: str) -> bool:
        return self._match(path)

    def naming_secrets(self) -> "Patterns":
        """The patterns that ask for a secret on purpose: `.env` and `*.pem` do, `*` and `conf/` do not."""
        names = [line.rpartition("/")[2] for line in self.lines]
        chosen = [
            line
            for line, name in zip(self.lines, names, strict=True)
            if _SECRET_FILE.fullmatch(name.rstrip("*")) or ("." in name and not re.search(r"[*?\[]", name))
        ]
        return Patterns("include_patterns", chosen)


def is_secret(path: Path, size_bytes: int) -> bool:
    """By its name, by the name of what it links to, or by holding a private key."""
    for candidate in {path, path.resolve()} if path.is_symlink() else {path}:
        if _SECRET_FILE.fullmatch(candidate.name) or candidate.parent.name in _SECRET_FOLDERS:
            return True
    return size_bytes <= _LARGEST_KEY_BYTES and path.suffix != ".py" and bool(_PRIVATE_KEY.search(path.read_bytes()))


def is_clutter(path: Path) -> bool:
    """A cache, a repository's own files, an environment or Cumulus's home."""
    if _CLUTTER.fullmatch(path.name):
        return True
    is_environment = any(os.path.exists(path / name) for name in ("pyvenv.cfg", "conda-meta"))  # noqa: PTH110
    return is_environment or (os.path.isdir(path) and path.resolve() == Home.locate().root.resolve())  # noqa: PTH112


def walk(
    folder: Path, above: frozenset[str] = frozenset(), *, skip: Callable[[Path], bool] | None = None
) -> Iterator[Path]:
    """The files under `folder`, through links, without clutter."""
    real = os.path.realpath(folder)
    above = above or frozenset([os.path.realpath(Home.locate().root)])
    if real in above:
        return
    try:
        entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
    except OSError:
        return
    if any(entry.name in ("pyvenv.cfg", "conda-meta") for entry in entries):
        return
    for entry in entries:
        if _CLUTTER.fullmatch(entry.name) or (skip and skip(Path(entry))):
            continue
        if os.path.isdir(entry):  # noqa: PTH112 - unlike the entry's own method, this is False for a loop of links
            yield from walk(Path(entry), above | {real}, skip=skip)
        else:
            yield Path(entry)
