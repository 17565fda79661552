"""Reads JSON that came from a client or a model."""

import array
import re
import sys
from collections.abc import Callable
from typing import Any

import pydantic_core

MAX_DEPTH = 64

_TOO_DEEP = f"it is nested more than {MAX_DEPTH} deep"
_HIGH, _LOW = r"[89abAB][0-9a-fA-F]{2}", r"[c-fC-F][0-9a-fA-F]{2}"  # What follows `\ud`.
# It passes over whole pairs, unless a backslash before one may escape its first half.
_MAYBE_HALF = re.compile(
    rf"\\u[dD](?:{_HIGH}(?!\\u[dD]{_LOW})|(?<![^\\]\\u[dD]{_HIGH}\\u[dD]){_LOW})"
)
# Escaped backslashes and whole pairs, or in the group half a pair.
_ESCAPE = re.compile(rf"(?:\\\\|\\u[dD]{_HIGH}\\u[dD]{_LOW})++|(\\u[dD](?:{_HIGH}|{_LOW}))")


def parse_json(text: str) -> Any:
    """Gives a shallow value with finite numbers and valid Unicode, or raises ValueError."""
    if _MAYBE_HALF.search(text):
        # JavaScript clients send half a pair when they shorten a text in the middle of an emoji.
        text = _ESCAPE.sub(lambda found: r"\ufffd" if found[1] else found[0], text)
    try:
        value = pydantic_core.from_json(text.encode(), cache_strings=False)
    except ValueError as error:  # The parser's own limit of depth is higher than ours.
        raise ValueError(str(error).replace("recursion limit exceeded", _TOO_DEEP)) from None
    _check(value)
    return value


def _check(value: Any) -> None:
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
            elif (kind is int or kind is float) and not abs(item) <= sys.float_info.max:
                raise ValueError("it holds a value that is not a finite number in a float's range")
        if not nests:
            return
        level = inner
    raise ValueError(_TOO_DEEP)


def _holds_ids(items: list[Any]) -> bool:
    if not items or type(items[0]) is not int:
        return False
    try:
        array.array("Q", items)
    except (TypeError, OverflowError):
        return False
    return True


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
