"""One machine: a SQLite queue, and a daemon that places jobs on the GPUs that NVML reports."""
