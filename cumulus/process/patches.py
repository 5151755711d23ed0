"""Standing in for another library's function for a while."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial, wraps
from typing import Any


@contextmanager
def patched(owner: Any, name: str, replacement: Callable[..., Any]) -> Iterator[None]:
    """`replacement` gets the original as its first argument."""
    original, was_own = getattr(owner, name), name in vars(owner)
    setattr(owner, name, wraps(original)(partial(replacement, original)))
    try:
        yield
    finally:
        if was_own:
            setattr(owner, name, original)
        else:
            delattr(owner, name)
