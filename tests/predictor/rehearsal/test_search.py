import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cumulus.errors import InputError
from cumulus_predictor import rehearse_largest
from cumulus_predictor.rehearsal.largest import LARGEST_VALUE, search

SHAPES = {
    "line": lambda value: 1000 + 37 * value,
    "square": lambda value: 1000 + value * value,
    "flat at first": lambda value: max(5000, 3 * value),
    "stairs": lambda value: 1000 + 900 * (value // 64),
    "fails beyond 100": lambda value: 1000 + value if value <= 100 else None,
    "constant": lambda value: 1000,
}


@settings(derandomize=True, max_examples=300)
@given(st.sampled_from(sorted(SHAPES)), st.integers(0, 10**7))
def test_the_value_fits_the_next_does_not_and_none_is_rehearsed_twice(shape, room):
    need, asked = SHAPES[shape], []

    value = search(lambda value: asked.append(value) or need(value), room, LARGEST_VALUE)

    assert value == 0 or need(value) <= room
    assert value == LARGEST_VALUE or need(value + 1) is None or need(value + 1) > room
    assert len(asked) == len(set(asked)) <= (8 if shape in ("line", "constant") else 40)


@pytest.mark.parametrize(
    ("command", "options", "message"),
    [
        (["python", "train.py"], {"gpu": "t4"}, "has no place for the value"),
        (["python", "train.py", "{}"], {}, "Name the card"),
        (["python", "train.py", "{}"], {"gpu": "t4", "multiple_of": 0}, "is out of range"),
    ],
)
def test_a_search_that_cannot_work_is_refused(command, options, message):
    with pytest.raises(InputError, match=message):
        rehearse_largest(command, **options)
