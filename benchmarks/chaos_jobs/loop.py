"""A hand-written loop. A skipped or repeated epoch, or one wrong byte of its state, changes the result."""

import hashlib
import os
import sys
import time
from pathlib import Path

import witness  # type: ignore[import-not-found]  # noqa: F401

from cumulus import CumulusJob

if __name__ == "__main__":
    with CumulusJob(save_every_seconds=0) as job:
        weights = job.checkpoint.get("weights", sys.argv[1].encode())
        for epoch in range(job.start_epoch, 25):
            weights = hashlib.sha256(weights + bytes([epoch])).digest() * 2**14
            job.state = {"epoch": epoch, "weights": weights}
            time.sleep(0.2)
    if os.environ.get("RANK", "0") == "0":
        Path("result.txt").write_text(hashlib.sha256(weights).hexdigest())
