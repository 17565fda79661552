"""Reads JSON that came from a client or a model."""

import json
import math
import re
from collections.abc import Callable
from typing import Any

MAX_DEPTH = 64

_SURROGATE = re.compile("[\ud800-\udfff]")
_ESCAPED_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")


def parse_json(text: str) -> Any:
    """Gives a shallow value with finite numbers and valid Unicode, or raises ValueError."""
    try:
        value = json.loads(text, parse_float=_finite, parse_constant=_finite)
    except RecursionError:
        raise ValueError(f"it is nested more than {MAX_DEPTH} deep") from None
    if text.count("[") + text.count("{") > MAX_DEPTH:  # Spares a long list of ids the walk.
        _check_depth(value)
    if _ESCAPED_SURROGATE.search(text):
        # JavaScript clients send half a pair when they shorten a text in the middle of an emoji.
        return map_strings(lambda string: _SURROGATE.sub("\ufffd", string), value)
    return value


def parse_object(text: str) -> dict[str, Any] | None:
    try:
        value = parse_json(text)
    except ValueError:
        return None
    return value if isinstance(value, dict) else None


def map_strings(function: Callable[[str], str], value: Any) -> Any:
    """Applies `function` to every string and key."""
    if isinstance(value, str):
        return function(value)
    if isinstance(value, list):
        return [map_strings(function, item) for item in value]
    if isinstance(value, dict):
        return {function(key): map_strings(function, item) for key, item in value.items()}
    return value


def _finite(literal: str) -> float:
    number = float(literal)
    if not math.isfinite(number):
        raise ValueError(f"{literal[:20]} is not a finite number")
    return number


def _check_depth(value: Any) -> None:
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        containers = [item for item in level if isinstance(item, (dict, list))]
        if not containers:
            return
        level = [item for c in containers for item in (c.values() if isinstance(c, dict) else c)]
    raise ValueError(f"it is nested more than {MAX_DEPTH} deep")
