"""Syncs the artifacts to the folder or URL that is given as the first argument, if there is one."""

import sys
from pathlib import Path

from cumulus import CumulusClient

here = Path(__file__).parent
client = CumulusClient()
job = client.submit(script=here / "train.py", vram_gb=2, storage=sys.argv[1] if sys.argv[1:] else None)
print("submitted", job.job_id, flush=True)
status = client.wait_for_completion(job.job_id)
print(client.get_results(job.job_id))
print("status:", status.value)
