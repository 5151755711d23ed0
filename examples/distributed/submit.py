"""Asks for two GPUs. The job starts only when both are free."""

from pathlib import Path

from cumulus import CumulusClient

here = Path(__file__).parent
client = CumulusClient()
job = client.submit(script=here / "train.py", gpu_count=2, vram_gb=2)
print("submitted", job.job_id, flush=True)
status = client.wait_for_completion(job.job_id)
print(client.get_results(job.job_id))
print("status:", status.value)
