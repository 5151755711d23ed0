"""Names only the entry point of a project."""

from pathlib import Path

from cumulus import CumulusClient

here = Path(__file__).parent
client = CumulusClient()
job = client.submit(script=here / "main.py", requirements_file=here / "requirements.txt")
print("submitted", job.job_id, flush=True)
status = client.wait_for_completion(job.job_id)
print(client.get_results(job.job_id))
print("status:", status.value)
