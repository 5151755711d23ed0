"""Handing jobs to sbatch, from a login node or a compute node, so that none runs twice."""

import os
import re
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

from cumulus.errors import CumulusError
from cumulus.storage.files import replacing
from cumulus.storage.home import Home
from cumulus_scheduler.backends.slurm.commands import OutageError, SlurmError, run
from cumulus_scheduler.backends.slurm.drafts import BatchDraft
from cumulus_scheduler.backends.slurm.drains import drained_nodes
from cumulus_scheduler.backends.slurm.inventory import Inventory
from cumulus_scheduler.backends.slurm.ledger import Entry, Ledger, script_path
from cumulus_scheduler.jobs import lifecycle
from cumulus_scheduler.jobs.folder import JobFolder

NOT_SUBMITTED = "Not in Slurm's queue yet; every cumulus command tries again."


def rehearse(draft: BatchDraft, ledgers: Sequence[Ledger]) -> None:
    """Raise what sbatch would."""
    script = draft.script(ledgers)
    run("sbatch", "--test-only", *draft.options(ledgers), environment=draft.plan.environment, stdin=script)


def send(draft: BatchDraft, ledgers: Sequence[Ledger], *, held: bool = False) -> None:
    """The ledgers hold the draft's ticket already. After an OutageError, Slurm may or may not have the jobs."""
    path = script_path(ledgers[0], draft.ticket.token)
    with replacing(path, 0o600) as stream:
        stream.write(os.fsencode(draft.script(ledgers, held=held)))
    # On the command line too, because the user's SBATCH_* variables override a script's lines.
    options = draft.options(ledgers, held=held)
    answer = run("sbatch", "--parsable", *options, str(path), environment=draft.plan.environment)
    if not (numbers := re.findall(r"^(\d+)(?:;.*)?$", answer, re.MULTILINE)):
        raise OutageError(f"sbatch gave no job id: {answer.strip()!r}")
    for ledger in ledgers:
        _, underscore, task = ledger.folder.run_id.partition("_")
        confirm(ledger, draft.ticket.token, f"{numbers[-1]}{underscore}{task}")


def confirm(ledger: Ledger, token: str, slurm_id: str) -> None:
    ledger.change(lambda entry: entry.with_ticket(slurm_id=slurm_id) if holds(entry, token, slurm_id) else None)


def holds(entry: Entry, token: str, slurm_id: str) -> bool:
    """Whether that Slurm job is the one that may run this job."""
    return entry.ticket is not None and entry.ticket.token == token and entry.slurm_id in (None, slurm_id)


def resubmit(home: Home, ledgers: Sequence[Ledger]) -> None:
    """Submit those that lack a ticket, tasks that are alike as one array. What fails is kept for the next try."""
    groups = defaultdict(list)
    for ledger in ledgers:
        if (entry := ledger.read()).status == "pending" and entry.ticket is None and _is_its_turn(ledger, entry):
            groups[ledger.common, entry.request, entry.priority, entry.held].append(ledger)
    for (_, request, priority, held), group in groups.items():
        token = None
        try:
            plan = group[0].plan()
            inventory = Inventory.read(plan.settings.slurm_gpu_memory)
            draft = BatchDraft.make(group[0].folder.job(), plan, inventory, request, priority, drained_nodes(home))
            token = draft.ticket.token
            if claimed := [ledger for ledger in group if ledger.change(partial(_claim, draft, priority, held))]:
                send(draft, claimed, held=held)
        except CumulusError as error:
            for ledger in group:
                ledger.change(partial(_note_failure, token, error))


def withdraw(slurm_ids: Sequence[str]) -> None:
    """Take jobs that hold no ticket out of Slurm. If that fails they run nothing, and the next look tries again."""
    if slurm_ids:
        with suppress(SlurmError):
            run("scancel", *slurm_ids)


def unpin(ledger: Ledger, slurm_id: str) -> None:
    """Let a job that waits for the nodes that we picked take any others."""
    with suppress(SlurmError):
        run("scontrol", "update", f"JobId={slurm_id}", "ReqNodeList=")
        ledger.change(lambda entry: entry.with_ticket(pinned_nodes=[]) if entry.slurm_id == slurm_id else None)


def _is_its_turn(ledger: Ledger, entry: Entry) -> bool:
    """Slurm's own dependencies would not do: a job may go on under a new id, and ends well when it is cancelled."""
    if entry.attempt or not (after := ledger.folder.job().spec.after):
        return True
    others = [Ledger(JobFolder(ledger.folder.path.with_name(job_id))) for job_id in after]
    statuses = {other.folder.run_id: other.read().status if other.exists() else None for other in others}

    def wait(entry: Entry) -> Entry | None:
        transition = lifecycle.after_others(entry, statuses, time.time()) if entry.status == "pending" else None
        return None if transition is None else ledger.recorded(transition)

    ledger.change(wait)
    return all(status == "succeeded" for status in statuses.values())


def _claim(draft: BatchDraft, priority: int, held: bool, entry: Entry) -> Entry | None:
    if (entry.status, entry.ticket, entry.priority, entry.held) != ("pending", None, priority, held):
        return None
    reason = "submitted again" if entry.reason.startswith(NOT_SUBMITTED) else entry.reason
    return replace(entry, ticket=draft.ticket, is_outdated=False, reason=reason)


def _note_failure(token: str | None, error: CumulusError, entry: Entry) -> Entry | None:
    if entry.status != "pending" or entry.slurm_id or (entry.ticket and entry.ticket.token != token):
        return None
    ticket = entry.ticket if isinstance(error, OutageError) else None
    return replace(entry, ticket=ticket, reason=f"{NOT_SUBMITTED} {error}")
