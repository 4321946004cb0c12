import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sweeper.formatting import printable, show_duration, show_value, sparkline


def test_colours_are_dropped_and_other_controls_are_spelled_out():
    text = "\x1b[31mred\x1b[0m \x1b]0;title\x07 \x9b2J \udc80\r\nnext\tline"
    assert printable(text) == "red \\x1b]0;title\\x07 \\x9b2J \\udc80\nnext\tline"


@given(st.text(st.characters(max_codepoint=0xFF) | st.sampled_from("\x1b[m\ud800")))
def test_no_control_character_is_printable(text):
    safe = printable(text).encode().decode()
    assert all(char.isprintable() or char in "\n\t\xa0\xad" for char in safe)


@pytest.mark.parametrize(
    ("show", "value", "expected"),
    [
        (show_duration, 59.9, "59s"),
        (show_duration, 3725, "1h02m"),
        (show_duration, 90_000, "1d01h"),
        (show_value, 0.000012345, "1.234e-05"),
        (show_value, 123456.7, "123457"),
        (show_value, "two\nlines", "two lines"),
    ],
)
def test_values_are_short_and_readable(show, value, expected):
    assert show(value) == expected


def test_sparkline_spans_the_values_and_marks_divergence():
    assert sparkline([7, 0, 3, math.nan]) == "█▁▄!"


@given(st.lists(st.floats()))
def test_sparkline_draws_any_floats(values):
    assert len(sparkline(values)) == len(values)
