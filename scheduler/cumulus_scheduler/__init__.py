"""Queues jobs, and packs them onto GPUs by their predicted memory. `cumulus.CumulusClient` is the way in."""

import cumulus.moved  # noqa: F401
