"""Putting a data loader back where it was, in the middle of an epoch."""
