"""Runs a plain PyTorch script, and fetches the file that it wrote."""

from pathlib import Path

from cumulus import CumulusClient

here = Path(__file__).parent
client = CumulusClient()
job = client.submit(script=here / "train.py", requirements=["torch"])
print("submitted", job.job_id, flush=True)
status = client.wait_for_completion(job.job_id)
print(client.get_results(job.job_id))
print("weights:", client.get_results(job.job_id, file="model.pt"))
print("status:", status.value)
