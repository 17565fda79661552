"""Anthropic Messages."""

import dataclasses
import json
import re
import secrets
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from kapitsa_jax.chat.conversation import (
    Call,
    Content,
    Conversation,
    ImageFile,
    Message,
    Tool,
    ToolChoice,
    join_turns,
    left_out,
)
from kapitsa_jax.chat.jobs import GenerationSettings, Replies, Update
from kapitsa_jax.chat.json_text import parse_object
from kapitsa_jax.chat.replies import Part
from kapitsa_jax.protocols import images
from kapitsa_jax.protocols.answers import named_event
from kapitsa_jax.protocols.attachments import OR_UNREAD, UnreadPart
from kapitsa_jax.protocols.body import Array, Blocks, Body, Invalid, Object, Other, tagged
from kapitsa_jax.protocols.common import (
    Caller,
    GenerationOptions,
    TemplateOptions,
    TokenLimit,
    ToolName,
    checked_tools,
)
from kapitsa_jax.protocols.errors import ApiError, FieldError
from kapitsa_jax.protocols.refused import REFUSED_OUTSIDE_CHAT

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}
# This line differs in every request, so nothing after it could be cached.
_BILLING_HEADER = re.compile(r"\Ax-anthropic-billing-header:.*\n*")
_REMINDERS = ("<system-reminder>", "Tool loaded.")
_HOSTED_BLOCK = r"redacted_thinking|(server|mcp)_tool_use|\w+_tool_result"
# Clients expect a signature. Reasoning is plain text here, so there is nothing to sign.
_SIGNATURE = "unsigned"


def error_body(error: ApiError) -> dict[str, Any]:
    kind = _ERROR_TYPES.get(error.status, "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": str(error)}}


class _Block(Body):
    cache_control: Any = None

    @property
    def marked(self) -> bool:
        return self.cache_control is not None


class _Tool(_Block):
    type: Literal["custom"] = "custom"
    name: ToolName
    description: str = ""
    input_schema: Object
    input_examples: Array[Object] = ()
    strict: bool = False
    defer_loading: bool = False

    def tool(self, listed: bool) -> Tool:
        examples = (f"\nExample: {json.dumps(e, ensure_ascii=False)}" for e in self.input_examples)
        description = self.description + "".join(examples)
        tool = Tool.define(self.name, description, self.input_schema, self.strict)
        return dataclasses.replace(tool, listed=listed)


class _HostedTool(_Block):
    """Anthropic runs or describes these, so they are left out of the prompt."""

    type: str
    name: str | None = None


type _AnyTool = Annotated[_Tool | _HostedTool, tagged()]


class _Text(_Block):
    type: Literal["text"]
    text: str


class _TextSource(Body):
    type: Literal["text"]
    data: str


class _BlocksSource(Body):
    type: Literal["content"]
    content: Blocks[Annotated[_Text | Other, tagged()]]

    @property
    def data(self) -> str:
        return "\n\n".join(
            b.text if isinstance(b, _Text) else left_out(b.type) for b in self.content
        )


class _Citations(Body):
    enabled: bool = False


class _Document(_Block):
    type: Literal["document"]
    source: Annotated[_TextSource | _BlocksSource, tagged()]
    title: str = ""
    context: str = ""
    citations: _Citations = _Citations()

    @property
    def text(self) -> str:
        fields = {"Title": self.title, "Context": self.context}
        head = "".join(f"{name}: {text}\n" for name, text in fields.items() if text)
        return f"{head}\n{self.source.data}" if head else self.source.data

    def check(self, path: str) -> None:
        if self.citations.enabled:
            raise FieldError(f"{path}.citations", "is not supported")


class _Base64Source(Body):
    type: Literal["base64"]
    media_type: images.MediaType = ""
    data: str

    def file(self, path: str) -> ImageFile:
        return ImageFile(self.data, f"{path}.data")


class _UrlSource(images.ImageUrl):
    type: Literal["url"]


class _Image(_Block):
    type: Literal["image"]
    source: Annotated[_Base64Source | _UrlSource, tagged()]


class _ToolReference(Body):
    type: Literal["tool_reference"]
    tool_name: str


type _ResultPart = Annotated[
    _Text | _Document | _Image | _ToolReference | Other, tagged(), OR_UNREAD
]


class _ToolResult(_Block):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Blocks[_ResultPart] = ()
    is_error: bool = False

    def message(self, tools: Mapping[str, Tool], path: str) -> Message:
        parts = [
            (_content(part, tools, f"{path}.content[{index}]"), False)
            for index, part in enumerate(self.content)
        ]
        empty = Message("tool", call_id=self.tool_use_id, is_error=self.is_error)
        return empty.extended([*parts, ("", self.marked)])


class _ChangedTool(Body):
    name: str | None = None
    definition: _AnyTool | None = None

    @property
    def tool_name(self) -> str:
        return (self.definition or self).name or ""

    @model_validator(mode="after")
    def _has_name(self) -> Self:
        if (self.definition or self).name is None:
            raise Invalid("definition.name" if self.definition else "name", "is required")
        return self


class _ToolChange(_Block):
    type: Literal["tool_addition", "tool_removal"]
    tool: _ChangedTool


def _content(
    block: _Text | _Document | _Image | _ToolReference | _ToolChange | UnreadPart | Other,
    tools: Mapping[str, Tool],
    path: str,
) -> Content:
    match block:
        case _Text() | _Document():
            return block.text
        case _Image():
            return block.source.file(f"{path}.source")
        case UnreadPart():
            return block.content(path)
        case _ToolReference():
            return _announcement(block.tool_name, tools)
        case _ToolChange():
            return _announcement(
                block.tool.tool_name, tools if block.type == "tool_addition" else {}
            )
    return left_out(block.type)


def _announcement(name: str, tools: Mapping[str, Tool]) -> str:
    return tools[name].announcement if name in tools else f"The tool {name} is not available."


type _InputBlock = Annotated[
    _Text | _Document | _Image | _ToolResult | _ToolChange | Other,
    tagged(other=_HOSTED_BLOCK, refused=images.VIDEO_PARTS),
    OR_UNREAD,
]


class _Effort(Body):
    UNSUPPORTED: ClassVar[Mapping[str, Any]] = {"task_budget": None}

    effort: str | None = None


class _InputTurn(Body):
    role: Literal["user", "system"]
    content: Blocks[_InputBlock] = ()
    clear_at: Literal["next_user_message", "never"] = "never"
    output_config: _Effort = _Effort()

    @model_validator(mode="after")
    def _has_content(self) -> Self:
        if "content" not in self.model_fields_set and self.output_config.effort is None:
            raise Invalid("content", "is required")
        return self

    def messages(self, tools: Mapping[str, Tool], path: str) -> list[Message]:
        if self.role == "system" and not self.content:
            return []
        results, rest = [], []
        for index, block in enumerate(self.content):
            if isinstance(block, _Document):
                block.check(f"{path}.content[{index}]")
            if isinstance(block, _ToolResult):
                results.append(block.message(tools, f"{path}.content[{index}]"))
            elif not isinstance(block, Other):
                rest.append((_content(block, tools, f"{path}.content[{index}]"), block.marked))
        # The client writes reminders, not the user. Rendered as a user's turn, one would end the
        # tool loop, and the template would drop the loop's reasoning.
        only_reminders = results and all(
            isinstance(part, str) and part.lstrip().startswith(_REMINDERS) for part, _ in rest
        )
        last = results.pop() if only_reminders else Message(self.role)
        return [*results, last.extended(rest)]


class _Thinking(_Block):
    type: Literal["thinking"]
    thinking: str


class _ToolUse(_Block):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Object | None = None


class _AssistantTurn(Body):
    role: Literal["assistant"]
    content: Blocks[Annotated[_Text | _Thinking | _ToolUse | Other, tagged(other=_HOSTED_BLOCK)]]

    def messages(self, tools: Mapping[str, Tool], path: str) -> Iterator[Message]:
        """One for each block. `join_turns` makes one turn of them."""
        for block in self.content:
            marks = (0,) if isinstance(block, _Block) and block.marked else ()
            match block:
                case _Text():
                    yield Message("assistant", block.text, marks=marks)
                case _Thinking():
                    yield Message("assistant", reasoning=block.thinking, marks=marks)
                case _ToolUse():
                    call = Call(block.id, block.name, json.dumps(block.input or {}))
                    yield Message("assistant", calls=(call,), marks=marks)


class _Mode(Body):
    type: Literal["auto", "any", "none"] = "auto"
    disable_parallel_tool_use: bool = False

    def choice(self) -> ToolChoice:
        if self.type == "none":
            return ToolChoice("none")
        parallel = not self.disable_parallel_tool_use
        return ToolChoice("required" if self.type == "any" else "auto", parallel=parallel)


class _NamedChoice(Body):
    type: Literal["tool"]
    name: str

    def choice(self) -> ToolChoice:
        return ToolChoice("required", (self.name,), parallel=False)


class _Format(Body):
    type: Literal["json_schema"]
    output_schema: Object = Field(alias="schema")


type _OptionalFormat = Annotated[_Format | None, BeforeValidator(lambda v: None if v == {} else v)]


class _OutputConfig(_Effort):
    format: _OptionalFormat = None


class _ThinkingConfig(Body):
    type: str = "disabled"
    budget_tokens: TokenLimit = None


class _Edit(Body):
    keep: Any = None


class _ContextManagement(Body):
    edits: Array[_Edit] = ()


class MessagesInput(TemplateOptions):
    """The fields that make the prompt."""

    messages: Array[Annotated[_InputTurn | _AssistantTurn, tagged("role")]]
    system: Blocks[Annotated[_Text | _Document, tagged()]] = ()
    tools: Array[_AnyTool] = ()
    tool_choice: Annotated[_Mode | _NamedChoice, tagged()] = _Mode()
    thinking: _ThinkingConfig = _ThinkingConfig()
    context_management: _ContextManagement = _ContextManagement()
    output_config: _OutputConfig = _OutputConfig()
    output_format: _OptionalFormat = None

    @property
    def _needs_turns(self) -> bool:
        return True

    def conversation(self) -> Conversation:
        tools = self._offered()
        turns = join_turns(
            message
            for index, turn in self._shown()
            for message in turn.messages(tools, f"messages[{index}]")
        )
        if not turns and self._needs_turns:
            raise FieldError("messages", "must not be empty")
        keep_thinking = any(edit.keep == "all" for edit in self.context_management.edits)
        is_prefill = turns and turns[-1].role == "assistant" and not turns[-1].calls
        format = self.output_config.format or self.output_format
        return Conversation(
            messages=(*self._system(), *turns),
            tools=checked_tools(list(tools.values())),
            tool_choice=self.tool_choice.choice(),
            schema=self.content_format(format.output_schema if format else None),
            variables=self.variables(self.thinking.type != "disabled", keep_thinking),
            ending="continue" if is_prefill else "reply",
            effort=self._effort(),
        )

    def _shown(self) -> Iterator[tuple[int, _InputTurn | _AssistantTurn]]:
        users = (index for index, turn in enumerate(self.messages) if turn.role == "user")
        last_user = max(users, default=0)
        for index, turn in enumerate(self.messages):
            if not (turn.role == "system" and turn.clear_at != "never" and index < last_user):
                yield index, turn

    def _effort(self) -> str | None:
        """A system message may change the request's."""
        own = (turn.output_config.effort for turn in self.messages[::-1] if turn.role == "system")
        return next(filter(None, own), self.output_config.effort)

    def _system(self) -> list[Message]:
        for index, block in enumerate(self.system):
            if isinstance(block, _Document):
                block.check(f"system[{index}]")
        message = Message("system").extended(
            (_BILLING_HEADER.sub("", block.text), block.marked) for block in self.system
        )
        if any(tool.marked for tool in self.tools):
            message = dataclasses.replace(message, marks=(0, *message.marks))
        return [message] if message.content else []

    def _offered(self) -> dict[str, Tool]:
        # We run no hosted tool search, so with one, deferred tools would never be announced.
        list_all = any(entry.type.startswith("tool_search") for entry in self.tools)
        declared = [
            entry.tool(listed=list_all or not entry.defer_loading)
            for entry in self.tools
            if isinstance(entry, _Tool)
        ]
        added = (
            block.tool.definition
            for turn in self.messages
            for block in turn.content
            if isinstance(block, _ToolChange) and block.type == "tool_addition"
        )
        inline = [entry.tool(listed=False) for entry in added if isinstance(entry, _Tool)]
        return {tool.name: tool for tool in (*inline, *checked_tools(declared))}


class MessagesRequest(MessagesInput, GenerationOptions):
    UNSUPPORTED: ClassVar[Mapping[str, Any]] = {
        **REFUSED_OUTSIDE_CHAT,
        "citations": None,
        "compaction": None,
        "container": None,
        "mcp_servers": [],
        "resumption": {"type": "disabled"},
        "thread": None,
        "max_completion_tokens": None,
        "max_new_tokens": None,
        "max_output_tokens": None,
        "n_predict": None,
    }

    max_tokens: TokenLimit

    @property
    def _needs_turns(self) -> bool:
        return self.max_tokens != 0  # The system text alone may warm the cache.

    def settings(self, caller: Caller) -> GenerationSettings:
        return self._settings(caller, thinking_budget=self.budget(self.thinking.budget_tokens))


class MessagesAnswer:
    def __init__(self, model: str, generation: Replies) -> None:
        self._generation = generation
        self._reply = generation.replies[0]
        self._open: Part | None = None
        self._index = -1
        self.id = f"msg_{secrets.token_hex(12)}"
        self._head = {
            "id": self.id,
            "type": "message",
            "role": "assistant",
            "model": model,
            "seed": generation.settings.sampling.seed,
        }

    def whole(self) -> dict[str, Any]:
        content = [_whole_block(part) for part in self._reply.parts]
        return {**self._head, "content": content, **self._stop(), **self._totals()}

    def prepare(self) -> None:
        pass

    def start(self) -> str:
        unfinished: dict[str, Any] = {"content": [], "stop_reason": None, "stop_sequence": None}
        return named_event(
            "message_start", message={**self._head, **unfinished, "usage": self._usage()}
        )

    def update(self, update: Update) -> str:
        events = ""
        for delta in update.deltas:
            if delta.is_new:
                events += self._close_block() + self._open_block(delta.part)
            if delta.text:
                events += self._delta(_delta(delta.part, delta.text))
        return events

    def keep_alive(self) -> str:
        return named_event("ping")

    def end(self) -> str:
        ending = named_event("message_delta", delta=self._stop(), **self._totals())
        return self._close_block() + ending + named_event("message_stop")

    def error(self, error: ApiError) -> str:
        return named_event(**error_body(error))

    def _open_block(self, part: Part) -> str:
        self._open, self._index = part, self._index + 1
        return named_event("content_block_start", index=self._index, content_block=_block(part, ""))

    def _close_block(self) -> str:
        if self._open is None:
            return ""
        signature = {"type": "signature_delta", "signature": _SIGNATURE}
        last = self._delta(signature) if self._open.kind == "reasoning" else ""
        return last + named_event("content_block_stop", index=self._index)

    def _delta(self, delta: dict[str, str]) -> str:
        return named_event("content_block_delta", index=self._index, delta=delta)

    def _stop(self) -> dict[str, Any]:
        reply = self._reply
        clamped = len(reply.tokens) != self._generation.settings.max_tokens
        reasons = {
            "stop": "end_turn",
            "stop_string": "stop_sequence",
            "calls": "tool_use",
            "length": "model_context_window_exceeded" if clamped else "max_tokens",
        }
        return {"stop_reason": reasons[reply.finish or "stop"], "stop_sequence": reply.stop_string}

    def _totals(self) -> dict[str, Any]:
        return {"usage": self._usage(), "cache": self._generation.cache_report()}

    def _usage(self) -> dict[str, int]:
        cached = self._reply.reuse.total
        return {
            "input_tokens": self._generation.prompt_tokens - cached,
            "cache_read_input_tokens": cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": self._generation.output_tokens,
        }


def _whole_block(part: Part) -> dict[str, Any]:
    if part.is_broken:  # An `input` must be an object, and the model wrote none.
        note = f"[call to {part.name} left out: its arguments are not valid JSON]"
        return {"type": "text", "text": f"{note}\n{part.text}"}
    return _block(part, part.text)


def _block(part: Part, text: str) -> dict[str, Any]:
    match part.kind:
        case "reasoning":
            return {"type": "thinking", "thinking": text, "signature": _SIGNATURE if text else ""}
        case "content":
            return {"type": "text", "text": text}
    arguments = parse_object(text) or {}
    return {"type": "tool_use", "id": f"toolu_{part.id}", "name": part.name, "input": arguments}


def _delta(part: Part, text: str) -> dict[str, str]:
    match part.kind:
        case "reasoning":
            return {"type": "thinking_delta", "thinking": text}
        case "content":
            return {"type": "text_delta", "text": text}
    return {"type": "input_json_delta", "partial_json": text}
