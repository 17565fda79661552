"""Typed access to a request's JSON, with errors that name the field. Null counts as absent."""

import json
from collections.abc import Mapping
from typing import Any, NoReturn, overload

from kapitsa_jax.server.errors import ApiError

_REQUIRED: Any = ...
_NAMES = {str: "a string", bool: "true or false", list: "an array", dict: "an object"}


class Fields:
    def __init__(self, values: dict[str, Any], path: str = "") -> None:
        self.values = values
        self._path = path

    def __contains__(self, key: str) -> bool:
        return self.values.get(key) is not None

    def get(self, key: str) -> Any:
        return self.values.get(key)

    def place(self, key: str) -> str:
        return self._path + key

    def fail(self, key: str, problem: str) -> NoReturn:
        path = self.place(key)
        raise ApiError(400, f"{path} {problem}.", param=path)

    def refuse(self, neutral: Mapping[str, Any]) -> None:
        """Fails on an option that we do not honour, unless its value would change nothing."""
        for key, harmless in neutral.items():
            if self.get(key) not in (None, harmless):
                self.fail(key, "is not supported")

    @overload
    def string(self, key: str, default: str = ...) -> str: ...
    @overload
    def string(self, key: str, default: None) -> str | None: ...
    def string(self, key: str, default: str | None = _REQUIRED) -> str | None:
        return self._typed(key, str, default)

    def boolean(self, key: str, default: bool = False) -> bool:
        return self._typed(key, bool, default)

    def array(self, key: str) -> list[Any]:
        return self._typed(key, list, [])

    def one_of(self, key: str, allowed: tuple[str, ...], default: str = _REQUIRED) -> str:
        value = self.string(key, default)
        if value not in allowed:
            self.fail(key, f"must be one of {', '.join(allowed)}, not {json.dumps(value[:40])}")
        return value

    @overload
    def integer(self, key: str, low: int, high: int, default: int = ...) -> int: ...
    @overload
    def integer(self, key: str, low: int, high: int, default: None) -> int | None: ...
    def integer(self, key: str, low: int, high: int, default: int | None = _REQUIRED) -> int | None:
        if key not in self:
            return self._absent(key, default)
        value = self.values[key]
        if type(value) not in (int, float) or not low <= value <= high or value != int(value):
            self.fail(key, f"must be an integer from {low} to {high}")
        return int(value)

    def number(self, key: str, low: float, high: float, default: float = _REQUIRED) -> float:
        if key not in self:
            return self._absent(key, default)
        value = self.values[key]
        if type(value) not in (int, float) or not low <= value <= high:
            self.fail(key, f"must be a number from {low:g} to {high:g}")
        return float(value)

    def object(self, key: str, required: bool = False) -> "Fields":
        return Fields(self._typed(key, dict, _REQUIRED if required else {}), f"{self._path}{key}.")

    def objects(self, key: str, required: bool = False) -> list["Fields"]:
        items = self._typed(key, list, _REQUIRED if required else [])
        for index, item in enumerate(items):
            if not isinstance(item, dict):
                self.fail(f"{key}[{index}]", "must be an object")
        return [Fields(item, f"{self._path}{key}[{index}].") for index, item in enumerate(items)]

    def blocks(self, key: str, text_type: str = "text") -> list["Fields"]:
        """Reads content, where a string is short for one block of text."""
        value = self.get(key)
        if isinstance(value, str):
            return [Fields({"type": text_type, "text": value}, f"{self._path}{key}.")]
        if not isinstance(value, list | None):
            self.fail(key, "must be a string or an array")
        return self.objects(key)

    def _typed(self, key: str, kind: type, default: Any) -> Any:
        if key not in self:
            return self._absent(key, default)
        if not isinstance(self.values[key], kind):
            self.fail(key, f"must be {_NAMES[kind]}")
        return self.values[key]

    def _absent(self, key: str, default: Any) -> Any:
        if default is _REQUIRED:
            self.fail(key, "is required")
        return default
