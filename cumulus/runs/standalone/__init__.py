"""Runs outside the scheduler, which are found again by their command."""
