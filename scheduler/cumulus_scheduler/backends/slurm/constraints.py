"""Slurm's expressions over node features."""

import re
from collections.abc import Set

_TOKEN = re.compile(r"[()&|,]|[^()&|,\s]+")


def satisfies(features: Set[str], constraint: str | None) -> bool:
    """Slurm reads from left to right, and & binds no tighter than |. What is about a whole set of nodes passes."""
    if not constraint or re.search(r"[\[*!]", constraint):
        return True
    outer: list[tuple[bool, str]] = []
    value, operator = True, "&"
    for token in _TOKEN.findall(constraint):
        if token in "&|,":
            operator = token
        elif token == "(":
            outer.append((value, operator))
            value, operator = True, "&"
        else:
            operand = token in features
            if token == ")":
                operand, (value, operator) = value, outer.pop() if outer else (True, "&")
            value = value or operand if operator == "|" else value and operand
    return value
