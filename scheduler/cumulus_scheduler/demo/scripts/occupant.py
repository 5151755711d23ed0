"""Stands for somebody else's work: it holds its share for some seconds, or until a file appears."""

import sys
import time
from pathlib import Path

if __name__ == "__main__":
    deadline = time.monotonic() + float(sys.argv[1])
    while time.monotonic() < deadline and not any(Path(name).exists() for name in sys.argv[2:]):
        time.sleep(0.1)
