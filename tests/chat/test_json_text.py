"""The parser gives what Python's own does, with the same limits."""

import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kapitsa_jax.chat.json_text import MAX_DEPTH, parse_json

NUMBERS = st.integers() | st.floats(allow_nan=False, allow_infinity=False)
SCALARS = st.text() | st.none() | st.booleans() | NUMBERS
VALUES = st.recursive(SCALARS, lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner))
LITERALS = st.from_regex(r"-?(0|[1-9][0-9]{0,30})(\.[0-9]{1,30})?(e-?[0-9]{1,2})?", fullmatch=True)


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.builds(json.dumps, VALUES, ensure_ascii=st.booleans()) | LITERALS)
def test_values_and_their_types_are_pythons(text):
    assert repr(parse_json(text)) == repr(json.loads(text))


@pytest.mark.parametrize(
    "number", ["1e999", "-1e999", "NaN", "-Infinity", "9" * 400 + ".0", "9" * 400]
)
@pytest.mark.parametrize("form", ["%s", "[1, 2, %s]", '{"a": [[0], {"b": %s}]}'])
def test_a_number_that_is_not_finite_is_refused_wherever_it_stands(number, form):
    with pytest.raises(ValueError, match="not a finite number"):
        parse_json(form % number)


@pytest.mark.parametrize("inside", ["", "1", "1, 2.5"])
def test_the_depth_limit_is_exact(inside):
    assert parse_json("[" * MAX_DEPTH + inside + "]" * MAX_DEPTH)
    with pytest.raises(ValueError, match="nested more than"):
        parse_json("[" * (MAX_DEPTH + 1) + inside + "]" * (MAX_DEPTH + 1))


ESCAPES = st.sampled_from([r"\ud83d", r"\uDE00", r"\\", r"\u00e9", "ud83d", "a"])


@settings(max_examples=300, derandomize=True, deadline=None)
@given(st.lists(ESCAPES).map("".join))
def test_half_a_surrogate_pair_becomes_the_replacement_character(inside):
    expected = re.sub("[\ud800-\udfff]", "\ufffd", json.loads(f'"{inside}"'))
    assert parse_json(f'{{"{inside}": "{inside}"}}') == {expected: expected}
