"""Runs a script that resumes by itself, so it is safe to evict."""

from pathlib import Path

from cumulus import CumulusClient

here = Path(__file__).parent
client = CumulusClient()
job = client.submit(script=here / "train.py", requirements=["transformers", "accelerate"], priority=2, vram_gb=2)
print("submitted", job.job_id, flush=True)
status = client.wait_for_completion(job.job_id)
print(client.get_results(job.job_id))
print("status:", status.value)
