"""What a job and the settings can say about Slurm."""

import re
from dataclasses import dataclass

from cumulus.errors import InputError, suggest
from cumulus.units import parse_size
from cumulus_scheduler.jobs.job import Job
from cumulus_scheduler.options import OptionSet, option

_FREE_PORTS = (20_000, 29_999)  # Below those that Linux gives to outgoing connections.
_OPTION_NAME = re.compile(r"[a-z][a-z0-9-]+")
_PRIORITY_TERMS = ("partition", "qos", "nice")

# Slurm's options that Cumulus sets itself, each with the option of ours that stands for it.
_SET_FOR_BOTH = {
    **dict.fromkeys(["gres", "gpus", "gpus-per-node", "gpus-per-task"], "gpu_count, gpu_type or vram_gb"),
    **dict.fromkeys(["ntasks", "ntasks-per-node", "ntasks-per-gpu"], "gpu_count and launch_ranks"),
    **dict.fromkeys(["output", "error", "chdir", "open-mode", "wait", "test-only"], None),
    "nodes": "num_nodes",
    "nodelist": "include_nodes",
    "exclude": "exclude_nodes",
    "cpus-per-task": "cpus_per_task",
    "export": "env",
}
_SET_FOR_SRUN = {**_SET_FOR_BOTH, "kill-on-bad-exit": None}
_SET_FOR_SBATCH = {
    **_SET_FOR_BOTH,
    **{name: name for name in ("partition", "account", "qos", "constraint", "comment", "array")},
    **dict.fromkeys(["requeue", "no-requeue", "signal", "wrap", "clusters", "parsable", "quiet"], None),
    "job-name": "name",
    "time": "time_limit",
    "mem": "memory_request",
}


@dataclass(frozen=True, kw_only=True)
class SlurmOptions(OptionSet):
    partition: str | None = option(None, "Slurm: the partition, or several with commas between.")
    account: str | None = option(None, "Slurm: the account to charge.")
    qos: str | None = option(None, "Slurm: the quality of service.")
    cpus_per_task: int | None = option(None, "Slurm: CPU cores for each rank, instead of cpus.", ge=1, le=2**16)
    constraint: str | None = option(None, "Slurm: features that the nodes must have, such as 'a100&ib'.")
    include_nodes: list[str] = option([], "Slurm: the only nodes to use, such as 'gpu[01-04]'.")
    exclude_nodes: list[str] = option([], "Slurm: nodes to stay off.")
    comment: str | None = option(None, "Slurm: the job's comment.", max_length=1000)
    port_range: str | list[int] | None = option(None, "Slurm: the ports that ranks may meet on, such as 10000-65000.")
    setup: list[str] = option([], "Slurm: shell lines to run first, such as 'module load cuda'.")
    sbatch_options: dict[str, str | bool] = option({}, "Slurm: more options for sbatch, such as mail-type=END.")
    srun_options: dict[str, str | bool] = option({}, "Slurm: more options for srun, such as cpu-bind=cores.")

    @classmethod
    def of(cls, job: Job) -> "SlurmOptions":
        return cls.among(job.backend_options)

    @property
    def ports(self) -> range:
        given = self.port_range or _FREE_PORTS
        ends = re.split(r"\s*[-,:]\s*", given.strip()) if isinstance(given, str) else [str(end) for end in given]
        numbers = [int(end) for end in ends if re.fullmatch("[0-9]{1,5}", end)]
        if not (len(numbers) == len(ends) == 2 and 1024 <= numbers[0] <= numbers[1] <= 65_535):
            fix = "Give the first and the last, from 1024 to 65535, such as 10000-65000."
            raise InputError("port_range", self.port_range, "is not a range of ports", fix)
        return range(numbers[0], numbers[1] + 1)

    @property
    def extra_sbatch(self) -> dict[str, str | None]:
        return _long_options("sbatch_options", self.sbatch_options, _SET_FOR_SBATCH)

    @property
    def extra_srun(self) -> dict[str, str | None]:
        return _long_options("srun_options", self.srun_options, _SET_FOR_SRUN)

    def check(self) -> None:
        super().check()
        if self.cpus_per_task and getattr(self, "cpus", None):
            problem = "is given together with cpus"
            raise InputError("cpus_per_task", self.cpus_per_task, problem, "Leave one of the two out.")
        _ = self.ports, self.extra_sbatch, self.extra_srun
        for name in ("partition", "account", "qos", "constraint", "comment"):
            _check_one_line(name, getattr(self, name))
        for name in ("include_nodes", "exclude_nodes"):
            for nodes in getattr(self, name):
                if not re.fullmatch(r"\w[\w.,\[\] -]*", nodes):
                    raise InputError(name, nodes, "does not name nodes", "Write names such as 'gpu7' or 'gpu[01-04]'.")
        if any("\0" in line for line in self.setup):
            raise InputError("setup", self.setup, "has a NUL character", "Remove it.")


@dataclass(frozen=True, kw_only=True)
class SlurmSettings(OptionSet):
    slurm_partition: str | None = option(None, "The partition of jobs that name none.")
    slurm_account: str | None = option(None, "The account of jobs that name none.")
    slurm_qos: str | None = option(None, "The quality of service of jobs that name none.")
    slurm_setup: str | list[str] = option("", "Shell lines to run before every job, such as 'module load cuda'.")
    slurm_scratch: str | None = option(None, "A shared folder for job folders and installed requirements.")
    slurm_gpu_memory: dict[str, str] = option({}, 'A table of sizes by GPU type or node feature: volta = "32Gi".')
    slurm_priorities: dict[str, dict[str, str]] = option(
        {}, 'A table of what applies from each priority up: 8 = { partition = "urgent", qos = "high", nice = 0 }.'
    )
    slurm_pick_node: bool = option(False, "Whether Cumulus chooses the node too, and not only the kind of GPU.")
    slurm_poll_seconds: float = option(30.0, "The fewest seconds between two looks at Slurm's queue.", ge=0.1)

    def priority_terms(self, priority: int) -> dict[str, str]:
        """Those of the highest row that `priority` reaches."""
        reached = [row for row in self.slurm_priorities if int(row) <= priority]
        return self.slurm_priorities[max(reached, key=int)] if reached else {}

    def setup_lines(self, options: SlurmOptions) -> list[str]:
        standing = self.slurm_setup.splitlines() if isinstance(self.slurm_setup, str) else self.slurm_setup
        return [*standing, *options.setup]

    def check(self) -> None:
        super().check()
        for name in ("slurm_partition", "slurm_account", "slurm_qos"):
            _check_one_line(name, getattr(self, name))
        if self.slurm_scratch and not self.slurm_scratch.startswith(("/", "~", "$")):
            raise InputError("slurm_scratch", self.slurm_scratch, "is a relative path", "Start it with /, ~ or $.")
        for size in self.slurm_gpu_memory.values():
            parse_size("slurm_gpu_memory", size)
        for row, terms in self.slurm_priorities.items():
            if not re.fullmatch("[1-9]|10", row):
                raise InputError("slurm_priorities", row, "is not a priority", "Use a whole number from 1 to 10.")
            for name, value in terms.items():
                if name not in _PRIORITY_TERMS:
                    raise InputError("slurm_priorities", name, "is unknown", suggest(name, _PRIORITY_TERMS))
                if name == "nice" and not re.fullmatch("-?[0-9]{1,9}", value):
                    raise InputError("slurm_priorities", value, "is not a nice value", "Use a whole number.")
                _check_one_line("slurm_priorities", value)


def _check_one_line(name: str, value: str | None) -> None:
    if value is not None and not value.isprintable():
        raise InputError(name, value, "has control characters", "Use one line of text.")


def _long_options(group: str, given: dict[str, str | bool], ours: dict[str, str | None]) -> dict[str, str | None]:
    """By Slurm's long names. A switch has the value None, and is written as true or with no value."""
    options = {}
    for key, value in given.items():
        name, text = key.removeprefix("--").replace("_", "-"), str(value)
        if not _OPTION_NAME.fullmatch(name):
            raise InputError(group, key, "is not a long option's name", "Write one such as mail-type.")
        # Slurm takes any unambiguous beginning of a name for the name.
        if taken := min((full for full in ours if full.startswith(name)), key=len, default=None):
            raise InputError(group, key, "is set by Cumulus", f"Use {ours[taken]}." if ours[taken] else "Leave it out.")
        _check_one_line(group, text)
        if text.lower() != "false":
            options[name] = None if text.lower() in ("", "true") else text
    return options
