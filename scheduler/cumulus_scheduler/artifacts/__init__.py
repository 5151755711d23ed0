"""Copying a job's artifacts while they are being written."""
