"""The one conversation type that every protocol is translated to."""

import bisect
import dataclasses
import functools
import hashlib
import itertools
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal

from kapitsa_jax.errors import RequestError

type Role = Literal["system", "user", "assistant", "tool"]
type Schema = Mapping[str, Any]

# Stands in a message's content for each of its images. It is half a surrogate pair, which no valid
# text holds.
IMAGE = "\ud803"
_SLICE_CHARACTERS = 1 << 18


@dataclasses.dataclass(frozen=True)
class ImageFile:
    data: str = dataclasses.field(repr=False)  # In base64.
    place: str  # Where the client put it, for errors.
    low_detail: bool = False

    @functools.cached_property
    def digest(self) -> bytes:
        digest = hashlib.sha256()
        for piece in self.pieces():
            digest.update(piece.encode())
        return digest.digest()

    def pieces(self) -> Iterator[str]:
        """The data in slices, since a call over all of it would hold up every other thread."""
        for start in range(0, len(self.data), _SLICE_CHARACTERS):
            yield self.data[start : start + _SLICE_CHARACTERS]


@dataclasses.dataclass(frozen=True)
class Unreadable:
    """An attachment that we cannot read, and the error if it is refused for that."""

    kind: str
    error: RequestError


type Content = str | ImageFile | Unreadable


def left_out(kind: str) -> str:
    return f"[{kind} left out: this server cannot read it]"


@dataclasses.dataclass(frozen=True)
class Grammar:
    syntax: Literal["regex", "lark", "lark or gbnf"]
    definition: str


type Format = Schema | Grammar


@dataclasses.dataclass(frozen=True)
class Call:
    id: str
    name: str
    arguments: str  # JSON text, unless the reply was cut short.


@dataclasses.dataclass(frozen=True)
class Message:
    role: Role
    content: str = ""
    reasoning: str | None = None
    calls: tuple[Call, ...] = ()
    call_id: str | None = None  # The call that a tool's result answers.
    is_error: bool = dataclasses.field(default=False, kw_only=True)  # That call failed.
    name: str | None = None
    marks: tuple[int, ...] = ()  # Offsets in `content` where the client asks for a checkpoint.
    images: tuple[ImageFile, ...] = ()
    part_starts: tuple[int, ...] = ()  # Offsets in `content` of each part but the first.
    unreadable: tuple[RequestError, ...] = ()  # Of the attachments that `content` has a note for.

    def extended(self, parts: Iterable[tuple[Content, bool]], separator: str = "\n\n") -> "Message":
        """With more content, each part with whether a mark follows it.

        The separator goes only between two texts.
        """
        texts, marks, images = [self.content], list(self.marks), list(self.images)
        length, starts = len(self.content), list(self.part_starts)
        unreadable = list(self.unreadable)
        for part, marked in parts:
            if isinstance(part, Unreadable):
                unreadable.append(part.error)
                part = left_out(part.kind)
            if isinstance(part, ImageFile):
                images.append(part)
                part = IMAGE
            elif part and length and not texts[-1].endswith(IMAGE):
                part = separator + part
            if part and length:
                starts.append(length)
            if part:
                texts.append(part)
                length += len(part)
            if marked:
                marks.append(length)
        return dataclasses.replace(
            self,
            content="".join(texts),
            marks=tuple(marks),
            images=tuple(images),
            part_starts=tuple(starts),
            unreadable=tuple(unreadable),
        )

    def without(self, notes: Mapping[ImageFile, str]) -> "Message":
        """With a note in place of each of those images."""
        if not any(file in notes for file in self.images):
            return self
        first, *texts = self.content.split(IMAGE)
        fillers = [notes.get(file, IMAGE) for file in self.images]
        places = [match.start() for match in re.finditer(IMAGE, self.content)]
        growth = [0, *itertools.accumulate(len(filler) - 1 for filler in fillers)]

        def moved(offsets: tuple[int, ...]) -> tuple[int, ...]:
            return tuple(at + growth[bisect.bisect_left(places, at)] for at in offsets)

        return dataclasses.replace(
            self,
            content=first + "".join(f + text for f, text in zip(fillers, texts, strict=True)),
            marks=moved(self.marks),
            images=tuple(file for file in self.images if file not in notes),
            part_starts=moved(self.part_starts),
        )


@dataclasses.dataclass(frozen=True)
class Tool:
    name: str
    parameters: Schema
    definition: Mapping[str, Any]  # What the template is given.
    strict: bool = False
    # A tool that comes up in mid-conversation is announced there. Added to the template's list, it
    # would change the start of the prompt.
    listed: bool = True
    grammar: Grammar | None = None  # Of its only parameter, a text.

    @property
    def announcement(self) -> str:
        return f"You can now call this tool:\n{json.dumps(self.definition, ensure_ascii=False)}"

    @classmethod
    def define(cls, name: str, description: str, parameters: Schema, strict: bool) -> "Tool":
        function = {"name": name, "description": description, "parameters": parameters}
        return cls(name, parameters, {"type": "function", "function": function}, strict)


@dataclasses.dataclass(frozen=True)
class ToolChoice:
    mode: Literal["auto", "none", "required"] = "auto"
    names: tuple[str, ...] | None = None  # The only tools that may be called.
    parallel: bool = True


@dataclasses.dataclass(frozen=True)
class Conversation:
    messages: tuple[Message, ...]
    tools: tuple[Tool, ...] = ()
    tool_choice: ToolChoice = ToolChoice()
    schema: Format | None = None  # The reply's content must fit it.
    variables: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # For the template.
    # After the messages comes a new assistant turn, more of the last message, or nothing.
    ending: Literal["reply", "continue", "closed"] = "reply"
    effort: str | None = None  # How hard to reason, in the protocol's own word.

    def __post_init__(self) -> None:
        object.__setattr__(self, "messages", _results_in_order(self.messages))

    @property
    def callable_tools(self) -> tuple[Tool, ...]:
        choice = self.tool_choice
        if choice.mode == "none":
            return ()
        return tuple(t for t in self.tools if choice.names is None or t.name in choice.names)

    @property
    def constrains_calls(self) -> bool:
        """Whether a grammar holds the reply's calls to their schemas."""
        tools = self.callable_tools
        forced = self.tool_choice.mode == "required" or self.schema is not None
        narrowed = len(tools) < len(self.tools)  # The model still sees the others.
        return bool(tools) and (forced or narrowed or any(tool.strict for tool in tools))


def join_turns(messages: Iterable[Message]) -> tuple[Message, ...]:
    """Joins neighbouring assistant pieces, which some protocols send one by one."""
    turns: list[Message] = []
    for role, group in itertools.groupby(messages, lambda message: message.role):
        pieces = list(group)
        turns += [_join(pieces)] if role == "assistant" else pieces
    return tuple(turns)


def _results_in_order(messages: Sequence[Message]) -> tuple[Message, ...]:
    """Puts each turn's results in the order of their calls, since a template may show no ids."""
    ordered = list(messages)
    turns = [index for index, message in enumerate(messages) if message.role == "assistant"]
    for start, end in itertools.pairwise([*turns, len(messages)]):
        order = {call.id: rank for rank, call in enumerate(messages[start].calls)}
        places = [index for index in range(start, end) if messages[index].role == "tool"]
        ranks = [order.get(messages[index].call_id or "", len(order)) for index in places]
        for place, (_, index) in zip(places, sorted(zip(ranks, places, strict=True)), strict=True):
            ordered[place] = messages[index]
    return tuple(ordered)


def _join(pieces: list[Message]) -> Message:
    content = "".join(piece.content for piece in pieces)
    return Message(
        "assistant",
        content,
        reasoning="".join(piece.reasoning or "" for piece in pieces) or None,
        calls=tuple(call for piece in pieces for call in piece.calls),
        marks=(len(content),) if any(piece.marks for piece in pieces) else (),
        images=tuple(image for piece in pieces for image in piece.images),
    )
