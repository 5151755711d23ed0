"""What a job runs, and the snapshot that it runs in."""

import logging
import os
import re
import shlex
import shutil
import sys
from dataclasses import replace
from pathlib import Path

from cumulus.errors import InputError, suggest
from cumulus.storage.files import expand_home
from cumulus_scheduler.jobs.spec import VARIABLE, JobSpec
from cumulus_scheduler.submit.bundling.code import Bundle, collect, find_script
from cumulus_scheduler.submit.bundling.project import Project, find_root

SHELL_SUFFIXES = (".sh", ".bash", ".sbatch", ".slurm")
_FOR_THE_SHELL = re.compile(r"[|&;<>()$`*?~#\n]|^\w+=")
_USES_HYDRA = re.compile(rb"^\s*(import|from) .*\bhydra", re.MULTILINE)

logger = logging.getLogger("cumulus")


def take_along(spec: JobSpec, limit_bytes: int) -> tuple[JobSpec, Bundle]:
    """The spec as it runs in the snapshot, with absolute paths in `data`."""
    named = None if spec.project is None else _folder("project", spec.project)
    cwd = _folder("cwd", spec.cwd or (named if named and not Path.cwd().is_relative_to(named) else "."))
    if named and not cwd.is_relative_to(named):
        raise InputError("cwd", str(cwd), f"is outside the project {named}", "Name a folder in it.")
    root, data = named or find_root(cwd), [_data_path(text, cwd) for text in spec.data]
    data = [path for path in dict.fromkeys(data) if not any(other in path.parents for other in data)]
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
        bundle = _for_script(script, words, project, is_named=named is not None, is_found=root is not None)
        spec = replace(spec, script=str(bundle.script))
    else:
        if root is None and Path.home().is_relative_to(cwd):
            raise InputError(
                "cwd", str(cwd), "is too wide to take along", "Go to the project's folder, or name it as project."
            )
        command = _words([os.path.relpath(script, cwd)] if script else spec.command, cwd)
        bundle, spec = project.for_command([*command, *words]), replace(spec, script=None, command=command)
    return replace(spec, data=list(map(str, data)), sweep=_with_overrides(spec.sweep, bundle)), bundle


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


def _for_script(script: Path, words: list[str], project: Project, *, is_named: bool, is_found: bool) -> Bundle:
    alone = collect(
        script,
        include=project.include,
        exclude=project.exclude,
        args=words,
        data=project.data,
        cwd=project.cwd,
        limit_bytes=project.limit_bytes,
    )
    if not alone.root.is_relative_to(project.root) and is_named:
        raise InputError(
            "project", str(project.root), f"does not hold all that {script.name} needs", f"Name {alone.root}."
        )
    if not (is_found and alone.root.is_relative_to(project.root)):
        return alone
    try:
        return project.around(script, alone)
    except InputError as error:
        if is_named:
            raise
        logger.warning("Taking only what %s is seen to need. The %s", script.name, error)
        return alone


def _words(command: list[str] | str, cwd: Path) -> list[str]:
    if isinstance(command, str) and _FOR_THE_SHELL.search(command.strip()):
        return ["bash", "-c", f'{command.strip()} "$@"', "bash"]
    try:
        program, *others = shlex.split(command) if isinstance(command, str) else command
    except ValueError:
        raise InputError("command", command, "is empty, or has a quote that is not closed", "Correct it.") from None
    if re.match(r"\w+=", program):
        return ["env", program, *others]
    if program.endswith(SHELL_SUFFIXES) and (file := cwd / program).is_file():
        is_runnable = os.access(file, os.X_OK) and file.read_bytes().startswith(b"#!")
        return [program if "/" in program else f"./{program}", *others] if is_runnable else ["bash", program, *others]
    return [program, *others]


def _with_overrides(sweep: dict[str, list[str]], bundle: Bundle) -> dict[str, list[str]]:
    """In a Hydra project, `seed` is an override, unless the code reads a variable of that name."""
    if not (doubtful := [name for name in sweep if VARIABLE.fullmatch(name) and not name.isupper()]):
        return sweep
    texts = [file.read_bytes() for name, file in bundle.sources.items() if name.suffix in (".py", ".yaml", ".yml")]
    if not any(map(_USES_HYDRA.search, texts)):
        return sweep
    variables = {
        name for name in doubtful for text in texts if re.search(rf"env(iron)?\b\W*(get\W*)?{name}\b".encode(), text)
    }
    return {
        f"{name}=" if name in doubtful and name not in variables else name: values for name, values in sweep.items()
    }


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
