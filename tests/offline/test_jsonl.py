import pytest

from kapitsa_jax.errors import StartupError
from kapitsa_jax.offline.jsonl import MAX_LINE_BYTES, Line, read_lines

BOM = b"\xef\xbb\xbf"


@pytest.fixture
def read(tmp_path):
    def read(data):
        (tmp_path / "in.jsonl").write_bytes(data)
        return list(read_lines(tmp_path / "in.jsonl"))

    return read


def test_lines_keep_their_numbers_however_the_file_was_saved(read):
    first, second = '{"a": "é\u2028"}'.encode(), b'{"b": 2}'
    lines = read(BOM + first + b"\r\n\r\n \t\n" + BOM + second)
    assert lines == [Line(1, {"a": "é\u2028"}), Line(4, {"b": 2})]
    assert read(b"") == read(BOM) == []


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"a": 1,}', "at byte 9"),
        (b'{"a": NaN}', "finite"),
        (b'{"a": "\xe9"}', "not UTF-8, at byte 8"),
        (b"[1]", "object"),
        (b"[" * 100_000, "nested"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_line_says_why_and_the_next_is_read(read, line, cause):
    bad, good = read(line + b"\n{}\n")
    assert (bad.number, cause in bad.error, good) == (1, True, Line(2, {}))


@pytest.mark.parametrize("excess", [0, 1, 4, 5, 6, 3 << 20])
def test_the_limit_is_on_a_line_without_its_ending(read, excess):
    line = b"{}".ljust(MAX_LINE_BYTES + excess)
    long, good = read(line + b"\r\n{}")
    assert (long.error, good) == ("the line is longer than 16 MiB" if excess else None, Line(2, {}))


def test_a_file_that_cannot_be_read_is_one_error(read, tmp_path):
    with pytest.raises(StartupError, match="UTF-16"):
        read("{}".encode("utf-16"))
    with pytest.raises(StartupError, match="Cannot read"):
        list(read_lines(tmp_path))
