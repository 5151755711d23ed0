"""From a user's options to job folders that are ready to be queued."""
