"""Cached virtual environments that add packages on top of this interpreter's own.

This runs inside images too, so it needs only the standard library.
"""

import hashlib
import importlib.util
import json
import os
import re
import shutil
import site
import sys
import sysconfig
import tempfile
import venv
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import unquote

from cumulus.storage.files import read_record, write_record
from cumulus.storage.locks import ProcessLock
from cumulus_scheduler.environments.requirement_lines import CONSTRAINT
from cumulus_scheduler.environments.selection import walk
from cumulus_scheduler.environments.tools import run_tool

FORMAT_VERSION = 1
_SYNC_THREADS = 16


def ensure_environment(lines: Sequence[str], cache: Path) -> Path:
    """The Python of an environment that satisfies `lines`, built unless `cache` has one."""
    folder = cache.absolute() / _key(lines)
    if python := _finished(folder):
        return python
    with ProcessLock(folder / "lock"):
        if python := _finished(folder):
            return python
        for abandoned in folder.glob("env-*"):
            shutil.rmtree(abandoned, ignore_errors=True)
        # A new name for every build, because the pip of a killed builder may still be writing to the last one.
        environment = Path(tempfile.mkdtemp(prefix="env-", dir=folder))
        try:
            _create(environment)
            _install(environment, lines)
            _flush(environment)
        except BaseException:
            shutil.rmtree(environment, ignore_errors=True)
            raise
        write_record(folder / "ready.json", {"environment": environment.name}, FORMAT_VERSION)
        return _python(environment)


def local_paths(lines: Sequence[str]) -> list[Path]:
    """The wheels and folders that `lines` install from."""
    return [Path(unquote(path)) for line in lines for path in re.findall(r"(?<![+\w])file://(/[^\s'\[#]*)", line)]


def _python(environment: Path) -> Path:
    return environment / "bin" / "python"


def _finished(folder: Path) -> Path | None:
    record = read_record(folder / "ready.json", FORMAT_VERSION)
    return python if record and (python := _python(folder / record["environment"])).exists() else None


def _host_folders() -> list[str]:
    user = [site.getusersitepackages()] if site.ENABLE_USER_SITE else []
    return [folder for folder in sys.path if folder in (*user, *site.getsitepackages()) and Path(folder).is_dir()]


def _key(lines: Sequence[str]) -> str:
    """pip skips what the host has, so an environment holds only as long as the host's packages stay the same."""
    host = {folder: sorted(path.name for path in Path(folder).glob("*-info")) for folder in _host_folders()}
    fixed = [line for line in lines if not line.startswith(("--editable", "--find-links"))]
    sources = [entry for path in local_paths(fixed) for entry in _source_state(path)]
    return hashlib.sha256(json.dumps([list(lines), sys.prefix, sys.version, host, sources]).encode()).hexdigest()[:20]


def _source_state(path: Path) -> Iterator[tuple[str, int, int]]:
    for file in walk(path) if path.is_dir() else [path]:
        # Building leaves these in the source folder.
        if file.exists() and not re.match(r"build/|.*\.egg-info/", os.path.relpath(file, path)):
            status = file.stat()
            yield str(file), status.st_size, status.st_mtime_ns


def _create(environment: Path) -> None:
    venv.EnvBuilder(symlinks=True).create(environment)
    scheme = "venv" if "venv" in sysconfig.get_scheme_names() else "posix_prefix"
    packages = Path(sysconfig.get_path("purelib", scheme, {"base": str(environment)}))
    # `system_site_packages` would skip a host that is itself a venv. `addsitedir` also runs the host's .pth files,
    # which editable installs need. Such files are read in order of name, so the host comes last.
    layers = "".join(f"import site; site.addsitedir({folder!a})\n" for folder in _host_folders())
    (packages / "zzz_cumulus_host.pth").write_text(layers)
    if importlib.util.find_spec("pip") is None:
        _run(environment, "ensurepip")


def _install(environment: Path, lines: Sequence[str]) -> None:
    wanted = [line for line in lines if not line.startswith(CONSTRAINT)]
    constraints = [line.removeprefix(CONSTRAINT) for line in lines if line.startswith(CONSTRAINT)]
    for name, content in (("requirements.txt", wanted), ("constraints.txt", constraints)):
        (environment / name).write_text("".join(f"{line}\n" for line in content), encoding="utf-8")
    quietly = ("--disable-pip-version-check", "--no-input", "--progress-bar=off", "--no-warn-script-location")
    _run(environment, "pip", "install", "--no-user", *quietly, "-r", "requirements.txt", "-c", "constraints.txt")


def _run(environment: Path, module: str, *arguments: str) -> None:
    # These would send the packages to another place than the environment.
    elsewhere = ("PIP_TARGET", "PIP_PREFIX", "PIP_ROOT", "PIP_PYTHON")
    variables = {name: value for name, value in os.environ.items() if name not in elsewhere}
    argv = [str(_python(environment)), "-u", "-m", module, *arguments]
    run_tool(argv, environment, variables, f"Installing the requirements failed. {module} said:")


def _flush(environment: Path) -> None:
    """Without this, a power cut could leave an environment that is marked ready and whose files are empty."""

    def flush(file: Path) -> None:
        if file.is_file() and not file.is_symlink():
            with file.open("rb") as stream:
                os.fsync(stream.fileno())

    with ThreadPoolExecutor(_SYNC_THREADS) as pool:
        list(pool.map(flush, environment.rglob("*")))
