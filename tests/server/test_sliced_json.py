"""Wherever the slices end, a text parses as it does whole."""

import json
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kapitsa_jax.chat.json_text import MAX_DEPTH, parse_json
from kapitsa_jax.server import sliced_json
from kapitsa_jax.server.sliced_json import parse_sliced

WORDS = [*'"\\{}[]:, \naé漢😀\ufffd', "\\ud83d"]
TEXTS = st.lists(st.sampled_from(WORDS), max_size=12).map("".join)
SCALARS = TEXTS | st.none() | st.booleans() | st.integers() | st.floats()
VALUES = st.recursive(
    SCALARS, lambda inner: st.lists(inner) | st.dictionaries(TEXTS, inner), max_leaves=12
)


def outcome(parse):
    try:
        return repr(parse())
    except ValueError:
        return "refused"


def assert_same(data, size):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sliced_json, "_SLICE_BYTES", size)
        sliced = outcome(lambda: parse_sliced(bytearray(data), lambda field, pieces: None))
    assert sliced == outcome(lambda: parse_json(data.decode("utf-8-sig"))), data


@settings(max_examples=150, derandomize=True, deadline=None)
@given(VALUES, st.booleans(), st.sampled_from([None, 7]), st.integers(12, 60))
def test_any_value(value, escaped, indent, size):
    assert_same(json.dumps(value, ensure_ascii=escaped, indent=indent).encode(), size)


@pytest.mark.parametrize("size", [12, 13, 17, 100])
def test_any_byte_lost_or_changed(size):
    data = r'{"a":[1,-2e3,"é",{}],"b":null,"c":"😀\ud83d\ud83d\ude00\ude00\\\ud83d", "d":[[]]}'
    data = data.encode("utf-8-sig")
    for at in range(len(data)):
        assert_same(data[:at], size)
        for byte in (b"", b",", b'"', b"\\", b"]", b"}", b":", b" ", b"\n", b"\x80"):
            assert_same(data[:at] + byte + data[at + 1 :], size)
            assert_same(data[:at] + byte + data[at:], size)


@pytest.mark.parametrize("depth", [MAX_DEPTH, MAX_DEPTH + 1, 5000])
def test_any_depth(depth):
    assert_same(b"[" * depth + b"1,2" + b"]" * depth, 100)


def test_every_string_is_checked_with_its_field():
    seen = []
    data = b'{"a":"1","b":["2","3"],"c":{"d":"4"}}'
    parse_sliced(data, lambda field, pieces: seen.append(f"{field}={''.join(pieces)}"))
    assert seen == ["=a", "a=1", "=b", "b=2", "b=3", "=c", "=d", "d=4"]


def test_a_refused_string_is_never_whole():
    """Whole, one emoji would make it four bytes a character."""

    def refuse(field, pieces):
        raise OverflowError

    data = f'"{"a" * 4_000_000}😀"'.encode()
    tracemalloc.start()
    try:
        with pytest.raises(OverflowError):
            parse_sliced(data, refuse)
        assert tracemalloc.get_traced_memory()[1] < 1.2 * len(data)
    finally:
        tracemalloc.stop()
