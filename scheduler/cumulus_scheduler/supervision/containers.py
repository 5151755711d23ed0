"""Where an attempt's commands run: on the host, or each in a container of the job's `worker_image`.

An image is an environment here, not a sandbox. Its containers share the host's network, memory and process ids, so that
ranks find each other, loader workers have shared memory, and the driver's figures name the right processes.
"""

import csv
import hashlib
import importlib.util
import io
import os
import re
import shlex
import signal
import subprocess
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import psutil

from cumulus.errors import CumulusError
from cumulus.storage.files import replacing
from cumulus.storage.home import Home
from cumulus.vram import STARTUP_FOLDER
from cumulus_scheduler.environments.images import APPTAINERS, split_mount
from cumulus_scheduler.jobs.attempts import AttemptFiles, Launch
from cumulus_scheduler.jobs.folder import JobFolder
from cumulus_scheduler.jobs.job import Job
from cumulus_scheduler.supervision.commands import Command, mps_folder
from cumulus_scheduler.supervision.devices import UncertainGpuError, as_uuids
from cumulus_scheduler.supervision.process_tree import descendants

_PACKAGES = ("cumulus", "cumulus_predictor", "cumulus_scheduler", "lightning_cumulus")
_OURS, _SPARE = "/opt/cumulus/packages", "/opt/cumulus/spare"
_PATIENCE_SECONDS = 60

# The rest of the submitter's variables describe the host, such as its PATH, and would mislead programs in the image.
_PASSED_ON = re.compile(
    r"(AWS|AZURE|CUMULUS|FSSPEC|GLOO|MLFLOW|NCCL|PET|PYTORCH|SLURM|TORCH|TORCHELASTIC|WANDB)_\w+"
    r"|CUDA_(DEVICE_ORDER|MPS_\w+|VISIBLE_DEVICES)|TP_SOCKET_IFNAME"
    r"|HF_(TOKEN|ENDPOINT)|PIP_(EXTRA_)?INDEX_URL|(?i:(https?|no)_proxy)|INSIDE_CUMULUS_JOB|PYTHONUNBUFFERED|TZ|USER"
    r"|MASTER_(ADDR|PORT)|(LOCAL_|GROUP_|NODE_)?RANK|(LOCAL_)?WORLD_SIZE|OMP_NUM_THREADS",
    re.ASCII,
)


class Worker:
    """The host, where a command runs as it is. Enter it around all of an attempt's commands."""

    def __init__(self, job: Job) -> None:
        self.python, self._is_wrapped = job.python, bool(job.spec.command or job.spec.worker_image)
        self.cache = Home.locate().cache

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        pass

    def wrap(self, command: Command, folder: Path) -> Command:
        """What to start, so that `command` runs in `folder`."""
        # The programs that its requirements install lie beside its Python.
        programs, search_path = str(Path(command.python).parent), os.get_exec_path(command.environment)
        if programs not in search_path:
            search_path.insert(0, programs)
        return replace(command, environment={**command.environment, "PATH": os.pathsep.join(search_path)})

    def installer(self, requirements: list[str], result: Path) -> list[str]:
        """The command that writes to `result` the path of a Python which has them."""
        module = "cumulus_scheduler.environments.requirements"
        return [self.python, "-m", module, str(self.cache), str(result), "--", *requirements]

    def status(self, code: int) -> int:
        """The command's own exit status, negative for a signal. A shell or a runtime reports one as 128 more."""
        return 128 - code if self._is_wrapped and code - 128 in signal.valid_signals() else code

    def processes(self) -> list[psutil.Process]:
        return descendants()

    def first_processes(self, started: list[int]) -> list[int]:
        """The ids of the commands themselves, from those of what was started."""
        return started


class ContainerWorker(Worker):
    def __init__(self, folder: JobFolder, job: Job, launch: Launch) -> None:
        super().__init__(job)
        assert job.container_runtime
        assert job.spec.worker_image
        self._folder, self._job, self._launch = folder, job, launch
        self._runtime, self._image = job.container_runtime, job.spec.worker_image
        self._files = AttemptFiles(folder, launch.attempt, launch.node_rank).path
        self._label = f"cumulus.job={job.job_id}.{launch.node_rank}"
        self._gpu_ids = [] if job.simulated else launch.gpu_ids
        self._own_environment = dict(os.environ)
        self.python = "python"
        self.cache = self.cache / "images" / hashlib.sha256(self._image.encode()).hexdigest()[:20]

    def __enter__(self) -> None:
        (self.cache / "home").mkdir(parents=True, exist_ok=True)
        if self._launch.attempt > 1:
            self._remove_containers()  # A supervisor that was killed could not.

    def __exit__(self, *_: object) -> None:
        self._remove_containers()
        for path in self._files.glob("container-*"):
            path.unlink(missing_ok=True)

    def wrap(self, command: Command, folder: Path) -> Command:
        # In a file, because a command line is public and `env` holds secrets.
        script = self._files / f"container-{command.rank}.sh"
        with replacing(script, 0o600) as stream:
            stream.write(os.fsencode("\n".join(self._script_lines(command, folder, script.with_suffix(".pid")))))
        options = [f"--mount={_csv(mount)}" for mount in self._mounts(command.environment)]
        options += self._job.container_options
        if self._runtime in APPTAINERS:
            flags = ["--cleanenv", "--no-home", f"--pwd={folder}", *(["--nv"] if self._gpu_ids else [])]
            argv = [self._runtime, "exec", *flags, *options, self._image, "/bin/sh", str(script)]
        else:
            argv = [self._runtime, "run", *self._engine_flags(), *options, self._image, str(script)]
        return Command(argv, self._for_runtime(command.environment), command.rank)

    def processes(self) -> list[psutil.Process]:
        """Docker's are its engine's children, not ours."""
        found = set(descendants())
        for pid in self.first_processes([]):
            with suppress(psutil.Error):
                found.update([psutil.Process(pid), *descendants(pid)])
        return list(found)

    def first_processes(self, started: list[int]) -> list[int]:
        pids = []
        for pid_file in self._files.glob("container-*.pid"):
            with suppress(ValueError):
                pids.append(int(pid_file.read_text()))
        return pids

    def _script_lines(self, command: Command, folder: Path, pid_file: Path) -> Iterator[str]:
        given, named = command.environment, self._job.env_names
        variables = {name: value for name, value in given.items() if name in named or _PASSED_ON.fullmatch(name)}
        entries = given.get("PYTHONPATH", "").split(os.pathsep)
        shared = [entry for entry in entries if entry.startswith(str(self.cache))]
        if shared and "PYTHONPATH" not in named:
            yield f'export PYTHONPATH={shlex.quote(":".join(shared))}"${{PYTHONPATH:+:$PYTHONPATH}}"'
        if self._gpu_ids and self._runtime not in APPTAINERS:
            del variables["CUDA_VISIBLE_DEVICES"]  # It is shown only its own GPUs, under new numbers.
        variables.pop("CUMULUS_HOME", None)
        if "PYTHONPATH" in variables:
            variables["PYTHONPATH"] = variables["PYTHONPATH"].removeprefix(str(STARTUP_FOLDER)).lstrip(os.pathsep)
        # The image's own home may not be ours to write, and what is downloaded there should last.
        defaults = {"HOME": str(self.cache / "home"), "USER": "cumulus"}
        variables = {**defaults, **variables, "CUMULUS_ARTIFACTS": "/artifacts"}
        startup = f"{_OURS}/{STARTUP_FOLDER.relative_to(_package_folder('cumulus').parent)}"
        python, (program, *arguments) = command.python, command.argv

        yield f"echo $$ > {shlex.quote(str(pid_file))}"
        yield f"cd {shlex.quote(str(folder))} || exit"
        yield from (f"export {name}={shlex.quote(value)}" for name, value in variables.items())
        yield f'export PYTHONPATH="{startup}:{_OURS}${{PYTHONPATH:+:$PYTHONPATH}}"'
        if python == self.python:
            yield 'set -- "$(command -v python3 || command -v python)"'
            yield '[ -n "$1" ] || { echo "The image has no python3 or python on its PATH." >&2; exit 127; }'
        else:
            yield f"set -- {shlex.quote(python)}"
            yield 'export PATH="${1%/*}:$PATH"'
        # Checkpoints need fsspec. The host's is lent only to an image without one, whose s3fs it might not suit.
        lacks_fsspec = "import importlib.util, sys; sys.exit(importlib.util.find_spec('fsspec') is not None)"
        yield f'"$1" -c {shlex.quote(lacks_fsspec)} && PYTHONPATH="$PYTHONPATH:{_SPARE}"'
        first = '"$1"' if program == python else shlex.quote(program)
        yield f"exec {first} {shlex.join(arguments)}\n"

    def _mounts(self, environment: dict[str, str]) -> Iterator[list[str]]:
        from cumulus_scheduler.environments.venvs import local_paths

        same_place = [self._folder.path, self.cache, *local_paths(self._job.spec.requirements)]
        if self._job.storage_url:
            from cumulus.storage.locations import Location

            if storage := Location.parse("storage", self._job.storage_url).local_path:
                storage.mkdir(parents=True, exist_ok=True)
                same_place.append(storage)
        if self._gpu_ids and mps_folder(environment).exists():
            same_place.append(mps_folder(environment))

        mounts = {path: (path, is_read_only) for path, is_read_only in map(split_mount, self._job.spec.mounts)}
        mounts.update({str(path): (str(path), False) for path in same_place})
        mounts.update({f"{_OURS}/{name}": (str(_package_folder(name)), True) for name in _PACKAGES})
        mounts[f"{_SPARE}/fsspec"] = (str(_package_folder("fsspec")), True)
        mounts["/artifacts"] = (str(self._folder.artifacts), False)
        for target, (source, is_read_only) in sorted(mounts.items()):
            yield ["type=bind", f"source={source}", f"destination={target}", *(["ro"] if is_read_only else [])]

    def _engine_flags(self) -> list[str]:
        gpu_ids = self._gpus_for_engine()
        flags = [f"--label={self._label}", "--entrypoint=/bin/sh", "--stop-timeout=0"]
        flags += ["--network=host", "--ipc=host", "--pid=host"]
        flags.append("--security-opt=label=disable")  # Or SELinux keeps it from the job's own folder.
        # What the job writes must be its owner's. Without a root engine, a container's root is that owner.
        if self._runtime == "podman":
            return [*flags, "--rm", "--user=0:0", *(f"--device=nvidia.com/gpu={gpu_id}" for gpu_id in gpu_ids)]
        # No --rm: with it, a Docker client whose engine is Podman 4 reports a killed script as status 0.
        is_rootless = "rootless" in self._ask("info", "--format={{.SecurityOptions}}")
        flags.append("--user=0:0" if is_rootless else f"--user={os.getuid()}:{os.getgid()}")
        if not is_rootless:
            flags += [f"--group-add={group}" for group in os.getgroups()]
        return [*flags, f'--gpus="device={",".join(gpu_ids)}"'] if gpu_ids else flags

    def _gpus_for_engine(self) -> list[str]:
        try:
            return as_uuids(self._gpu_ids)
        except UncertainGpuError as error:
            problem = f"{self._runtime} needs the UUID of GPU {','.join(self._gpu_ids)}, which cannot be told. {error}"
            raise CumulusError(f"{problem} Apptainer needs none: set container_runtime to it.") from None

    def _for_runtime(self, environment: dict[str, str]) -> dict[str, str]:
        """`env` is meant for the script. Its HOME or PATH would send the runtime astray."""
        kept = {name: value for name, value in environment.items() if name not in self._job.env_names}
        return {**self._own_environment, **kept}

    def _remove_containers(self) -> None:
        """Killing the runtime's client leaves its container. Apptainer has only processes, which are ours."""
        if self._runtime not in APPTAINERS and (
            containers := self._ask("ps", "--all", "--quiet", f"--filter=label={self._label}").split()
        ):
            self._ask("rm", "--force", *containers)

    def _ask(self, *arguments: str) -> str:
        """Its complaints go to the supervisor's log."""
        with suppress(OSError, subprocess.TimeoutExpired):
            return subprocess.run(
                [self._runtime, *arguments],
                env=self._for_runtime(self._folder.environment()),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                text=True,
                timeout=_PATIENCE_SECONDS,
            ).stdout
        return ""


def worker_for(folder: JobFolder, job: Job, launch: Launch) -> Worker:
    return ContainerWorker(folder, job, launch) if job.spec.worker_image else Worker(job)


def _package_folder(name: str) -> Path:
    spec = importlib.util.find_spec(name)
    assert spec is not None
    return Path(str(spec.origin)).parent


def _csv(fields: list[str]) -> str:
    """All three runtimes read a mount as a row of CSV, so a path may have commas and colons."""
    row = io.StringIO()
    csv.writer(row, lineterminator="").writerow(fields)
    return row.getvalue()
