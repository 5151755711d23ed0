import time

from cumulus import CumulusJob

with CumulusJob() as job:
    print("resumed with", job.checkpoint)
    job.state = {"epoch": 4, "loss": 0.25}
    print("ready")
    time.sleep(0 if job.is_resumed else 600)
