"""Finds the largest value of one of a command's settings with which the job fits a GPU."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from cumulus.errors import InputError
from cumulus_predictor.memory.lines import along_line
from cumulus_predictor.rehearsal.estimation import rehearse_request
from cumulus_predictor.rehearsal.request import RehearsalRequest
from cumulus_predictor.rehearsal.result import Rehearsal
from cumulus_predictor.rehearsal.runner import RehearsalError

PLACEHOLDER = "{}"
LARGEST_VALUE = 2**24
_LONGEST_JUMP = 16


@dataclass(frozen=True)
class Largest:
    value: int
    """It fits, and the next does not or fails. 0 if not even the first value fits."""
    estimate: Rehearsal
    """For `value`, or else for the first."""
    tried: dict[int, int | None]
    """The required bytes of each value that was rehearsed, or None where the command failed."""


def rehearse_largest(
    command: Sequence[str], *, multiple_of: int = 1, progress: Callable[[int], None] = lambda _: None, **options: Any
) -> Largest:
    """Rehearse with whole numbers in place of each `{}` in the command. `options` must name the `gpu`."""
    request = RehearsalRequest(command, **options)
    if not any(PLACEHOLDER in word for word in request.command):
        raise InputError("command", command, "has no place for the value", "Put {} there, as in `--batch-size {}`.")
    if request.card is None:
        raise InputError("gpu", None, "is not given", "Name the card that the job should fit, as in `--gpu 4090`.")
    if not (type(multiple_of) is int and 1 <= multiple_of <= LARGEST_VALUE):
        raise InputError("multiple_of", multiple_of, "is out of range", f"Use 1 to {LARGEST_VALUE:,}.")
    results: dict[int, Rehearsal | RehearsalError] = {}

    def with_value(value: int) -> RehearsalRequest:
        return replace(request, command=[word.replace(PLACEHOLDER, str(value)) for word in request.command])

    def required_bytes(count: int) -> int | None:
        progress(value := count * multiple_of)
        try:
            results[value] = result = rehearse_request(replace(with_value(value), snapshot=None, plot=None))
            if not result.is_complete:
                raise RehearsalError(result.notes[0])
        except RehearsalError as error:
            if count == 1:
                raise
            results[value] = error
            return None
        return result.required_bytes

    value = multiple_of * search(required_bytes, request.card.usable_bytes, LARGEST_VALUE // multiple_of)
    best = results[value or multiple_of]
    if request.snapshot is not None or request.plot is not None:
        best = rehearse_request(with_value(value or multiple_of))
    assert isinstance(best, Rehearsal)
    if isinstance(failure := results.get(value + multiple_of), RehearsalError):
        note = f"The next value gave no size: {failure.reason} {failure.last_words}"
        best = replace(best, notes=(*best.notes, note.strip()))
    tried = {key: item.required_bytes if isinstance(item, Rehearsal) else None for key, item in sorted(results.items())}
    return Largest(value, best, tried)


def search(need: Callable[[int], int | None], room: int, limit: int) -> int:
    """A number whose need is within `room` while the next one's is not, in few calls where need grows in a line."""
    needs: dict[int, int] = {}
    low, high, guess, stalls = 0, limit + 1, 1, 0
    while high - low > 1:
        width = high - low
        if (size := need(guess)) is not None:
            needs[guess] = size
        low, high = (guess, high) if size is not None and size <= room else (low, guess)
        if high > limit:
            guess = min(along_line(needs, room) or limit, _LONGEST_JUMP * low)
            guess = max(guess, low + 2**stalls)
            stalls += guess < 2 * low
        else:
            stalls = stalls + 1 if 2 * (high - low) > width else 0
            guess = (high in needs and stalls < 3 and along_line(needs, room)) or (low + high) // 2
        guess = max(low + 1, min(guess, high - 1))
    return low
