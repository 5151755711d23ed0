"""Starts a server, asks it for five letters through the gateway, and stops it."""

import json
from pathlib import Path
from urllib.request import Request, urlopen

from cumulus import CumulusClient

client = CumulusClient()
job = client.submit(script=Path(__file__).parent / "serve.py", workload_type="inference", service_port=0, vram_gb=2)
print("submitted", job.job_id, flush=True)
try:
    url = client.wait_for_tunnel(job.job_id, timeout=120)
    if not url:
        raise SystemExit(f"The server did not come up:\n{client.get_results(job.job_id)}")
    headers = {"Authorization": f"Bearer {client.api_key}", "Content-Type": "application/json"}
    with urlopen(Request(f"{url}/generate", json.dumps({"letters": 5}).encode(), headers)) as response:
        for line in response:
            print(line.decode(), end="")
finally:
    client.cancel(job.job_id)  # A server never finishes by itself.
