import json
import sys

import pytest

from cumulus.units import GIB

SOURCE = """
    import torch
    if torch.cuda.is_available():
        torch.empty(4 * 2**30, dtype=torch.uint8, device="cuda")
"""


@pytest.mark.cuda_build
def test_a_job_is_rehearsed_on_the_laptop_and_gets_that_share_on_a_worker(member, cuda_python, monkeypatch):
    monkeypatch.setattr(sys, "executable", str(cuda_python))

    job = json.loads(member.command("submit", member.script(SOURCE), "--rehearse", "--json").stdout)

    member.finish(job["job_id"])
    assert job["sizing"].endswith("from a rehearsal")
    assert 4 * GIB < member.client.get_job(job["job_id"]).vram_bytes == job["estimate"]["required_bytes"] < 8 * GIB
