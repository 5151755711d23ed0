"""Knows nothing of Cumulus, so it starts over each time. With a second argument it has a bug."""

import hashlib
import sys
import time
from pathlib import Path

import witness  # type: ignore[import-not-found]  # noqa: F401

if __name__ == "__main__":
    time.sleep(1)
    if sys.argv[2:]:
        raise ValueError(sys.argv[2])
    Path("result.txt").write_text(hashlib.sha256(sys.argv[1].encode()).hexdigest())
