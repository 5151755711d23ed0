"""The errors that Cumulus raises on purpose. Commands print these without a traceback."""

import difflib
import re
from collections.abc import Iterable

_LONGEST_QUOTE = 200
_MOST_CHOICES_LISTED = 20


class CumulusError(Exception):
    """A failure whose message is complete enough to show to a user as it is."""


class InputError(CumulusError, ValueError):
    """A value that Cumulus cannot accept, with what is wrong and what to do instead.

    >>> print(InputError("priority", 11, "is out of range", "Use a whole number from 1 to 10."))
    priority 11 is out of range. Use a whole number from 1 to 10.
    """

    def __init__(self, name: str, value: object, problem: str, fix: str) -> None:
        super().__init__(name, value, problem, fix)
        self.name, self.value, self.problem, self.fix = name, value, problem, fix

    def __str__(self) -> str:
        quoted = repr(self.value)
        if len(quoted) > _LONGEST_QUOTE:
            quoted = f"{quoted[: _LONGEST_QUOTE // 2]}...{quoted[-_LONGEST_QUOTE // 2 :]}"
        return f"{self.name} {quoted} {self.problem}. {self.fix}"


class NewerFormatError(CumulusError):
    """Stored data comes from a later release. It has been left as it was."""


def suggest(value: object, choices: Iterable[str]) -> str:
    """The fix for a word that is not among `choices`: the nearest one, or else the list."""
    names = sorted(choices)
    if nearest := difflib.get_close_matches(str(value)[:_LONGEST_QUOTE].lower(), names, n=1):
        return f"Did you mean {nearest[0]!r}?"
    more = ", ..." if len(names) > _MOST_CHOICES_LISTED else "."
    return f"Use one of: {', '.join(names[:_MOST_CHOICES_LISTED])}{more}"


def hide_passwords(text: str) -> str:
    """Those in URLs."""
    return re.sub(r"(://[^\s/:@]*:)[^\s/@]+(?=@)", r"\1[hidden]", text)
