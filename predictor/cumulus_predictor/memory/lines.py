"""Guessing the size at which a job fills a GPU, from the sizes that have been tried."""

from collections.abc import Mapping


def along_line(needs: Mapping[int, float], room: int) -> int | None:
    """Where the line through the two points nearest to `room` crosses it, and at least 1. None unless it rises."""
    nearest = sorted(needs, key=lambda size: abs(needs[size] - room))[:2]
    small, large = min(nearest), max(nearest)
    if not needs[small] < needs[large] < float("inf"):
        return None
    return max(1, small + int((room - needs[small]) * (large - small) // (needs[large] - needs[small])))
