"""Where things are kept: files that stay whole, locks, URLs, the layout of the home, and the one checkpoint commit."""

from cumulus.moved import forwarded_names

__getattr__ = forwarded_names(__name__)
