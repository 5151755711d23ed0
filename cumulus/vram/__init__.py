"""Measuring GPU memory, and keeping what was measured."""
