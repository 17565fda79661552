"""Reads JSON that came from a client or a model."""

import array
import contextlib
import json
import math
import re
from collections.abc import Callable
from typing import Any

import pydantic_core

MAX_DEPTH = 64

_HUGE = 1e300
_SURROGATE = re.compile("[\ud800-\udfff]")
_ESCAPED_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")


def parse_json(text: str) -> Any:
    """Gives a shallow value with finite numbers and valid Unicode, or raises ValueError."""
    # This parser is three times as fast. Python's decides whatever it refuses or may read wrongly.
    with contextlib.suppress(ValueError, TypeError):
        value = pydantic_core.from_json(text, cache_strings=False)
        if _is_ordinary(value):
            return value
    return _parse_carefully(text)


def _is_ordinary(value: Any) -> bool:
    """Whether it is within the depth limit, and has no huge number."""
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        inner: list[Any] = []
        nests = False
        for item in level:
            if (kind := type(item)) is dict:
                inner += item.values()
                nests = True
            elif kind is list:
                inner += () if _holds_ids(item) else item
                nests = True
            elif (kind is int or kind is float) and not -_HUGE < item < _HUGE:
                return False
        if not nests:
            return True
        level = inner
    return False


def _holds_ids(items: list[Any]) -> bool:
    if not items or type(items[0]) is not int:
        return False
    try:
        array.array("Q", items)
    except (TypeError, OverflowError):
        return False
    return True


def _parse_carefully(text: str) -> Any:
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
