"""What each protocol makes of a request's replies: one JSON value, or server-sent events."""

import json
from typing import Any, Protocol

from kapitsa_jax.chat.jobs import Update
from kapitsa_jax.protocols.errors import ApiError

_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


class Answer(Protocol):
    """`whole` gives the plain response. The other methods give the text of a stream's events."""

    id: str

    def prepare(self) -> None:
        """Does ahead what needs no output, while the engine computes a stream's prompt."""

    def whole(self) -> dict[str, Any]: ...
    def start(self) -> str: ...
    def update(self, update: Update) -> str: ...
    def keep_alive(self) -> str: ...
    def end(self) -> str: ...
    def error(self, error: ApiError) -> str: ...


def event(data: dict[str, Any]) -> str:
    return f"data: {_encode(data)}\n\n"


def named_event(type: str, **fields: Any) -> str:
    return f"event: {type}\n{event({'type': type, **fields})}"
