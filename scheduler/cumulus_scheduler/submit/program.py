"""What a job runs, and the snapshot that it runs in."""

import ast
import logging
import os
import re
import shlex
import shutil
import sys
from contextlib import suppress
from dataclasses import replace
from itertools import takewhile
from pathlib import Path

from cumulus.errors import CumulusError, InputError, suggest
from cumulus.storage.files import expand_home
from cumulus_scheduler.jobs.spec import VARIABLE, JobSpec
from cumulus_scheduler.submit.bundling.code import Bundle, collect, find_script, is_within
from cumulus_scheduler.submit.bundling.project import Project, find_root
from cumulus_scheduler.supervision.relay import SHELLS

SHELL_SUFFIXES = (".sh", ".bash", ".sbatch", ".slurm")
_LARGEST_NAMELESS_SCRIPT_BYTES = 2**20
_FOR_THE_SHELL = re.compile(r"[|&;<>()$`*?~#\n]")
_SEVERAL_COMMANDS = re.compile(r"[|&;#\n]")
_TAKES_ARGUMENTS = re.compile(r"\$\{?[@*1-9]|getopts")
_ASSIGNMENT = re.compile(r"\w+=")
_READ_VARIABLE = re.compile(r"env(?:iron)?\b\W*(?:get\W*)?(\w+)")
_USES_HYDRA = re.compile(r"^\s*(import|from) .*\bhydra", re.MULTILINE)

logger = logging.getLogger("cumulus")


def take_along(spec: JobSpec, limit_bytes: int) -> tuple[JobSpec, Bundle]:
    """The spec as it runs in the snapshot, with absolute paths in `data`."""
    named = None if spec.project is None else _folder("project", spec.project)
    cwd = _folder("cwd", spec.cwd or (named if named and not Path.cwd().is_relative_to(named) else "."))
    if named and not cwd.is_relative_to(named):
        raise InputError("cwd", str(cwd), f"is outside the project {named}", "Name a folder in it.")
    root, given_data = named or find_root(cwd), [_data_path(text, cwd) for text in spec.data]
    data = [path for path in dict.fromkeys(given_data) if not any(other in path.parents for other in given_data)]
    project = Project(
        root=root or cwd,
        cwd=cwd,
        include=spec.include_patterns,
        exclude=spec.exclude_patterns,
        data=data,
        limit_bytes=limit_bytes,
    )
    words = [*spec.args, *(value for values in spec.sweep.values() for value in values)]
    script = None if spec.script is None else find_script(cwd / expand_home(spec.script) if spec.cwd else spec.script)
    if script is not None and script.suffix not in SHELL_SUFFIXES:
        _check_is_python(script)
        alone = collect(
            script,
            include=project.include,
            exclude=project.exclude,
            args=words,
            data=data,
            cwd=cwd,
            limit_bytes=limit_bytes,
        )
        bundle = _in_its_project(script, alone, project, is_named=named is not None) if root else alone
        spec = replace(spec, script=str(bundle.script), sweep=_with_overrides(spec.sweep, alone, ""))
    else:
        if root is None and Path.home().is_relative_to(cwd):
            fix = "Go to the project's folder, or name it as project."
            raise InputError("cwd", str(cwd), "is too wide to take along", fix)
        variables, command = _words([os.path.relpath(script, cwd)] if script else spec.command, cwd)
        bundle = project.for_command([*command, *words])
        sweep = _with_overrides(spec.sweep, bundle, " ".join(command))
        spec = replace(spec, script=None, command=command, env={**spec.env, **variables}, sweep=sweep)
        spec.check()
        spec = _passing_arguments_on(spec, cwd)
    for text, path in zip(spec.data, given_data, strict=True):
        if not expand_home(text).is_absolute() and not is_within(path, bundle.links.values()):
            raise InputError("data", text, "is outside the snapshot", f"Have the job use its absolute path, {path}.")
    return replace(spec, data=list(map(str, data))), bundle


def check_program(spec: JobSpec, bundle: Bundle) -> None:
    """For a command that runs on this machine's packages, as they are."""
    program = spec.argv(sys.executable)[0]
    if "/" in program and not program.startswith("/"):
        if Path(os.path.normpath(bundle.start / program)) in bundle.sources or bundle.links:
            return
        raise InputError("command", program, "is not in the snapshot", "Check the path, or give an absolute one.")
    folders = [str(Path(sys.executable).parent), *os.get_exec_path({**os.environ, **spec.env})]
    if not shutil.which(program, path=os.pathsep.join(folders)):
        known = [path.name for path in Path(folders[0]).iterdir()]
        fix = f"{suggest(program, known)} If a package brings it, list that in requirements."
        raise InputError("command", program, "is not on the PATH", fix)


def name_of(spec: JobSpec) -> str:
    """That of the script or module that it runs, or else of the program and its subcommand."""
    words = [str(spec.script)] if spec.script else list(spec.command)
    if files := [word for word in words if word.endswith((".py", *SHELL_SUFFIXES)) or word == spec.script]:
        return Path(files[0]).stem
    if "-m" in words[:-1]:
        return words[words.index("-m") + 1]
    return " ".join([Path(words[0]).name, *filter(str.isidentifier, words[1:2])])


def _check_is_python(script: Path) -> None:
    """Settings and data can pass for Python that does nothing, and would then succeed."""
    if script.suffix == ".py":
        return
    with script.open("rb") as stream, suppress(SyntaxError, ValueError, RecursionError, MemoryError):
        nodes = ast.walk(ast.parse(stream.read(_LARGEST_NAMELESS_SCRIPT_BYTES)))
        if any(isinstance(node, ast.Call | ast.Import | ast.ImportFrom) for node in nodes):
            return
    fix = "Give a .py file, or a command after --. `cumulus submit` also reads job files in YAML, JSON and TOML."
    raise InputError("script", str(script), "is not a Python script", fix)


def _in_its_project(script: Path, alone: Bundle, project: Project, *, is_named: bool) -> Bundle:
    if not alone.root.is_relative_to(project.root) and is_named:
        raise InputError(
            "project", str(project.root), f"does not hold all that {script.name} needs", f"Name {alone.root}."
        )
    if not alone.root.is_relative_to(project.root):
        return alone
    try:
        return project.around(script, alone)
    except InputError as error:
        if is_named:
            raise
        logger.warning("Taking only what %s is seen to need. The %s", script.name, error)
        return alone


def _words(command: list[str] | str, cwd: Path) -> tuple[dict[str, str], list[str]]:
    """The variables that stand before it, and the rest."""
    if isinstance(command, str) and _FOR_THE_SHELL.search(line := command.strip()):
        is_simple = not (_SEVERAL_COMMANDS.search(line) or _TAKES_ARGUMENTS.search(line))
        return {}, ["bash", "-e", "-o", "pipefail", "-c", f'{line} "$@"' if is_simple else line]
    try:
        words = shlex.split(command) if isinstance(command, str) else command
        variables = list(takewhile(_ASSIGNMENT.match, words))
        program, *others = words[len(variables) :]
    except ValueError:
        raise CumulusError("The command names no program, or has a quote that is not closed. Correct it.") from None
    first = [program]
    if program.endswith(SHELL_SUFFIXES) and (file := cwd / program).is_file():
        is_runnable = os.access(file, os.X_OK) and file.read_bytes().startswith(b"#!")
        first = [program if "/" in program else f"./{program}"] if is_runnable else ["bash", program]
    return dict(word.split("=", 1) for word in variables), [*first, *others]


def _passing_arguments_on(spec: JobSpec, cwd: Path) -> JobSpec:
    """A shell drops the arguments that its lines do not use, and all tasks of a sweep would then be the same."""
    words, swept = list(spec.command), [name.rstrip("=") for name in spec.sweep if not VARIABLE.fullmatch(name)]
    is_shell = Path(words[0]).name in SHELLS
    is_line = is_shell and len(words) > 2 and bool(re.fullmatch("-[a-z]*c", words[-2]))
    files = [cwd / word for word in words[: 1 + is_shell] if word.endswith(SHELL_SUFFIXES) and (cwd / word).is_file()]
    lines = words[-1] if is_line else files[0].read_text(errors="replace") if files else "$@"
    if (dropped := swept or spec.args * is_line) and not _TAKES_ARGUMENTS.search(lines):
        fix = 'Write "$@" where it belongs, or sweep a variable such as LEARNING_RATE.'
        raise InputError("sweep" if swept else "args", dropped[0], "would not reach the program", fix)
    return replace(spec, command=[*words, words[0]]) if is_line else spec  # That is its $0.


def _with_overrides(sweep: dict[str, list[str]], bundle: Bundle, command: str) -> dict[str, list[str]]:
    """For code that imports Hydra, `seed` is an override, unless a variable of that name is read."""
    if not (doubtful := [name for name in sweep if VARIABLE.fullmatch(name) and not name.isupper()]):
        return sweep
    files = (file for name, file in bundle.sources.items() if name.suffix in (".py", ".yaml", ".yml"))
    text = "\n".join(file.read_text(errors="replace") for file in files)
    if not _USES_HYDRA.search(text):
        return sweep
    scripts = (
        file.read_text(errors="replace") for name, file in bundle.sources.items() if name.suffix in SHELL_SUFFIXES
    )
    read = {*_READ_VARIABLE.findall(text), *re.findall(r"\$\{?(\w+)", "\n".join([command, *scripts]))}
    overrides = [name for name in doubtful if name not in read]
    return {f"{name}=" if name in overrides else name: values for name, values in sweep.items()}


def _folder(option: str, given: str | Path) -> Path:
    if not os.path.isdir(path := os.path.normpath(expand_home(given).absolute())):  # noqa: PTH112
        raise InputError(option, str(given), "is not a folder", "Check the path.")
    return Path(path)


def _data_path(text: str, cwd: Path) -> Path:
    path = Path(os.path.normpath(cwd / expand_home(text)))
    if not os.path.exists(path):  # noqa: PTH110
        raise InputError("data", text, "does not exist", f"Give a path from {cwd}, or an absolute one.")
    if cwd.is_relative_to(path):
        raise InputError("data", text, "holds the folder that the job runs in", "Name only the data's own folder.")
    return path
