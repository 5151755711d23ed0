"""What an attempt's nodes and Slurm's word add up to. None of this needs Slurm."""

import pytest

from cumulus_scheduler.backends.slurm import endings
from cumulus_scheduler.backends.slurm.ledger import Entry, Ledger
from cumulus_scheduler.jobs.attempts import Exit
from cumulus_scheduler.jobs.folder import JobFolder
from cumulus_scheduler.jobs.job import Job
from cumulus_scheduler.jobs.spec import JobSpec
from cumulus_scheduler.placement import Request


@pytest.mark.parametrize(
    ("kinds", "stop", "silence", "status", "words"),
    [
        (["succeeded", "succeeded"], "cancelled", endings.VANISHED, "succeeded", "succeeded"),
        (["preempted", "failed"], None, endings.VANISHED, "failed", "failed"),
        (["failed", None], "requeued", endings.VANISHED, "pending", "lost a node"),
        (["succeeded", "preempted"], "preempted", endings.VANISHED, "pending", "preempted by Slurm"),
        ([None, None], "preempted", endings.VANISHED, "pending", "preempted by Slurm"),
        (["failed", "oom"], None, endings.VANISHED, "failed", "oom, and cannot be given more"),
        (["lost", "failed"], None, endings.OUT_OF_RAM, "failed", "memory_request"),
        ([None, None], "time limit", endings.VANISHED, "failed", "time limit"),
        (["failed", None], "cancelled", endings.VANISHED, "cancelled", "cancelled"),
    ],
)
def test_the_cause_is_blamed_and_not_what_followed_from_it(home, kinds, stop, silence, status, words):
    request, ledger = Request(num_nodes=2), Ledger(JobFolder.of(home, "0" * 8))
    facts = {"job_id": "0" * 8, "name": "train", "python": "", "fingerprint": "", "sizing": ""}
    ledger.folder.save(Job(spec=JobSpec("a.py"), request=request, submitted_at=0, grace_seconds=1, **facts), {})
    ledger.create(
        entry := Entry(status="running", reason="", priority=5, request=request, ticket=None, attempt=1, stop=stop)
    )
    nodes = endings.node_files(ledger, entry)
    for files, kind in zip(nodes, kinds, strict=True):
        if kind:
            files.write_exit(Exit(kind, kind))
    after = ledger.change(lambda entry: endings.settled(ledger, entry, silence))
    assert (after.status, words in after.reason) == (status, True)
    assert ledger.read() == after
    # A node that said nothing may still be running.
    assert [files.stop_request() is not None for files in nodes] == [kind is None for kind in kinds]
