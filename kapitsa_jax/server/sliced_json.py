"""Parses a large JSON text a slice at a time, so that other threads run in between."""

import codecs
import re
from collections.abc import Callable, Sequence
from typing import Any

from kapitsa_jax.chat.cancellation import check_cancelled
from kapitsa_jax.chat.json_text import MAX_DEPTH, parse_json

# Takes the name of the nearest field, and a string in pieces.
type StringCheck = Callable[[str, Sequence[str]], None]

_SLICE_BYTES = 64 << 10
_SPACE = re.compile(rb"[ \t\r\n]*")
_LITERAL = re.compile(rb"[-+.\w]{1,65536}")
_CHARACTERS = re.compile(rb'(?:[^"\\]++|\\u....|\\[^u])*+')
_HIGH_SURROGATE = re.compile(rb"\\u[dD][89abAB][0-9a-fA-F]{2}")
# Members that hold no container, each with its comma.
_FLAT_MEMBERS = re.compile(rb'(?:(?:[^"\[\]{},]++|"(?:[^"\\]++|\\.)*+")++,)++')


def parse_sliced(data: bytes | bytearray, check: StringCheck) -> Any:
    """Gives what `parse_json` would. `check` sees each string before it is joined, keys too."""
    return _Parser(data, check).document()


class _Parser:
    def __init__(self, data: bytes | bytearray, check: StringCheck) -> None:
        self._data, self._check = data, check
        self._at = len(codecs.BOM_UTF8) * data.startswith(codecs.BOM_UTF8)

    def document(self) -> Any:
        value = self._value("", 1)
        if self._peek():
            raise self._error("Extra data")
        return value

    def _value(self, field: str, depth: int) -> Any:
        first = self._peek()
        if first == b'"':
            return self._string(field)
        if first in (b"[", b"{"):
            if depth > MAX_DEPTH:
                raise ValueError(f"it is nested more than {MAX_DEPTH} deep")
            self._at += 1
            return self._array(field, depth) if first == b"[" else self._object(depth)
        if not (literal := _LITERAL.match(self._data, self._at)):
            raise self._error("Expecting value")
        return self._parse(literal.end())

    def _array(self, field: str, depth: int) -> list[Any]:
        items: list[Any] = []
        more = not self._takes(b"]")
        while more:
            while flat := self._flat_members("[", "]"):
                for item in flat:
                    if isinstance(item, str):
                        self._check(field, (item,))
                items += flat
            items.append(self._value(field, depth + 1))
            more = self._expect(b",", b"]") == b","
        return items

    def _object(self, depth: int) -> dict[str, Any]:
        fields: dict[str, Any] = {}
        more = not self._takes(b"}")
        while more:
            while flat := self._flat_members("{", "}"):
                for name, item in flat.items():
                    self._check("", (name,))
                    if isinstance(item, str):
                        self._check(name, (item,))
                fields |= flat
            name = self._string("")
            self._expect(b":")
            fields[name] = self._value(name, depth + 1)
            more = self._expect(b",", b"}") == b","
        return fields

    def _flat_members(self, opening: str, closing: str) -> Any:
        """As many as a slice holds, in one call: one by one, a million ids would take seconds."""
        self._peek()
        if not (run := _FLAT_MEMBERS.match(self._data, self._at, self._at + _SLICE_BYTES)):
            return None
        members = self._parse(run.end() - 1, opening, closing)
        self._at += 1
        return members

    def _string(self, field: str) -> str:
        self._expect(b'"')
        pieces = []
        while not self._data.startswith(b'"', self._at):
            pieces.append(self._piece())
        self._at += 1
        self._check(field, pieces)
        return "".join(pieces)

    def _piece(self) -> str:
        """The next part of a string. It splits no escape, UTF-8 sequence or surrogate pair."""
        data, start, end = self._data, self._at, self._at + _SLICE_BYTES
        # Searching is far quicker than matching, and base64 has no escapes.
        if end > len(data) or any(data.find(mark, start, end) >= 0 for mark in b'"\\'):
            end = self._end_of(_CHARACTERS)
        while start < end < len(data) and data[end] & 0xC0 == 0x80:
            end -= 1
        if end == start:
            raise self._error("Unterminated string or invalid escape")
        piece: str = self._parse(end, '"', '"')
        if len(piece) > 1 and piece[-1] == "\ufffd" and _HIGH_SURROGATE.match(data, end - 6):
            self._at -= 6  # Its other half may follow.
            return piece[:-1]
        return piece

    def _parse(self, end: int, opening: str = "", closing: str = "") -> Any:
        check_cancelled()
        try:
            value = parse_json(opening + self._data[self._at : end].decode() + closing)
        except UnicodeDecodeError:
            raise self._error("Invalid UTF-8") from None
        except ValueError as error:  # Its position is within a slice.
            raise self._error(str(error).partition(" at line ")[0]) from None
        self._at = end
        return value

    def _expect(self, *marks: bytes) -> bytes:
        for mark in marks:
            if self._takes(mark):
                return mark
        raise self._error(f"Expecting {' or '.join(repr(mark.decode()) for mark in marks)}")

    def _takes(self, mark: bytes) -> bool:
        if found := self._peek() == mark:
            self._at += 1
        return found

    def _peek(self) -> bytes | bytearray:
        """Skips white space, and gives the next byte if there is one."""
        while (end := self._end_of(_SPACE)) > self._at:
            self._at = end
        return self._data[self._at : self._at + 1]

    def _end_of(self, pattern: re.Pattern[bytes]) -> int:
        match = pattern.match(self._data, self._at, self._at + _SLICE_BYTES)
        return match.end() if match else self._at

    def _error(self, problem: str) -> ValueError:
        return ValueError(f"{problem} at or after byte {self._at}")
