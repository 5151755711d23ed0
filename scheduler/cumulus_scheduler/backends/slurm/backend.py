"""The client's side of the Slurm backend."""

import logging
import re
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from cumulus.errors import InputError, suggest
from cumulus.storage.home import Home
from cumulus_scheduler.backends.interface import Backend
from cumulus_scheduler.backends.slurm import endings, preparation
from cumulus_scheduler.backends.slurm.commands import OutageError, SlurmError, compress_nodes, expand_nodes, run
from cumulus_scheduler.backends.slurm.drafts import BatchDraft
from cumulus_scheduler.backends.slurm.drains import drained_nodes, set_drained
from cumulus_scheduler.backends.slurm.inventory import Inventory
from cumulus_scheduler.backends.slurm.ledger import Entry, Ledger, LoginPlan
from cumulus_scheduler.backends.slurm.options import SlurmOptions, SlurmSettings
from cumulus_scheduler.backends.slurm.reconciliation import Entries, Watch, read_entries
from cumulus_scheduler.backends.slurm.reports import job_report, node_report
from cumulus_scheduler.backends.slurm.sbatch import rehearse, resubmit, send, withdraw
from cumulus_scheduler.gateway.control import GatewayControl
from cumulus_scheduler.jobs import lifecycle
from cumulus_scheduler.jobs.arrays import write_tasks
from cumulus_scheduler.jobs.folder import JobFolder
from cumulus_scheduler.jobs.job import Job
from cumulus_scheduler.jobs.reports import JobReport, NodeReport
from cumulus_scheduler.placement.records import Request

_FOLDER_POLL_SECONDS = 2.0

logger = logging.getLogger("cumulus")


class SlurmBackend(Backend):
    title = "Slurm"
    supports = frozenset({"several nodes", "services"})
    options = SlurmOptions

    def __init__(self, home: Home, settings: SlurmSettings) -> None:
        super().__init__(home)
        self._settings = settings
        self._watch = Watch(home, settings.slurm_poll_seconds)
        self._shown: tuple[float, Inventory] | None = None
        preparation.move_to_scratch(home, settings)

    def setup_lines(self, options: Mapping[str, Any]) -> list[str]:
        return self._settings.setup_lines(SlurmOptions.among(options))

    def describe(self) -> str:
        nodes = self.nodes()
        return f"Slurm, with {len(nodes)} nodes and {sum(len(node.gpus) for node in nodes)} GPUs"

    def check(self, jobs: Sequence[Job]) -> None:
        preparation.check_scratch(self._home, self._settings)
        if warning := self._draft(jobs, preparation.plan_for(self._home, self._settings)).choice.warning:
            logger.warning("%s", warning)
        most = re.search(r"MaxArraySize\s*= (\d+)", run("scontrol", "show", "config")) if jobs[0].array_id else None
        if most and len(jobs) > int(most[1]):
            problem = f"has more tasks than the cluster's MaxArraySize of {most[1]}"
            raise InputError("array", len(jobs), problem, "Submit it in parts.")

    def preview(self, jobs: Sequence[Job]) -> str:
        draft, ledgers = self._draft(jobs, preparation.plan_for(self._home, self._settings)), self._ledgers(jobs)
        rehearse(draft, ledgers)
        room = f"There is room on {', '.join(draft.choice.free_nodes)}" if draft.choice.free_nodes else "None is free"
        return f"It would ask Slurm for {draft.choice.description}. {room} now.\n\n{draft.script(ledgers)}"

    def enqueue(self, jobs: Sequence[Job]) -> None:
        write_tasks(self._home, [job.job_id for job in jobs])
        ledgers, plan = self._ledgers(jobs), preparation.plan_for(self._home, self._settings)
        plan = preparation.prepare(self._home, ledgers[0].folder, jobs[0], plan)
        ledgers[0].save_plan(plan)
        draft = self._draft(jobs, plan)
        entry = Entry(reason="submitted", priority=jobs[0].spec.priority, request=_largest(jobs), ticket=draft.ticket)
        if after := jobs[0].spec.after:
            rehearse(draft, ledgers)
        for ledger in ledgers:
            ledger.create(replace(entry, ticket=None) if after else entry)
        for job_id in after:
            Ledger(JobFolder.of(self._home, job_id)).add_follower(jobs[0].array_id or jobs[0].job_id)
        if after:
            resubmit(self._home, ledgers)
            return
        try:
            send(draft, ledgers)
        except OutageError as error:
            logger.warning("%s The job is kept, and later commands see to it that Slurm has it once.", error)

    def reports(self, job_id: str | None = None, *, ended_since: float = 0.0) -> list[JobReport]:
        reasons = self._watch.catch_up()
        entries = read_entries(self._home, job_id)
        self._watch.pass_on(entries)
        if any(entry.status == "running" for _, entry in entries):
            GatewayControl(self._home).revive()
        recent = [(ledger, entry) for ledger, entry in entries if (entry.ended_at or ended_since) >= ended_since]
        jobs = [(ledger.folder.job(), entry) for ledger, entry in recent]
        jobs.sort(key=lambda pair: (pair[0].submitted_at, pair[0].task_index))
        return [job_report(job, entry, reasons) for job, entry in jobs]

    def poll_seconds(self) -> float:
        """Jobs write their own state, so most looks go to their folders and not to Slurm."""
        return min(_FOLDER_POLL_SECONDS, self._settings.slurm_poll_seconds)

    def cancel(self, job_ids: Sequence[str]) -> None:
        slurm_ids = []
        for ledger, _ in self._unfinished(job_ids):
            if (entry := _apply(ledger, partial(_cancelled, ledger))) and entry.slurm_id:
                slurm_ids.append(entry.slurm_id)
        withdraw(slurm_ids)

    def hold(self, job_ids: Sequence[str], held: bool) -> None:
        entries = [(ledger, entry) for ledger, entry in self._unfinished(job_ids) if entry.held != held]
        if slurm_ids := [entry.slurm_id for _, entry in entries if entry.slurm_id]:
            run("scontrol", "uhold" if held else "release", ",".join(slurm_ids))
        for ledger, _ in entries:
            _apply(ledger, partial(lifecycle.on_hold, held=held, preemptible=ledger.folder.job().spec.preemptible))

    def set_priority(self, job_ids: Sequence[str], priority: int) -> None:
        entries = self._unfinished(job_ids)
        moved = []
        for ledger, entry in entries:
            terms = ledger.plan().settings.priority_terms
            if terms(priority) != terms(entry.priority):
                moved.append((ledger, entry))
        for ledger, entry in moved[:1]:
            rehearse(self._redraft(ledger, replace(entry, priority=priority), self._inventory()), [ledger])
        for ledger, _ in entries:
            ledger.change(lambda entry: replace(entry, priority=priority))
        self._outdate(moved)

    def forget(self, job_ids: Sequence[str]) -> None:
        """All that is known of a job is in its folder."""

    def nodes(self) -> list[NodeReport]:
        if self._shown is None or time.monotonic() - self._shown[0] >= self._settings.slurm_poll_seconds:
            self._shown = time.monotonic(), self._inventory()
        running = {ledger.folder.run_id: entry for ledger, entry in self._unfinished() if entry.status == "running"}
        drained = drained_nodes(self._home)
        return [node_report(host, running, host.name in drained) for host in self._shown[1].hosts]

    def drain(self, targets: Sequence[str], drained: bool) -> None:
        inventory = self._inventory()
        names = {host.name for host in inventory.hosts}
        chosen = set(expand_nodes(targets)) or names
        for unknown in sorted(chosen - names - drained_nodes(self._home)):
            raise InputError("node", unknown, "is not one of the cluster's", suggest(unknown, names))
        set_drained(self._home, chosen, drained)
        entries = self._unfinished()
        by_ticket = defaultdict(list)
        for ledger, entry in entries:
            by_ticket[entry.status, entry.ticket and entry.ticket.token].append((ledger, entry))
        self._outdate([pair for group in by_ticket.values() if not self._steer(group, inventory) for pair in group])
        for ledger, entry in entries:
            if drained and chosen.intersection(entry.nodes) and ledger.folder.job().spec.preemptible:
                _apply(ledger, partial(lifecycle.stopping, stop="drained"))

    def _inventory(self) -> Inventory:
        return Inventory.read(self._settings.slurm_gpu_memory)

    def _ledgers(self, jobs: Sequence[Job]) -> list[Ledger]:
        return [Ledger(JobFolder(self._home.jobs.resolve() / job.job_id)) for job in jobs]

    def _unfinished(self, job_ids: Sequence[str] | None = None) -> Entries:
        wanted = [None] if job_ids is None else job_ids
        return [pair for job_id in wanted for pair in read_entries(self._home, job_id) if not pair[1].ended_at]

    def _draft(self, jobs: Sequence[Job], plan: LoginPlan) -> BatchDraft:
        job = jobs[0]
        return BatchDraft.make(
            job, plan, self._inventory(), _largest(jobs), job.spec.priority, drained_nodes(self._home)
        )

    def _redraft(self, ledger: Ledger, entry: Entry, inventory: Inventory) -> BatchDraft:
        drained = drained_nodes(self._home)
        return BatchDraft.make(ledger.folder.job(), ledger.plan(), inventory, entry.request, entry.priority, drained)

    def _steer(self, group: Entries, inventory: Inventory) -> bool:
        """Keep waiting jobs off the drained nodes without costing them their place, if nothing else must change."""
        ledger, entry = group[0]
        slurm_ids = [each.slurm_id for _, each in group if each.slurm_id]
        if entry.status != "pending" or not entry.ticket or entry.ticket.pinned_nodes or len(slurm_ids) < len(group):
            return False
        with suppress(InputError, SlurmError):
            if (choice := self._redraft(ledger, entry, inventory).choice).description == entry.ticket.description:
                excluded = compress_nodes(choice.excluded)
                run("scontrol", "update", f"JobId={','.join(slurm_ids)}", f"ExcNodeList={excluded}")
                return True
        return False

    def _outdate(self, entries: Entries) -> None:
        """Submit waiting jobs again on today's terms, and have running ones do so when they next stop."""
        withdrawn = []
        for ledger, seen in entries:
            entry = ledger.change(_outdated)
            if entry and entry.ticket is None and seen.slurm_id:
                withdrawn.append(seen.slurm_id)
        withdraw(withdrawn)
        resubmit(self._home, [ledger for ledger, _ in entries])


def _largest(jobs: Sequence[Job]) -> Request:
    """The tasks of a Slurm array all get the same."""
    return max((job.request for job in jobs), key=lambda request: request.vram_bytes or float("inf"))


def _apply(ledger: Ledger, change: Callable[[Entry], Entry]) -> Entry | None:
    """Change an unfinished job's state, and tell its nodes if it is now to stop."""

    def apply(entry: Entry) -> Entry | None:
        if entry.ended_at:
            return None
        if (entry := change(entry)).stop:
            endings.stop_nodes(endings.node_files(ledger, entry))
        return entry

    return ledger.change(apply)


def _cancelled(ledger: Ledger, entry: Entry) -> Entry:
    return ledger.recorded(lifecycle.cancelled(entry, time.time()))


def _outdated(entry: Entry) -> Entry | None:
    if entry.ended_at:
        return None
    return replace(entry, is_outdated=True) if entry.status == "running" else replace(entry, ticket=None)
