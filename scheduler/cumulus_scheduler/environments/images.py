"""Choosing, at submit, the container runtime for a `worker_image`, and the name that it knows the image by."""

import re
import shutil
import subprocess
from collections.abc import Sequence

from cumulus.errors import CumulusError, InputError
from cumulus.storage.files import expand_home

# Podman first: where both are installed, `docker` is often Podman under another name.
RUNTIMES = ("podman", "docker", "apptainer", "singularity")
APPTAINERS = RUNTIMES[2:]

_REFERENCE = re.compile(r"([a-z][a-z-]*://)?[A-Za-z0-9][\w.:/@+-]*", re.ASCII)
_PATIENCE_SECONDS = 60


class NoRuntimeError(CumulusError):
    """Says what stands in the way of each."""


def find_runtime(wanted: str | None, among: Sequence[str] = RUNTIMES) -> str:
    """The one that is `wanted`, or else the first that works here."""
    obstacles = []
    for runtime in [wanted] if wanted else among:
        if (obstacle := _obstacle(runtime)) is None:
            return runtime
        obstacles.append(f"{runtime} {obstacle}")
    raise NoRuntimeError("; ".join(obstacles))


def choose_runtime(image: str | None, wanted: str | None) -> tuple[str | None, str | None]:
    """A runtime that can read `image`, and its name for the image. A job on the host has neither."""
    if image is None:
        return None, None
    is_path = "://" not in image and (image.endswith(".sif") or image.startswith(("/", ".", "~")))
    path = expand_home(image).absolute() if is_path else None
    if path is not None and not path.exists():
        raise InputError("worker_image", image, "does not exist", "Give the path of an Apptainer image.")
    if path is None and not _REFERENCE.fullmatch(image):
        fix = "Write it like 'pytorch/pytorch:2.5.1-cuda12.4-cudnn9-runtime', or give the path of a .sif file."
        raise InputError("worker_image", image, "is not an image's name", fix)
    name = image.removeprefix("docker://")
    able = APPTAINERS if path is not None or "://" in name else RUNTIMES
    if wanted and wanted not in able:
        fix = f"Name an image in a registry, or change the setting container_runtime from {wanted!r}."
        raise InputError("worker_image", image, "is one that only Apptainer runs", fix)

    try:
        runtime = find_runtime(wanted, able)
    except NoRuntimeError as error:
        problem = f"needs a container runtime, and none works here: {error}"
        fix = "Install Podman, Docker or Apptainer, or leave worker_image out to run on the host."
        raise InputError("worker_image", image, problem, fix) from None
    if runtime in APPTAINERS:
        return runtime, str(path or (name if "://" in name else f"docker://{name}"))
    return runtime, _with_registry(name) if runtime == "podman" else name


def resolve_mounts(mounts: Sequence[str]) -> list[str]:
    """With absolute paths, all of which exist."""
    resolved = []
    for mount in mounts:
        text, is_read_only = split_mount(mount)
        if not text or "\0" in text or not (path := expand_home(text).absolute()).exists():
            fix = "Give a path on the host, such as '/data' or '/data:ro'. The container has it at the same place."
            raise InputError("mounts", mount, "does not exist", fix)
        resolved.append(f"{path}:ro" if is_read_only else str(path))
    return resolved


def split_mount(mount: str) -> tuple[str, bool]:
    """Its path, and whether it is read-only."""
    return mount.removesuffix(":ro"), mount.endswith(":ro")


def _obstacle(runtime: str) -> str | None:
    if shutil.which(runtime) is None:
        return "is not installed"
    # Docker's client is often there without an engine, or without the right to use it.
    answer = _ask(runtime, "version")
    if answer is None:
        return "does not answer"
    if answer.returncode:
        return f"says {(answer.stderr.strip().splitlines() or ['nothing, and fails'])[-1]!r}"
    return None


def _with_registry(name: str) -> str:
    """Docker takes a short name to be Docker Hub's. Podman would ask, and a job has no terminal."""
    first, slash, _ = name.partition("/")
    if slash and (first == "localhost" or "." in first or ":" in first):
        return name
    answer = _ask("podman", "image", "exists", name)
    return name if answer is not None and answer.returncode == 0 else f"docker.io/{name}"


def _ask(*argv: str) -> "subprocess.CompletedProcess[str] | None":
    try:
        return subprocess.run(
            argv, stdin=subprocess.DEVNULL, capture_output=True, errors="replace", timeout=_PATIENCE_SECONDS
        )
    except (OSError, subprocess.TimeoutExpired):
        return None
