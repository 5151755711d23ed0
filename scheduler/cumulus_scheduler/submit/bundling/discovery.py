"""Following a script's imports and file names to everything local that it needs."""

import ast
import glob
import os
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from cumulus.errors import InputError
from cumulus_scheduler.environments.selection import walk
from cumulus_scheduler.submit.bundling.imports import imported_names, locate
from cumulus_scheduler.submit.bundling.references import (
    UNKNOWN,
    Reference,
    anchored_path,
    find_references,
    looks_like_path,
    use_by_name,
)

_SETTINGS_SUFFIXES = {".yaml", ".yml", ".json", ".toml", ".ini", ".cfg", ".gin", ".sh"}
_LARGEST_SETTINGS_BYTES = 64 * 1024
_LONGEST_PATH = 1024
_SETTING = re.compile(r"""(?:([\w-]+)["']?[ \t]*[:=][ \t]*["']?)?([\w./@+*-]+)(?![\w./@+*-]|["']?[ \t]*[:=])""")
_DOTTED_NAME = re.compile(r"[A-Za-z_]\w*(\.\w+)+")


class Discovery:
    """What a script needs, by where the job will look for it."""

    def __init__(self, script: Path, is_excluded: Callable[[Path], bool], cwd: Path) -> None:
        self.placed: set[Path] = set()
        """Files that are found from the code's own position, and must keep theirs relative to it."""
        self.relative: dict[str, Path] = {}
        """Files that are found from the working folder, by their path from there."""
        self.folders: set[str] = set()
        """Folders that exist now, and that the script writes into."""
        self.searches_beside = False
        """Whether it puts a folder on `sys.path` by a path from its own."""
        self.notes: dict[str, str] = {}
        self.in_arguments: set[Path] = set()
        self._script = script
        self._is_excluded = is_excluded
        self._working_folders = list(dict.fromkeys([script.parent, cwd]))
        self._search_path = [script.parent]
        self._imports: set[str] = set()
        self._references: set[tuple[Reference, Path]] = set()
        self._seen: set[Path] = set()
        self._done: set[object] = set()
        self._writes: set[str] = set()
        self.add(script)

    def add(self, file: Path) -> None:
        self.placed.add(file)
        self._read(file)

    def add_arguments(self, arguments: Sequence[str]) -> None:
        for before, argument in zip(["", *arguments], arguments, strict=False):
            flag, equals, value = argument.partition("=")
            if not equals:
                flag, value = before if before.startswith("-") else "", argument
            for text in {value, *value.split(",")}:
                if use_by_name(flag) == "write":
                    self._references.add((Reference(text, "write"), self._script.parent))
                elif "\0" not in text:
                    # The user typed these, so the folder where they stand comes first.
                    self.in_arguments.update(self._take(text, self._working_folders[::-1]))

    def finish(self) -> None:
        """Follow references until they lead to nothing new."""
        while True:
            progress = len(self._done)
            for name in sorted(self._imports):
                for folder in list(self._search_path):
                    if self._is_new((name, folder)):
                        self._add_module(locate(name, folder))
            fresh = [entry for entry in self._references if self._is_new(entry)]
            for reference, folder in sorted(fresh, key=lambda entry: (entry[0].use != "write", str(entry))):
                self._follow(reference, folder)
            if len(self._done) == progress:
                return

    def _is_new(self, work: object) -> bool:
        is_new = work not in self._done
        self._done.add(work)
        return is_new

    def _add_module(self, module: Path | None) -> None:
        if module is None or not self._is_new(module):
            return
        is_package = (module / "__init__.py").is_file()
        for file in walk(module) if module.is_dir() else [module]:
            if is_package or file.suffix in (".py", ".so"):
                self.add(file)

    def _read(self, file: Path) -> None:
        if file in self._seen:
            return
        self._seen.add(file)
        if file == self._script:
            self._read_python(file, _parse_script(file))
        elif file.suffix in {".py", *_SETTINGS_SUFFIXES} and not self._is_excluded(file) and file.is_file():
            # The job may never load this file, so whether it is valid is for the job to find out.
            with suppress(OSError, SyntaxError, ValueError, RecursionError):
                if file.suffix == ".py":
                    self._read_python(file, _parse(file))
                elif file.stat().st_size <= _LARGEST_SETTINGS_BYTES:
                    self._read_settings(file)

    def _read_python(self, file: Path, tree: ast.Module) -> None:
        nodes = list(ast.walk(tree))
        for level, name in imported_names(nodes):
            if level == 0:
                self._imports.add(name)
            elif level <= len(file.parents):
                self._add_module(locate(name, file.parents[level - 1]))
        with suppress(RecursionError):  # Generated code can nest deeper than we can follow.
            references = find_references(nodes, file, is_script=file == self._script)
            self._references.update((reference, file.parent) for reference in references)

    def _read_settings(self, file: Path) -> None:
        text = re.sub(r"(?m)(^|\s)#.*", "", file.read_text(errors="replace"))
        for key, value in _SETTING.findall(text):
            use = use_by_name(key)
            if (use or looks_like_path(value)) and re.search(r"[^\W\d]", value):
                self._references.add((Reference(value, use or "mention"), file.parent))

    def _follow(self, reference: Reference, beside: Path) -> None:
        text = reference.text
        if len(text) > _LONGEST_PATH or "\n" in text:
            return
        if reference.use == "import" or _DOTTED_NAME.fullmatch(text):
            self._add_import(text)
        if reference.use == "search":
            folders = [Path(anchored_path(text) or base / text) for base in self._working_folders]
            if not text.startswith("/") and UNKNOWN not in text:
                self._search_path += [Path(os.path.normpath(folder)) for folder in folders]
                self.searches_beside |= len(folders) > 1 and os.path.isdir(folders[0]) > os.path.isdir(folders[1])  # noqa: PTH112
        elif reference.use == "write":
            self._note_write(text)
        elif reference.use != "import":
            self._take(text, self._working_folders, beside=beside, unless_written=reference.use == "mention")

    def _add_import(self, name: str) -> None:
        known, unknown, _ = name.partition(UNKNOWN)
        if not unknown:
            self._imports.add(name)
        elif "." in known:
            package = known.rpartition(".")[0]
            modules = (file for base in self._search_path for file in base.joinpath(*package.split(".")).glob("*.py"))
            self._imports.update(f"{package}.{module.stem}" for module in modules)

    def _note_write(self, text: str) -> None:
        known, unknown, _ = (anchored_path(text) or text).partition(UNKNOWN)
        for base in self._working_folders:
            target = Path(os.path.normpath(base / (known.rpartition("/")[0] if unknown else known)))
            self._writes.update(map(str, (target, *target.parents)))
            folder = target if os.path.isdir(target) else target.parent  # noqa: PTH112 - False for too long a name
            if base in folder.parents and os.path.isdir(folder) and not text.startswith("/"):  # noqa: PTH112
                self.folders.add(str(folder.relative_to(base)))

    def _take(
        self, text: str, bases: Sequence[Path], *, beside: Path | None = None, unless_written: bool = False
    ) -> list[Path]:
        """Add what `text` names in the first of `bases` that has it, and return those that are files."""
        anchored = anchored_path(text)
        if anchored is None and not _is_specific(text):
            return []
        for base in [*bases, *filter(None, [beside])]:
            matches = [path for path in _matches(anchored or text, base) if path not in self._script.parents]
            for path in matches:
                name = os.path.relpath(path, base)
                if unless_written and str(path) in self._writes:
                    self.notes[name] = "the script writes it"
                elif anchored is None and name.startswith("../") and base in bases:
                    self.notes[name] = "is above the working folder; name it by an absolute path or from __file__"
                else:
                    self._take_all(path, base if anchored is None and base in bases else None)
            if matches or anchored:
                return [path for path in matches if path.is_file()]
        return []

    def _take_all(self, path: Path, working_folder: Path | None) -> None:
        is_folder = path.is_dir()
        if path.suffix == ".py" and path.parent not in self._search_path:
            self._search_path.append(path.parent)  # It may be run as a script of its own.
        for file in walk(path) if is_folder else [path]:
            if working_folder is None:
                self.placed.add(file)
            else:
                self.relative.setdefault(str(file.relative_to(working_folder)), file)
            # A folder's JSON files are records, often by the thousand, and not settings.
            if not (is_folder and file.suffix == ".json"):
                self._read(file)


def _is_specific(text: str) -> bool:
    """Whether a path is relative, and known well enough to tell its files from all others."""
    first, slash, _ = os.path.normpath(text.replace(UNKNOWN, "?")).partition("/")
    if text.startswith(("/", "~")) or "\0" in text.replace(UNKNOWN, ""):
        return False
    return bool(first.strip("?*.")) or first == ".." or (first == "**" and bool(slash) and not text.endswith("*"))


def _matches(text: str, base: Path) -> Iterator[Path]:
    exact = os.path.normpath(base / text)
    if UNKNOWN not in text and os.path.exists(exact):  # noqa: PTH110 - False for too long a name
        yield Path(exact)
    elif UNKNOWN in text or "*" in text:
        folder, _, name = text.rpartition("/")
        if not name.replace(UNKNOWN, "") and base / folder in (base, *base.parents):
            return  # Any name at all beside the script: that says nothing.
        pattern = re.sub(f"(?:{re.escape(UNKNOWN)})+", "*", text.replace("[", "[[]"))
        for match in sorted(glob.glob(pattern, root_dir=base, recursive=True)):  # noqa: PTH207 - may be absolute
            yield Path(os.path.normpath(base / match))


def _parse(file: Path) -> ast.Module:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return ast.parse(file.read_bytes(), str(file))


def _parse_script(script: Path) -> ast.Module:
    try:
        tree = _parse(script)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            # Some errors, such as a `return` outside a function, are found only after parsing.
            compile(tree, str(script), "exec", dont_inherit=True)
    except SyntaxError as error:
        line = f": {error.text.strip()}" if error.text else ""
        problem = f"has a syntax error on line {error.lineno or 1} ({error.msg}){line}"
        raise InputError("script", str(script), problem, "Correct it and submit again.") from None
    except (ValueError, RecursionError) as error:
        raise InputError("script", str(script), f"is not Python source ({error})", "Name a .py file.") from None
    return tree
