"""Runs a job at low priority. Whatever evicts it costs it less than an epoch."""

from pathlib import Path

from cumulus import CumulusClient

here = Path(__file__).parent
client = CumulusClient()
job = client.submit(script=here / "train.py", workload_type="training", priority=2, vram_gb=2)
print("submitted", job.job_id, flush=True)
status = client.wait_for_completion(job.job_id)
print(client.get_results(job.job_id))
print("status:", status.value)
