"""Requirements as users write them, turned into lines that mean the same later and from any folder."""

import os
import re
import shlex
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

from cumulus.errors import InputError, suggest
from cumulus.storage.files import expand_home
from cumulus.text.user_files import read_user_text
from cumulus.units import MIB

CONSTRAINT = "--constrain "
"""Starts a line that came from a `-c` file. pip has no such form, so these go back into a file of their own."""

_LARGEST_FILE_BYTES = 4 * MIB
_MOST_LINES = 10_000
_SHORT_OPTIONS = {"-r": "--requirement", "-c": "--constraint", "-e": "--editable", "-f": "--find-links"}
_FLAGS = {"--no-index", "--pre", "--prefer-binary", "--require-hashes"}
_VALUE_OPTIONS = {"-i", "--index-url", "--extra-index-url", "--trusted-host", "--no-binary", "--only-binary"}
_OPTIONS = {*_SHORT_OPTIONS.values(), *_FLAGS, *_VALUE_OPTIONS, "--use-feature"}
_OPTION = re.compile(r"(--[\w-]*|-\w?)[\s=]*(.*)", re.DOTALL)
_URL = re.compile(r"[a-zA-Z][\w+.-]*://")
_LOCAL = re.compile(r"(?P<path>[^;\[]+?)\s*(?P<rest>(\[.*\])?\s*(;.*)?)")
_ARCHIVES = (".whl", ".tar.gz", ".tgz", ".tar.bz2", ".zip")
# The job gets the Cumulus that submitted it. Whatever an index offers under these names would hide that one.
_OURSELVES = ("cumulus", "lightning-cumulus")


def read_requirements(requirements: Sequence[str], file: Path | None) -> list[str]:
    """Check both sources and merge them, with `-r` and `-c` files inlined and local paths as absolute URLs."""
    if isinstance(requirements, str):
        raise InputError("requirements", requirements, "is one string", f"Pass a list, such as [{requirements!r}].")
    lines: list[str] = []
    for entry in requirements:
        if not isinstance(entry, str):
            raise InputError("requirement", entry, "is not text", "Write each as text, such as 'torch>=2.5'.")
        for _, line in _logical_lines(entry):
            lines += _normalise(line, "requirement", Path.cwd(), ())
    if file is not None:
        lines += islice(_read_file(expand_home(file).absolute(), "requirements_file", ()), _MOST_LINES + 1)
    if len(lines) > _MOST_LINES:
        raise InputError("requirements", str(file or lines[0]), f"has over {_MOST_LINES:,} entries", "Check the list.")
    return list(dict.fromkeys(lines))


def without_options(line: str) -> str:
    """A requirement less what may follow it for pip alone, such as `--hash`."""
    return re.split(r"\s+--?[a-zA-Z]", line, maxsplit=1)[0]


def _read_file(file: Path, where: str, above: tuple[Path, ...]) -> Iterator[str]:
    if file.resolve() in above:
        raise InputError(where, str(file), "includes itself", "Remove one of the -r or -c lines.")
    text = read_user_text(file, limit_bytes=_LARGEST_FILE_BYTES, errors="replace", name=where)
    for number, line in _logical_lines(text):
        yield from _normalise(line, f"{file}, line {number}:", file.parent, (*above, file.resolve()))


def _logical_lines(text: str) -> Iterator[tuple[int, str]]:
    pending = ""
    for number, physical in enumerate([*text.splitlines(), ""], 1):
        pending += re.sub(r"(^|\s)#.*", "", physical)
        if pending.endswith("\\"):
            pending = pending[:-1]
            continue
        if pending.strip():
            yield number, pending.strip()
        pending = ""


def _normalise(line: str, where: str, folder: Path, above: tuple[Path, ...]) -> Iterator[str]:
    if "\0" in line:
        raise InputError(where, line, "holds a NUL character", "Save the file as UTF-8.")
    if match := _OPTION.fullmatch(line):
        yield from _normalise_option(_SHORT_OPTIONS.get(match[1], match[1]), match[2], where, folder, above)
    elif requirement := _normalise_requirement(line, where, folder):
        yield requirement


def _normalise_option(option: str, value: str, where: str, folder: Path, above: tuple[Path, ...]) -> Iterator[str]:
    if option not in _OPTIONS:
        raise InputError(where, option, "is not an option of requirements files", suggest(option, _OPTIONS))
    if not value and option not in _FLAGS:
        raise InputError(where, option, "has no value", "Write the value after it, in the same entry.")
    path = value.strip("'\"")
    if option not in _SHORT_OPTIONS.values() or _URL.match(path) or "${" in path:
        yield f"{option} {value}".strip()
    elif option in ("--editable", "--find-links"):
        yield f"{option} {shlex.quote(_local_url(path, where, folder))}"
    else:
        for line in _read_file(folder / expand_home(path), where, above):
            yield line if option == "--requirement" or line.startswith("-") else f"{CONSTRAINT}{line}"


def _normalise_requirement(line: str, where: str, folder: Path) -> str | None:
    from packaging.requirements import InvalidRequirement, Requirement
    from packaging.utils import canonicalize_name

    head = without_options(line)
    # pip fills in ${TOKEN} when it installs, which keeps the value out of the job's record.
    if _URL.match(head) or "${" in head:
        return line
    name = re.split(r"[;\[@]", head, maxsplit=1)[0].strip()
    if name.startswith((".", "~")) or "/" in name or name.endswith(_ARCHIVES):
        return _local_url(head, where, folder) + line[len(head) :]
    try:
        parsed = Requirement(head)
    except InvalidRequirement as error:
        problem = f"is not a requirement ({str(error).splitlines()[0]})"
        raise InputError(where, line, problem, "Write one package an entry, such as 'torch>=2.5'.") from None
    return None if canonicalize_name(parsed.name) in _OURSELVES and not parsed.extras else line


def _local_url(text: str, where: str, folder: Path) -> str:
    match = _LOCAL.fullmatch(text)
    for base in (folder, Path.cwd()):
        if match and (path := base / expand_home(match["path"])).exists():
            # After a URL, pip wants a space on both sides of a marker's semicolon.
            return Path(os.path.normpath(path)).as_uri() + re.sub(r"\s*;\s*", " ; ", match["rest"], count=1)
    raise InputError(where, text, "does not exist", f"Give an absolute path, or one from {folder}.")
