"""Reads JSON Lines as users save them, a line at a time."""

import codecs
import dataclasses
import itertools
from collections.abc import Generator
from pathlib import Path
from typing import Any, BinaryIO

from kapitsa_jax.chat.json_text import parse_json
from kapitsa_jax.errors import StartupError

MAX_LINE_BYTES = 16 << 20


@dataclasses.dataclass(frozen=True)
class Line:
    number: int  # From 1. Blank lines count, as in an editor.
    value: dict[str, Any]  # Empty if there is an error.
    error: str | None = None  # Why the line holds no JSON object.


def read_lines(path: Path) -> Generator[Line]:
    """Every line but the blank ones. Raises StartupError if the file cannot be read at all."""
    try:
        with path.open("rb") as file:
            if file.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
                raise StartupError(f"{path} is in UTF-16; save it as UTF-8.")
            for number in itertools.count(1):
                data = file.readline(MAX_LINE_BYTES + len(codecs.BOM_UTF8 + b"\r\n"))
                if not data:
                    return
                # Joined files have a byte order mark at the start of each.
                content = data.removeprefix(codecs.BOM_UTF8).removesuffix(b"\n").removesuffix(b"\r")
                if len(content) > MAX_LINE_BYTES:
                    _skip_rest(file, data)
                    yield Line(number, {}, f"the line is longer than {MAX_LINE_BYTES >> 20} MiB")
                elif content.strip():
                    yield _parse(number, content)
    except OSError as error:
        raise StartupError(f"Cannot read {path}: {error.strerror}.") from error


def _skip_rest(file: BinaryIO, data: bytes) -> None:
    while data and not data.endswith(b"\n"):
        data = file.readline(1 << 20)


def _parse(number: int, content: bytes) -> Line:
    try:
        value = parse_json(content.decode())
    except UnicodeDecodeError as error:
        return Line(number, {}, f"the line is not UTF-8, at byte {error.start + 1}")
    except ValueError as error:
        reason = str(error).replace(" at line 1 column", ", at byte")
        return Line(number, {}, f"the line is not valid JSON: {reason}")
    if not isinstance(value, dict):
        return Line(number, {}, "the line must be a JSON object")
    return Line(number, value)
