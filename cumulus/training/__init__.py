"""Saving and resuming a training run, whatever framework drives it."""
