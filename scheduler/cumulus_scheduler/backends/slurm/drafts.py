"""The batch script, and the options that go with it."""

import math
import re
import shlex
import time
import uuid
from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from itertools import groupby

from cumulus.units import MIB
from cumulus_scheduler.backends.slurm.choice import Bounds, Choice, choose
from cumulus_scheduler.backends.slurm.commands import compress_nodes, expand_nodes
from cumulus_scheduler.backends.slurm.inventory import Inventory
from cumulus_scheduler.backends.slurm.ledger import Ledger, LoginPlan, Ticket
from cumulus_scheduler.backends.slurm.options import SlurmOptions
from cumulus_scheduler.jobs.job import Job
from cumulus_scheduler.placement.records import Request

_BATCH_MODULE = "cumulus_scheduler.backends.slurm.batch"
# For the supervisor to record the attempt, and the batch process to requeue it.
_WINDING_UP_SECONDS = 30


@dataclass(frozen=True)
class BatchDraft:
    """What one job, or some tasks of one array, will be submitted as."""

    job: Job
    plan: LoginPlan
    choice: Choice
    ticket: Ticket
    terms: dict[str, str | None]

    @classmethod
    def make(
        cls, job: Job, plan: LoginPlan, inventory: Inventory, request: Request, priority: int, drained: Set[str]
    ) -> "BatchDraft":
        """Raises InputError if no node could ever run it."""
        own, settings = SlurmOptions.of(job), plan.settings
        terms: dict[str, str | None] = {}
        by_priority = settings.priority_terms(priority)
        for name in ("partition", "account", "qos"):
            standing = getattr(settings, f"slurm_{name}") or plan.environment.get(f"SBATCH_{name.upper()}")
            terms[name] = getattr(own, name) or by_priority.get(name) or standing
        terms["nice"] = by_priority.get("nice")
        bounds = Bounds(
            partitions=terms["partition"].split(",") if terms["partition"] else (),
            included=expand_nodes(own.include_nodes),
            excluded={*expand_nodes(own.exclude_nodes), *(drained & {host.name for host in inventory.hosts})},
            constraint=own.constraint,
        )
        choice = choose(inventory, job, request, bounds)
        ticket = Ticket(
            token=uuid.uuid4().hex[:12],
            issued_at=time.time(),
            description=choice.description,
            shards=choice.shards,
            share_bytes=choice.share_bytes,
            is_capped=choice.is_capped,
            largest_gpu_bytes=choice.largest_gpu_bytes,
            pinned_nodes=list(choice.free_nodes) if settings.slurm_pick_node and not job.array_id else [],
        )
        return cls(job, plan, choice, ticket, terms)

    def options(self, ledgers: Sequence[Ledger], *, held: bool = False) -> list[str]:
        job, spec, choice, common = self.job, self.job.spec, self.choice, ledgers[0].common
        own = SlurmOptions.of(job)
        extra, limit = own.extra_sbatch, spec.time_limit_seconds
        values = {
            "job-name": job.name.removesuffix(f"[{job.task_index}]") if job.array_id else job.name,
            "comment": own.comment,
            **self.terms,
            "time": limit and str(math.ceil(limit / 60)),
            "nodes": str(spec.num_nodes),
            "ntasks-per-node": "1",
            "cpus-per-task": None if "cpus-per-gpu" in extra else str(choice.cpus),
            "mem": f"{math.ceil(choice.ram_bytes / MIB)}M" if choice.ram_bytes else None,
            "gres": None if choice.is_per_task else choice.gres,
            "tres-per-task": f"gres/{choice.gres}" if choice.is_per_task else None,
            "constraint": own.constraint or choice.feature,
            "nodelist": ",".join(self.ticket.pinned_nodes),
            "exclude": compress_nodes(choice.excluded),
            "array": job.array_id and _indices(ledgers) + (f"%{spec.max_concurrent}" if spec.max_concurrent else ""),
            "signal": f"TERM@{warning_seconds(job)}",
            "chdir": str(common),
            "output": f"../../{job.array_id}_%a/slurm/slurm.log" if job.array_id else "slurm.log",
            "open-mode": "append",
            "export": "ALL",
        }
        if extra.keys() & {"mem-per-cpu", "mem-per-gpu"}:
            del values["mem"]
        switches = dict.fromkeys(["requeue", "hold"] if held else ["requeue"])
        return flags({**{name: str(value) for name, value in values.items() if value}, **switches, **extra})

    def script(self, ledgers: Sequence[Ledger], *, held: bool = False) -> str:
        common, setup = ledgers[0].common, self.plan.settings.setup_lines(SlurmOptions.of(self.job))
        job_id = f'"{self.job.array_id}_$SLURM_ARRAY_TASK_ID"' if self.job.array_id else self.job.job_id
        folder = f"{shlex.quote(str(common.parents[1]))}/{job_id}"
        lines = [
            "#!/bin/bash",
            *(f"#SBATCH {_directive(option)}" for option in self.options(ledgers, held=held)),
            "",
            "cumulus_batch() {",
            f"    cd {shlex.quote(str(common))}",
            f'    exec {shlex.quote(self.job.python)} -m {_BATCH_MODULE} {folder} {self.ticket.token} "$@"',
            "}",
            *(["trap 'cumulus_batch \"$BASH_COMMAND\"' ERR", *setup] if setup else []),
            "cumulus_batch",
        ]
        return "".join(f"{line}\n" for line in lines)


def warning_seconds(job: Job) -> int:
    """How long before its time limit a job is told to save. Slurm may tell it up to a minute earlier still."""
    return round(min(job.grace_seconds + _WINDING_UP_SECONDS, (job.spec.time_limit_seconds or math.inf) / 2, 65_535))


def flags(options: Mapping[str, str | None]) -> list[str]:
    return [f"--{name}" if value is None else f"--{name}={value}" for name, value in options.items()]


def _directive(option: str) -> str:
    """sbatch has its own quoting, in which a backslash escapes everywhere."""
    name, equals, value = option.partition("=")
    if re.search(r"""[\s"'#\\]""", value):
        value = '"' + re.sub(r'(["\\])', r"\\\1", value).replace("\n", " ") + '"'
    return f"{name}{equals}{value}"


def _indices(ledgers: Sequence[Ledger]) -> str:
    return ",".join(_spans(sorted(int(ledger.folder.run_id.partition("_")[2]) for ledger in ledgers)))


def _spans(numbers: Sequence[int]) -> Iterator[str]:
    for _, run in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]):
        first, *rest = (number for _, number in run)
        yield f"{first}-{rest[-1]}" if rest else str(first)
