"""A pool of workstations on HTCondor, with no shared filesystem. `docs/architecture.md` follows a job through it."""
