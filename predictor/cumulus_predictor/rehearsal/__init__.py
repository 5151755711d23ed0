"""Sizes an unchanged training command by running it on a stand-in GPU."""
