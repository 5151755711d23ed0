"""Chooses files by pattern, as in a .gitignore file."""

from pathlib import Path

from cumulus import CumulusClient

here = Path(__file__).parent
client = CumulusClient()
job = client.submit(
    script=here / "score.py",
    include_patterns=["data/*.csv", "models/**/*.json"],
    exclude_patterns=["draft.*"],
)
print("submitted", job.job_id, flush=True)
status = client.wait_for_completion(job.job_id)
print(client.get_results(job.job_id))
print("status:", status.value)
