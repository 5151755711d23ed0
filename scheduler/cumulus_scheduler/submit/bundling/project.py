"""The snapshot of a whole project: what git does not ignore, and what the job names besides."""

import os
import re
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

from cumulus.errors import InputError
from cumulus_scheduler.environments.selection import Patterns, is_clutter, walk
from cumulus_scheduler.submit.bundling.code import EXCLUDED, Bundle, is_within, size_or_obstacle, too_large

MOST_FILES = 100_000
_BETWEEN_NAMES = re.compile(r"""[\s=<>|&;()"']+""")
_MARKS = ((".project-root", ".git"), ("pyproject.toml", "setup.py"))


def find_root(folder: Path) -> Path | None:
    """The nearest repository, or else the nearest Python project. A home folder that git tracks is none."""
    above = [path for path in (folder, *folder.parents) if not Path.home().is_relative_to(path)]
    return next((path for marks in _MARKS for path in above if any((path / mark).exists() for mark in marks)), None)


@dataclass(frozen=True, kw_only=True)
class Project:
    root: Path
    cwd: Path
    include: Sequence[str]
    exclude: Sequence[str]
    data: Sequence[Path]
    limit_bytes: int

    def for_command(self, words: Sequence[str]) -> Bundle:
        """A file that git ignores travels if a word or a pattern names it, and a folder only by a pattern."""
        included = Patterns("include_patterns", self.include)
        texts = {text for word in words for text in (word, word.partition("=")[2], *_BETWEEN_NAMES.split(word))}
        paths = (Path(os.path.normpath(self.cwd / text)) for text in texts if not text.startswith("/"))
        named = {path for path in paths if self.root in path.parents and os.path.isfile(path)}  # noqa: PTH113
        matching = [file for file in walk(self.cwd) if included.matches(self._from_cwd(file))] if self.include else []
        secrets = included.naming_secrets()
        named.update(file for file in matching if secrets.matches(self._from_cwd(file)))
        more = {file.relative_to(self.root): file for file in (*named, *matching)}
        return self._bundle(None, self.cwd, more, named, {}, ())

    def around(self, script: Path, found: Bundle) -> Bundle:
        """With all that was `found` for the script alone, where the script will look for it."""
        project = replace(self, cwd=found.root) if found.needs_own_folder else self
        start = project.cwd.relative_to(self.root)
        more = {file.relative_to(self.root): file for file in found.sources.values() if self.root in file.parents}
        if found.needs_own_folder:
            more |= {start / name: file for name, file in found.sources.items()}
        folders = [start / name for name in found.folders]
        bundle = project._bundle(script, script.parent, more, set(more.values()), dict(found.left_out), folders)
        if found.needs_own_folder:
            taken = [*bundle.sources, *bundle.folders, *bundle.links]
            links = {start / name: path for name, path in found.links.items()}
            free = {name: path for name, path in links.items() if not any(is_within(other, [name]) for other in taken)}
            return replace(bundle, links={**bundle.links, **free})
        return bundle

    def _bundle(
        self,
        script: Path | None,
        patterns_from: Path,
        more: dict[Path, Path],
        named: set[Path],
        left_out: dict[str, str],
        folders: Sequence[Path],
    ) -> Bundle:
        excluded = Patterns("exclude_patterns", self.exclude)
        links = {path.relative_to(self.root): path for path in self.data if self.root in path.parents}
        own = list(islice(_unignored(self.root, self.data), MOST_FILES + 1))
        if len(own) > MOST_FILES:
            fix = "Use its data in place with the option data, or name a smaller folder as project."
            raise InputError("project", str(self.root), f"has over {MOST_FILES:,} files", fix)
        # Building a package leaves files in it that git ignores, such as _version.py and extensions.
        packages = [file.parent for file in own if file.name == "__init__.py"]
        own += [file for folder in packages for file in folder.iterdir() if file.suffix in (".py", ".so")]
        sources, sizes = {}, {}
        for name, file in sorted(({file.relative_to(self.root): file for file in own} | more).items()):
            if is_within(name, links):
                continue
            if file != script and any(map(excluded.matches, (str(name), os.path.relpath(file, patterns_from)))):
                left_out[str(name)] = EXCLUDED
            elif isinstance(size := size_or_obstacle(file, file in named), str):
                left_out[str(name)] = size
            else:
                sources[name], sizes[name] = file, size
        if sum(sizes.values()) > self.limit_bytes:
            raise too_large("project", self.root, sizes, self.limit_bytes)
        taken = {name.parts[0] for name in (*sources, *links)}
        for path in self.root.iterdir():
            if path.name not in taken and not is_clutter(path) and not (path.is_dir() and not any(path.iterdir())):
                left_out.setdefault(path.name, "is ignored; name it in data or in include_patterns to have it")
        return Bundle(
            root=self.root,
            script=script and Path(os.path.relpath(script, self.cwd)),
            start=self.cwd.relative_to(self.root),
            sources=sources,
            folders=tuple(name for name in folders if name not in sources and not is_within(name, links)),
            size_bytes=sum(sizes.values()),
            left_out=dict(sorted(left_out.items())),
            links=links,
            is_project=True,
        )

    def _from_cwd(self, file: Path) -> str:
        return str(file.relative_to(self.cwd))


def _unignored(root: Path, data: Sequence[Path]) -> Iterator[Path]:
    """Git knows its own rules best. Without it, the .gitignore in the root counts."""
    names = None
    if (root / ".git").exists() or find_root(root) not in (None, root):
        with suppress(OSError, subprocess.CalledProcessError):
            argv = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
            names = subprocess.run(argv, cwd=root, capture_output=True, check=True).stdout.split(b"\0")[:-1]
    if not names:
        rules = root / ".gitignore"
        lines = rules.read_text("utf-8-sig", "replace").splitlines() if rules.is_file() else []
        ignored = Patterns(".gitignore", [line for line in lines if ".." not in line.split("/")])

        def is_skipped(path: Path) -> bool:
            return path in data or ignored.matches(f"{path.relative_to(root)}{'/' * path.is_dir()}")

        yield from walk(root, skip=is_skipped)
        return
    is_clean = {root: True}
    for path in (root / os.fsdecode(name) for name in names):
        for part in reversed([path, *path.parents][: len(path.parts) - len(root.parts)]):
            if part not in is_clean:
                is_clean[part] = is_clean[part.parent] and part not in data and not is_clutter(part)
        if is_clean[path] and path.is_dir():  # A submodule, or a link.
            yield from _unignored(path, data) if (path / ".git").exists() else walk(path)
        elif is_clean[path] and os.path.lexists(path):
            yield path
