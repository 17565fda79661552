"""Parses a tool call as it streams, in Qwen's XML or in Hermes JSON, from after `<tool_call>`."""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any

from kapitsa_jax.chat import parameters
from kapitsa_jax.chat.conversation import Schema, Tool
from kapitsa_jax.chat.json_text import parse_object
from kapitsa_jax.chat.scanner import Scanner, Waits
from kapitsa_jax.chat.tokenizer import END_CALL

FUNCTION, END_FUNCTION = "<function=", "</function>"
PARAMETER, END_PARAMETER = "<parameter=", "</parameter>"

_AFTER_PARAMETER = (PARAMETER, END_FUNCTION, END_CALL)
_JSON_HEAD = re.compile(r'\{\s*"name"\s*:\s*"([^"\\]+)"\s*,\s*"(?:arguments|parameters)"\s*:\s*')


class CallParser:
    def __init__(
        self,
        scanner: Scanner,
        tools: Mapping[str, Tool],
        constrained: bool,
        begin: Callable[[str], None],
        write: Callable[[str], None],
    ) -> None:
        """`begin` gets a call's name, and `write` its arguments' JSON piece by piece."""
        self.cut_short = False  # The text ended before the model did.
        self._scanner = scanner
        self._tools = tools
        self._constrained = constrained
        self._begin = begin
        self._write = write

    def call(self) -> Waits[bool]:
        """Takes one call. If none starts here, takes nothing and gives False."""
        scanner = self._scanner
        space = yield from scanner.space()
        if (yield from scanner.sees(FUNCTION)):
            found = yield from self._xml_call()
        else:
            found = bool((yield from scanner.sees("{"))) and (yield from self._json_call())
        if not found:
            scanner.put_back(space)
        return found

    def _xml_call(self) -> Waits[bool]:
        scanner = self._scanner
        name = yield from self._tag(FUNCTION)
        if name is None:
            return False
        self._begin(name)
        schema = self._tools[name].parameters if name in self._tools else {}
        self._write("{")
        separator = ""
        while True:
            yield from scanner.space()
            key = yield from self._tag(PARAMETER)
            if key is None:
                break
            self._write(f"{separator}{json.dumps(key, ensure_ascii=False)}: ")
            if not (yield from self._value(parameters.properties(schema).get(key), schema)):
                return True
            separator = ", "
        # Arguments that were cut short stay invalid JSON, so that no client runs half a call.
        if (yield from scanner.accept(END_FUNCTION)) or not self.cut_short:
            self._write("}")
        yield from scanner.space()
        yield from scanner.accept(END_CALL)
        return True

    def _tag(self, opening: str) -> Waits[str | None]:
        """Takes a tag such as `<function=name>` and gives the name, or takes nothing."""
        if not (yield from self._scanner.accept(opening)):
            return None
        pieces: list[str] = []
        end = yield from self._scanner.until((">", "\n"), pieces.append)
        name = "".join(pieces)
        if end == ">" and name:
            return name
        self._scanner.put_back(opening + name + end)
        return None

    def _value(self, schema: Any, root: Schema) -> Waits[bool]:
        """Writes one parameter's value, and gives whether it was whole."""
        allowed = parameters.types(schema, root)
        quoted = self._constrained and not parameters.is_bare(schema, root)  # It is JSON already.
        if allowed == {"string"} and not quoted:
            self._write('"')
            whole = yield from self._value_text(
                lambda text: self._write(json.dumps(text, ensure_ascii=False)[1:-1])
            )
            self._write('"' if whole else "")
            return whole
        pieces: list[str] = []
        whole = yield from self._value_text(pieces.append)
        if whole:
            text = "".join(pieces)
            self._write(text if quoted else parameters.typed_json(text, allowed))
        return whole

    def _value_text(self, sink: Callable[[str], object]) -> Waits[bool]:
        """Passes on all between the tags but the one newline that pads each end."""
        scanner = self._scanner
        yield from scanner.accept("\n")
        # A grammar ends a value at a closing tag on its own line, and nowhere else.
        ends = (
            [f"\n{END_PARAMETER}\n"] if self._constrained else [f"\n{END_PARAMETER}", END_PARAMETER]
        )
        while end := (yield from scanner.until(ends, sink)):
            space = yield from scanner.space()
            if (yield from scanner.sees(*_AFTER_PARAMETER)) or not scanner.text:
                return True
            sink(end)  # The value itself spells a closing tag.
            scanner.put_back(space)
        return False

    def _json_call(self) -> Waits[bool]:
        scanner = self._scanner
        text = scanner.take(1)
        pieces: list[str] = []
        end = yield from scanner.until(("{", END_CALL), pieces.append)
        text += "".join(pieces)
        scanner.put_back(end)
        if end == "{" and (head := _JSON_HEAD.fullmatch(text)):
            self._begin(head[1])
            yield from self._json_object(self._write)
            yield from scanner.space()
            yield from scanner.accept("}")
        else:
            scanner.put_back(text)
            if not (yield from self._unusual_json_call()):
                return False
        yield from scanner.space()
        yield from scanner.accept(END_CALL)
        return True

    def _unusual_json_call(self) -> Waits[bool]:
        """Reads the whole of a call whose name comes last, or whose arguments are no object."""
        pieces: list[str] = []
        yield from self._json_object(pieces.append)
        call = parse_object("".join(pieces)) or {}
        name, arguments = call.get("name"), call.get("arguments", call.get("parameters")) or {}
        if isinstance(arguments, str):
            arguments = parse_object(arguments)
        if not (name and isinstance(name, str) and isinstance(arguments, dict)):
            self._scanner.put_back("".join(pieces))
            return False
        self._begin(name)
        self._write(json.dumps(arguments, ensure_ascii=False))
        return True

    def _json_object(self, sink: Callable[[str], object]) -> Waits[None]:
        """Passes on text up to the brace that closes the first, or up to `</tool_call>`."""
        scanner, depth = self._scanner, 0
        while mark := (yield from scanner.until(("{", "}", '"', END_CALL), sink)):
            if mark == END_CALL:
                scanner.put_back(mark)
                return
            sink(mark)
            if mark == '"':
                yield from self._json_string(sink)
            depth += {"{": 1, "}": -1}.get(mark, 0)
            if depth == 0:
                return

    def _json_string(self, sink: Callable[[str], object]) -> Waits[None]:
        scanner = self._scanner
        while (mark := (yield from scanner.until(('"', "\\"), sink))) == "\\":
            yield from scanner.more()
            sink(mark + scanner.take(1))
        sink(mark)
