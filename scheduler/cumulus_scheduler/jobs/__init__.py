"""A job: what was asked for, its folder, its states, and what is told of it. Nothing here knows a backend."""

from cumulus.moved import forwarded_names

__getattr__ = forwarded_names(__name__)
