"""Reads a request's body, within limits that keep its parsing from stalling other requests.

A call that parses or copies a text holds the interpreter until it is done, so a thread alone would
not help, and 30 MB of memory that a virtual machine has never touched take 100 ms to fill. So a
large body is counted and parsed a slice at a time, and too much text is refused before it is whole.
"""

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from aiohttp import web

from kapitsa_jax.chat.cancellation import check_cancelled
from kapitsa_jax.chat.json_text import parse_json
from kapitsa_jax.protocols.errors import TOO_LONG, ApiError
from kapitsa_jax.server.context import STATE
from kapitsa_jax.server.sliced_json import parse_sliced
from kapitsa_jax.server.threads import in_thread

MAX_BODY_BYTES = 32 << 20
# What is counted, the characters that stand for one outside strings, and the most in a body.
_LIMITS = (
    ("objects and arrays", b"{[", 50_000),
    ("fields", b":", 125_000),
    ("values", b",", 1_100_000),
)
# Far more than a context holds, since clients resend reasoning that a template drops.
_MOST_CHARACTERS = 8 << 20
_BASE64_FIELDS = ("data", "file_data", "url", "image_url", "encrypted_content", "signature")
_URL_HEAD = 256
_BATCH_FIELD = "prompt"
_SLICE_BYTES = 64 << 10
_INLINE_BYTES = 16 << 10
_HUGE_BYTES = 1 << 20
_WHOLE_BYTES = 2 << 20  # Up to here, parsing in one call is quicker and pauses nobody.
_HUGE_THREAD = ThreadPoolExecutor(1, "body")  # One, so that the pauses of several do not add up.


async def read_body[T](request: web.Request, parse: Callable[[dict[str, Any]], T]) -> T:
    """`parse` may run on another thread."""
    data = await _read_bytes(request)
    if len(data) <= _INLINE_BYTES:
        return parse(_as_object(data))
    threads = _HUGE_THREAD if len(data) > _HUGE_BYTES else None
    return await in_thread(lambda: parse(_as_object(data)), on=threads)


class _TextLimit:
    """A body's strings share it, except that each of a batch has its own and base64 has none."""

    def __init__(self) -> None:
        self._total = 0

    def check(self, field: str, pieces: Sequence[str]) -> None:
        # The head of a data URL may have spaces.
        encoded = (
            piece.isascii() and piece.find(" ", 0 if index else _URL_HEAD) < 0
            for index, piece in enumerate(pieces)
        )
        if field in _BASE64_FIELDS and all(encoded):
            return
        length = sum(map(len, pieces))
        if field != _BATCH_FIELD:
            length = self._total = self._total + length
        if length > _MOST_CHARACTERS:
            raise ApiError(400, f"prompt is too long: over {_MOST_CHARACTERS} characters", TOO_LONG)


def check_counts(data: bytes | bytearray) -> None:
    totals, in_string, escape = [0] * len(_LIMITS), 0, b""
    for start in range(0, len(data), _SLICE_BYTES):
        check_cancelled()
        piece = (escape + data[start : start + _SLICE_BYTES]).replace(b"\\\\", b"")
        escape = b"\\" * piece.endswith(b"\\")
        parts = piece.replace(b'\\"', b"").split(b'"')
        outside = b"".join(parts[in_string::2])
        in_string = (in_string + len(parts) - 1) % 2
        for index, (name, marks, most) in enumerate(_LIMITS):
            totals[index] += sum(map(outside.count, marks))
            if totals[index] > most:
                raise ApiError(400, f"The body has more than {most:,} {name}.")


def _may_pass_a_count(data: bytearray) -> bool:
    """Counts inside strings too, which is far quicker."""
    codes = np.frombuffer(data, np.uint8)
    return any(
        len(data) > most and sum(np.count_nonzero(codes == mark) for mark in marks) > most
        for _, marks, most in _LIMITS
    )


def _as_object(data: bytearray) -> dict[str, Any]:
    if len(data) > _WHOLE_BYTES or _may_pass_a_count(data):
        check_counts(data)
    try:
        if len(data) > _WHOLE_BYTES:
            value = parse_sliced(data, _TextLimit().check)
        else:
            value = parse_json(data.decode("utf-8-sig"))
    except ValueError as error:
        raise ApiError(400, f"The body is not valid JSON: {error}.") from error
    if not isinstance(value, dict):
        raise ApiError(400, "The body must be a JSON object.")
    return value


async def _read_bytes(request: web.Request) -> bytearray:
    too_large = ApiError(413, f"The body is larger than {MAX_BODY_BYTES >> 20} MiB.")
    if (request.content_length or 0) > MAX_BODY_BYTES:
        raise too_large
    data = bytearray()  # `request.read` would copy it whole, and inflate 32 MiB in one call.
    try:
        async with asyncio.timeout(request.app[STATE].options.stall_seconds):
            async for chunk in request.content.iter_any():
                if len(data) + len(chunk) > MAX_BODY_BYTES:
                    raise too_large
                data += chunk
    except web.RequestPayloadError:
        raise ApiError(400, "The body is not encoded as its headers say.") from None
    except TimeoutError:
        raise ApiError(408, "The body did not arrive in time.") from None
    return data
