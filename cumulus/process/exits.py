"""Learning how the process ends. Python shows an exit handler no status."""

import atexit
import sys
from collections.abc import Callable
from functools import cache, wraps
from typing import Any, NoReturn

_statuses: list[object] = []


def at_exit(handler: Callable[[str | None], object]) -> None:
    """`handler` gets what went wrong, such as "failed with KeyError", or None."""
    _note_statuses()
    atexit.register(lambda: handler(_failure()))


def forget_caught_exit() -> None:
    """The script is going on, so it has caught any `sys.exit` so far."""
    _statuses.clear()


@cache
def _note_statuses() -> None:
    """Hydra, for one, turns every error into `sys.exit(1)`."""
    leave = sys.exit

    @wraps(leave)
    def note_and_leave(status: Any = None, /) -> NoReturn:
        _statuses[:] = [status]
        leave(status)

    sys.exit = note_and_leave


def _failure() -> str | None:
    if (error := getattr(sys, "last_value", None)) is not None:
        return f"failed with {type(error).__name__}"
    if _statuses and (status := _statuses[0]) not in (None, 0):
        return f"exited with status {status if isinstance(status, int) else 1}"
    return None
