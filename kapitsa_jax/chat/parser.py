"""Splits a reply, as it streams, into reasoning, content and tool calls."""

import dataclasses
from typing import Literal

from kapitsa_jax.chat.calls import CallParser
from kapitsa_jax.chat.conversation import Conversation, Tool
from kapitsa_jax.chat.scanner import Scanner, Waits
from kapitsa_jax.chat.tokenizer import CALL, END_THINK, THINK

# Whether a reply starts inside its reasoning, may open it itself, or has none.
type Reasoning = Literal["open", "possible", "never"]


@dataclasses.dataclass(frozen=True)
class Syntax:
    """What a reply may hold. By default it is all content."""

    reasoning: Reasoning = "never"
    tools: tuple[Tool, ...] = ()
    parallel: bool = True  # If not, the reply ends with its first call.
    constrained: bool = False  # A grammar holds the calls to their schemas.
    json_content: bool = False  # Content is JSON, whose strings may spell any tag.

    @classmethod
    def of(cls, conversation: Conversation, reasoning: Reasoning) -> "Syntax":
        return cls(
            reasoning=reasoning,
            tools=conversation.callable_tools,
            parallel=conversation.tool_choice.parallel,
            constrained=conversation.constrains_calls,
            json_content=conversation.schema is not None,
        )


@dataclasses.dataclass(frozen=True)
class Delta:
    kind: Literal["reasoning", "content", "call", "arguments"]
    text: str  # For "call", the tool's name.


class ReplyParser:
    """White space that only pads a tag is dropped. All other text is passed on as it is."""

    def __init__(self, syntax: Syntax) -> None:
        self.done = False
        self._syntax = syntax
        self._scanner = Scanner()
        self._deltas: list[Delta] = []
        self._space = ""  # Held back until it is known whether a tag follows.
        tools = {tool.name: tool for tool in syntax.tools}
        self._calls = CallParser(
            self._scanner,
            tools,
            syntax.constrained,
            begin=lambda name: self._emit(Delta("call", name)),
            write=lambda text: self._emit(Delta("arguments", text)),
        )
        self._reader = self._reply()

    def feed(self, text: str) -> list[Delta]:
        self._scanner.text += text
        try:
            next(self._reader)
        except StopIteration:
            self.done = True
        deltas, self._deltas = self._deltas, []
        return deltas

    def close(self, cut_short: bool = False) -> list[Delta]:
        self._scanner.ended = True
        self._calls.cut_short = cut_short
        return self.feed("")

    def _reply(self) -> Waits[None]:
        called = (yield from self._opens_reasoning()) and (yield from self._reasoning())
        if not called:
            called = yield from self._content()
        while called and self._syntax.parallel:
            yield from self._scanner.space()
            if (yield from self._scanner.accept(END_THINK)):  # The call came before it.
                yield from self._scanner.space()
            called = yield from self._content()

    def _opens_reasoning(self) -> Waits[bool]:
        if self._syntax.reasoning != "possible":
            return self._syntax.reasoning == "open"
        space = yield from self._scanner.space()
        if (yield from self._scanner.accept(THINK)):
            return True
        self._scanner.put_back(space)
        return False

    def _reasoning(self) -> Waits[bool]:
        """Reads to the end of the reasoning, and gives whether that was a call."""
        yield from self._scanner.space()
        # Under a grammar a call is checked only after the reasoning, so none counts before it.
        calls = bool(self._syntax.tools) and not self._syntax.constrained
        called = yield from self._text("reasoning", [END_THINK, CALL] if calls else [END_THINK])
        self._space = ""
        if not called:
            yield from self._scanner.space()
        return called

    def _content(self) -> Waits[bool]:
        """Reads to the end of the next call, and gives whether there was one."""
        syntax = self._syntax
        if not syntax.tools or (syntax.json_content and not (yield from self._scanner.sees(CALL))):
            yield from self._scanner.until((), lambda text: self._emit(Delta("content", text)))
            return False
        called = yield from self._text("content", [CALL])
        if not called:
            self._emit(Delta("content", self._space))
        self._space = ""
        return called

    def _text(self, kind: Literal["reasoning", "content"], ends: list[str]) -> Waits[bool]:
        def write(text: str) -> None:
            text = self._space + text
            kept = text.rstrip()
            self._space = text[len(kept) :]
            self._emit(Delta(kind, kept))

        while (yield from self._scanner.until(ends, write)) == CALL:
            if (yield from self._calls.call()):
                return True
            write(CALL)
        return False

    def _emit(self, delta: Delta) -> None:
        if delta.text:
            self._deltas.append(delta)
