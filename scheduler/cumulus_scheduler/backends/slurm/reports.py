"""Slurm's jobs and nodes as the client tells of them."""

from collections.abc import Mapping

from cumulus_scheduler.backends.slurm.inventory import Host
from cumulus_scheduler.backends.slurm.ledger import Entry
from cumulus_scheduler.jobs.job import Job
from cumulus_scheduler.jobs.lifecycle import HELD_REASON
from cumulus_scheduler.jobs.reports import GpuReport, JobReport, JobStatus, NodeReport


def job_report(job: Job, entry: Entry, slurm_reasons: Mapping[str, str]) -> JobReport:
    is_placed = entry.status != "pending"
    return JobReport(
        job_id=job.job_id,
        name=job.name,
        status=JobStatus(entry.status),
        reason=_reason(entry, slurm_reasons),
        priority=entry.priority,
        submitted_at=job.submitted_at,
        started_at=entry.started_at,
        ended_at=entry.ended_at,
        attempt=entry.attempt,
        evictions=entry.evictions,
        held=entry.held,
        exit_code=entry.exit.exit_code if entry.exit and entry.ended_at else None,
        nodes=entry.nodes if is_placed else [],
        gpus=entry.gpus if is_placed else [],
        vram_bytes=entry.ticket.share_bytes if entry.ticket else entry.request.vram_bytes,
        simulated=job.simulated,
        array_id=job.array_id,
    )


def node_report(host: Host, running: Mapping[str, Entry], is_drained: bool) -> NodeReport:
    """`running` has this user's jobs. Slurm does not say cheaply which GPUs each has, so they are fitted in."""
    left = [card.taken for card in host.cards]
    parts: list[dict[str, float]] = [{} for _ in host.cards]
    for job_id, entry in running.items():
        if host.name not in entry.nodes or entry.ticket is None:
            continue
        share = entry.ticket.share_bytes if entry.ticket.is_capped else None
        order = sorted(range(len(left)), key=lambda index: (left[index] <= 0, str(index) not in entry.gpus))
        for index in order[: entry.request.gpu_count]:
            memory = host.cards[index].kind.memory_bytes
            parts[index][job_id] = share / memory if share and memory else 1.0
            left[index] -= parts[index][job_id]
    unavailable = "drained by you" if is_drained else None if host.is_in_service else host.state
    gpus = [
        GpuReport(
            id=str(index),
            index=index,
            model=card.kind.model,
            memory_bytes=card.kind.memory_bytes,
            reserved_bytes=round(sum(parts[index].values()) * (card.kind.memory_bytes or 0)),
            foreign_bytes=round(max(left[index], 0) * (card.kind.memory_bytes or 0)),
            unavailable=unavailable,
            job_ids=list(parts[index]),
        )
        for index, card in enumerate(host.cards)
    ]
    return NodeReport(name=host.name, cpus=host.cpus, ram_bytes=host.ram_bytes, gpus=gpus)


def _reason(entry: Entry, slurm_reasons: Mapping[str, str]) -> str:
    if entry.ended_at:
        return entry.reason
    outage = f" {slurm_reasons['']}" if "" in slurm_reasons else ""
    if entry.status == "running":
        return f"{entry.reason}{outage}"
    if entry.held:
        return HELD_REASON
    if entry.ticket is None or entry.slurm_id is None:
        return entry.reason if entry.ticket is None else f"Slurm has not confirmed that it has the job.{outage}"
    why = slurm_reasons.get(entry.slurm_id, "None")
    waiting = f"Slurm job {entry.slurm_id} waits for {entry.ticket.description}"
    waiting += "." if why == "None" else f": {why}."
    return f"{entry.reason.rstrip('.')}. {waiting}{outage}" if entry.attempt else f"{waiting}{outage}"
