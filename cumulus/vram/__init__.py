"""Reading, capping and profiling GPU memory."""

from pathlib import Path

STARTUP_FOLDER = Path(__file__).with_name("startup")
"""With this first on PYTHONPATH, any Python process of a job is capped and profiled."""
