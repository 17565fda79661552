"""OpenAI Responses."""

import base64
import dataclasses
import itertools
import json
import secrets
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from kapitsa_jax.chat.conversation import (
    Call,
    Content,
    Conversation,
    Grammar,
    Message,
    Tool,
    ToolChoice,
    join_turns,
    left_out,
)
from kapitsa_jax.chat.jobs import GenerationSettings, Replies, Update
from kapitsa_jax.chat.json_text import parse_object
from kapitsa_jax.chat.model import ChatModel
from kapitsa_jax.chat.replies import Part
from kapitsa_jax.interface.requests import MAX_TOP_LOGPROBS, Token
from kapitsa_jax.protocols import formats, images, openai_common, stored_items
from kapitsa_jax.protocols.answers import named_event
from kapitsa_jax.protocols.attachments import OR_UNREAD, UnreadPart
from kapitsa_jax.protocols.body import (
    Array,
    Blocks,
    Body,
    Object,
    Other,
    Verbatim,
    integer,
    present,
    tagged,
)
from kapitsa_jax.protocols.common import (
    Caller,
    GenerationOptions,
    TemplateOptions,
    ToolName,
    checked_tools,
)
from kapitsa_jax.protocols.errors import ApiError, FieldError
from kapitsa_jax.protocols.refused import REFUSED_OUTSIDE_CHAT

# The request's fields that a response repeats, with their defaults.
_ECHOED: dict[str, Any] = {
    "instructions": None,
    "max_output_tokens": None,
    "metadata": {},
    "parallel_tool_calls": True,
    "previous_response_id": None,
    "reasoning": None,
    "store": True,
    "text": {"format": {"type": "text"}},
    "tool_choice": "auto",
    "tools": [],
    "top_logprobs": 0,
}
# The model sees a custom tool as a function that takes one text.
_CUSTOM_PARAMETERS = {
    "type": "object",
    "properties": {"input": {"type": "string"}},
    "required": ["input"],
}
_REASONING_PREFIX = "kapitsa:"


@dataclasses.dataclass(frozen=True)
class _Offered:
    """A tool, and what the client calls it."""

    tool: Tool
    name: str
    namespace: str | None = None
    is_custom: bool = False


class _FunctionTool(Body):
    type: Literal["function"]
    name: ToolName
    description: str = ""
    parameters: Object | None = None
    strict: bool = False

    def offered(self, namespace: str | None) -> _Offered:
        parameters = self.parameters or {"type": "object", "properties": {}}
        name = _full_name(namespace, self.name)
        return _Offered(
            Tool.define(name, self.description, parameters, self.strict), self.name, namespace
        )


class _CustomFormat(Body):
    syntax: Literal["lark", "regex"] = "lark"
    definition: str = ""


class _CustomTool(Body):
    type: Literal["custom"]
    name: ToolName
    description: str = ""
    format: _CustomFormat = _CustomFormat()
    strict: bool = False

    def offered(self, namespace: str | None) -> _Offered:
        description = self.description
        if grammar := self.format.definition:
            description += f"\n\nThe input must follow this grammar:\n{grammar}"
        name = _full_name(namespace, self.name)
        tool = Tool.define(name, description, _CUSTOM_PARAMETERS, self.strict or bool(grammar))
        if grammar:
            tool = dataclasses.replace(tool, grammar=Grammar(self.format.syntax, grammar))
        return _Offered(tool, self.name, namespace, is_custom=True)


class _Namespace(Body):
    type: Literal["namespace"]
    name: ToolName
    tools: Array[Annotated[_FunctionTool | _CustomTool | Other, tagged()]] = ()


type _Tool = Annotated[_FunctionTool | _CustomTool | _Namespace | Other, tagged()]


def _flatten(tools: Sequence[_Tool], namespace: str | None = None) -> Iterator[_Offered]:
    """Leaves out hosted tools, which only OpenAI can run."""
    for entry in tools:
        if isinstance(entry, _Namespace):
            yield from _flatten(entry.tools, entry.name)
        elif not isinstance(entry, Other):
            yield entry.offered(namespace)


def _full_name(namespace: str | None, name: str) -> str:
    return name if namespace in (None, "", "functions") else f"{namespace}.{name}"


class _Text(Body):
    type: Literal["input_text", "output_text", "text"]
    text: str


class _Refusal(Body):
    type: Literal["refusal"]
    text: str = Field(alias="refusal")


class _Image(Body):
    UNSUPPORTED: ClassVar[Mapping[str, Any]] = {"file_id": None}

    type: Literal["input_image"]
    image_url: images.DataUrl
    detail: images.Detail = "auto"


def _parts(
    parts: Sequence[_Text | _Refusal | _Image | UnreadPart | Other], path: str
) -> Iterator[tuple[Content, bool]]:
    for index, part in enumerate(parts):
        if isinstance(part, _Image):
            yield images.from_url(part.image_url, part.detail, f"{path}[{index}].image_url"), False
        elif isinstance(part, UnreadPart):
            yield part.content(f"{path}[{index}]"), False
        else:
            yield left_out(part.type) if isinstance(part, Other) else part.text, False


type _AnyPart = Annotated[_Text | _Refusal | _Image, tagged(refused=images.VIDEO_PARTS), OR_UNREAD]


class _Item(Body):
    role: Any = None


class _MessageItem(_Item):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: Blocks[_AnyPart] = ()

    def message(self, path: str) -> Message:
        empty = Message("system" if self.role == "developer" else self.role)
        separator = "" if self.role == "assistant" else "\n\n"
        return empty.extended(_parts(self.content, f"{path}.content"), separator)


class _MoreTools(_Item):
    type: Literal["additional_tools"]
    tools: Array[_Tool] = ()

    def message(self, path: str) -> Message:
        announcements = (entry.tool.announcement for entry in _flatten(self.tools))
        return Message("system", "\n\n".join(announcements))


def _unpack_reasoning(packed: str) -> str | None:
    """None if another server wrote it."""
    if not packed.startswith(_REASONING_PREFIX):
        return None
    try:
        return base64.b64decode(packed.removeprefix(_REASONING_PREFIX), validate=True).decode()
    except ValueError:
        raise ValueError("is damaged") from None


class _ReasoningText(Body):
    text: str


class _Reasoning(_Item):
    type: Literal["reasoning"]
    content: Array[_ReasoningText] = ()
    unpacked: Annotated[str, AfterValidator(_unpack_reasoning)] | None = Field(
        default=None, alias="encrypted_content"
    )

    def message(self, path: str) -> Message:
        plain = "".join(part.text for part in self.content)
        return Message("assistant", reasoning=plain if self.unpacked is None else self.unpacked)


class _CallItem(_Item):
    call_id: str
    name: str
    namespace: str | None = None

    def _message(self, arguments: str) -> Message:
        call = Call(self.call_id, _full_name(self.namespace, self.name), arguments)
        return Message("assistant", calls=(call,))


class _FunctionCall(_CallItem):
    type: Literal["function_call"]
    arguments: str

    def message(self, path: str) -> Message:
        return self._message(self.arguments)


class _CustomCall(_CallItem):
    type: Literal["custom_tool_call"]
    input: str

    def message(self, path: str) -> Message:
        return self._message(json.dumps({"input": self.input}))


class _CallOutput(_Item):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str
    output: Blocks[Annotated[_Text | _Image | Other, tagged(), OR_UNREAD]] = ()

    def message(self, path: str) -> Message:
        return Message("tool", call_id=self.call_id).extended(_parts(self.output, f"{path}.output"))


class _HostedItem(_Item):
    """What one of OpenAI's own tools did. It is left out of the prompt."""

    type: str


def _as_items(value: Any) -> Any:
    return [{"role": "user", "content": value}] if isinstance(value, str) else value


type _AnyItem = Annotated[
    _MessageItem
    | _MoreTools
    | _Reasoning
    | _FunctionCall
    | _CustomCall
    | _CallOutput
    | _HostedItem,
    tagged(other="web_search_call|file_search_call|code_interpreter_call|mcp_list_tools"),
]


class _History(Body):
    items: Array[_AnyItem]


class _NamedChoice(Body):
    type: Literal["function", "custom"]
    name: str


class _ToolReference(Body):
    name: str | None = None  # A hosted tool has none.


class _AllowedChoice(Body):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: Array[_ToolReference] = ()


class _SchemaFormat(formats.JsonSchema):
    type: Literal["json_schema"]


class _TextConfig(Body):
    format: Annotated[formats.PlainFormat | _SchemaFormat, tagged()] = formats.PlainFormat()


class _ReasoningConfig(Body):
    UNSUPPORTED: ClassVar[Mapping[str, Any]] = {"mode": "standard", "experimental": {}}

    effort: str | None = None
    context: Any = None


@dataclasses.dataclass(frozen=True)
class Turn:
    """A request's input, joined to that of the response that it follows."""

    conversation: Conversation
    offered: Sequence[_Offered]
    items: list[Object]  # As they were sent, to be stored.


class ResponsesInput(TemplateOptions, Verbatim):
    """The fields that make the prompt."""

    input: Annotated[Array[_AnyItem], BeforeValidator(_as_items)] | None = None
    instructions: str = ""
    previous_response_id: str | None = None
    tools: Array[_Tool] = ()
    tool_choice: Annotated[
        Literal["auto", "none", "required"] | _NamedChoice | _AllowedChoice, tagged()
    ] = "auto"
    parallel_tool_calls: bool = True
    reasoning: _ReasoningConfig = _ReasoningConfig()
    text: _TextConfig = _TextConfig()
    continue_final_message: bool = False

    def turn(self, earlier: list[Object]) -> Turn:
        """`earlier` has the stored items of the previous response."""
        if self.input is None and not earlier:
            raise FieldError("input", "is required")
        stored = _History.parse({"items": earlier}, "previous_response").items
        by_path = {f"previous_response.items[{index}]": item for index, item in enumerate(stored)}
        by_path |= {f"input[{index}]": item for index, item in enumerate(self.input or ())}
        items = list(by_path.values())
        # Tools that the developer adds before anyone speaks are listed, and later ones announced.
        preamble = [*(item.role in ("system", "developer") for item in items), False].index(False)
        messages = [Message("system", self.instructions)] if self.instructions else []
        for index, (path, item) in enumerate(by_path.items()):
            is_listed = index < preamble and isinstance(item, _MoreTools)
            if not (is_listed or isinstance(item, _HostedItem)):
                messages.append(item.message(path))
        offered = self._offered(items, preamble)
        thinking = openai_common.thinking_for(self.reasoning.effort)
        conversation = Conversation(
            messages=join_turns(messages),
            tools=checked_tools([entry.tool for entry in offered]),
            tool_choice=self._tool_choice(),
            schema=self.content_format(self.text.format.output_schema),
            variables=self.variables(thinking, self.reasoning.context == "all_turns"),
            ending="continue" if self.continue_final_message else "reply",
            effort=self.reasoning.effort,
        )
        sent = [] if self.input is None else _as_items(self.raw["input"])
        return Turn(conversation, offered, earlier + sent)

    def _offered(self, items: Sequence[_AnyItem], preamble: int) -> list[_Offered]:
        offered = list(_flatten(self.tools))
        names = {entry.tool.name for entry in offered}
        for index, item in enumerate(items):
            for entry in _flatten(item.tools) if isinstance(item, _MoreTools) else ():
                if entry.tool.name not in names:
                    names.add(entry.tool.name)
                    tool = dataclasses.replace(entry.tool, listed=index < preamble)
                    offered.append(dataclasses.replace(entry, tool=tool))
        return offered

    def _tool_choice(self) -> ToolChoice:
        match self.tool_choice:
            case _NamedChoice(name=name):
                return ToolChoice("required", (name,), parallel=False)
            case _AllowedChoice() as allowed:
                names = tuple(tool.name for tool in allowed.tools if tool.name is not None)
                return ToolChoice(allowed.mode, names, self.parallel_tool_calls)
            case mode:
                return ToolChoice(mode, parallel=self.parallel_tool_calls)


class _PromptCacheOptions(Body):
    prewarm: bool = False


class ResponsesRequest(ResponsesInput, GenerationOptions):
    UNSUPPORTED: ClassVar[Mapping[str, Any]] = {
        **REFUSED_OUTSIDE_CHAT,
        "background": False,
        "conversation": None,
        "prompt": None,
        "image": ({}, {"context_compression": "auto"}, {"context_compression": "disabled"}),
    }

    include: Array[str] = ()
    top_logprobs: Annotated[int, integer(0, MAX_TOP_LOGPROBS)] = 0
    prompt_cache_options: _PromptCacheOptions = _PromptCacheOptions()
    store: bool = True  # For `previous_response_id`. It has no bearing on the cache.

    @property
    def wants_logprobs(self) -> bool:
        return bool(self.top_logprobs) or "message.output_text.logprobs" in self.include

    def settings(self, caller: Caller) -> GenerationSettings:
        settings = self._settings(caller, self.top_logprobs, thinking_budget=self.budget())
        warming = self.prompt_cache_options.prewarm
        return dataclasses.replace(settings, max_tokens=0) if warming else settings


def failed_stream(model: str, request: ResponsesRequest, error: ApiError) -> str:
    """The events of a response that fails before it starts."""
    events, head = _Events(), _head(model, request)
    return events.created(head) + events.failed(head, error)


def _head(model: str, request: ResponsesRequest) -> dict[str, Any]:
    """A response that has only just begun."""
    sent = present(request.raw)
    return {
        "id": f"resp_{secrets.token_hex(16)}",
        "object": "response",
        "created_at": int(time.time()),
        "model": model,
        "status": "in_progress",
        "error": None,
        "incomplete_details": None,
        "output": [],
        "usage": None,
        **{key: sent.get(key, default) for key, default in _ECHOED.items()},
    }


class _Events:
    def __init__(self) -> None:
        self._numbers = itertools.count()

    def __call__(self, name: str, /, **fields: Any) -> str:
        return named_event(f"response.{name}", sequence_number=next(self._numbers), **fields)

    def created(self, head: dict[str, Any]) -> str:
        return self("created", response=head) + self("in_progress", response=head)

    def failed(self, head: dict[str, Any], error: ApiError) -> str:
        problem = {"code": error.code or "server_error", "message": str(error)}
        return self("failed", response={**head, "status": "failed", "error": problem})


class ResponsesAnswer:
    def __init__(
        self,
        model: ChatModel,
        generation: Replies,
        request: ResponsesRequest,
        turn: Turn,
        save: Callable[[dict[str, Any]], None],
    ) -> None:
        sampling = generation.settings.sampling
        used = {"temperature": sampling.temperature, "top_p": sampling.top_p, "seed": sampling.seed}
        self._head = _head(model.name, request) | used
        self._model, self._request = model, request
        self.id = str(self._head["id"])
        self._generation = generation
        self._reply = generation.replies[0]
        self._offered = {entry.tool.name: entry for entry in turn.offered}
        self._save = save
        self._first_index = len(turn.items)
        self._event = _Events()
        self._open: Part | None = None
        self._index = -1

    def whole(self) -> dict[str, Any]:
        cut = self._reply.finish == "length"
        response = self._head | {
            "status": "incomplete" if cut else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if cut else None,
            "output": [self._item(part, done=True) for part in self._reply.parts],
            "usage": self._usage(),
            "cache": self._generation.cache_report(),
        }
        self._save(response)
        return response

    def prepare(self) -> None:
        pass

    def start(self) -> str:
        return self._event.created(self._head)

    def update(self, update: Update) -> str:
        events = ""
        for delta in update.deltas:
            if delta.is_new:
                events += self._close_item() + self._open_item(delta.part)
            if delta.text and not self._is_custom(delta.part):
                events += self._text_event(delta.part, "delta", delta.text, delta.tokens)
        return events

    def keep_alive(self) -> str:
        return self._event("in_progress", response=self._head)

    def end(self) -> str:
        response = self.whole()
        return self._close_item() + self._event(response["status"], response=response)

    def error(self, error: ApiError) -> str:
        return self._event.failed(self._head, error)

    def _open_item(self, part: Part) -> str:
        self._open, self._index = part, self._index + 1
        item = self._item(part, done=False)
        added = self._event("output_item.added", output_index=self._index, item=item)
        return added + self._part_event(part, "added", "")

    def _close_item(self) -> str:
        part, events = self._open, ""
        if part is None:
            return events
        text = _custom_input(part) if self._is_custom(part) else part.text
        if self._is_custom(part):
            events += self._text_event(part, "delta", text)
        events += self._text_event(part, "done", text, part.tokens)
        events += self._part_event(part, "done", text)
        item = self._item(part, done=True)
        return events + self._event("output_item.done", output_index=self._index, item=item)

    def _part_event(self, part: Part, stage: str, text: str) -> str:
        if part.kind == "call":
            return ""
        place = {"item_id": self._item_id(part), "output_index": self._index, "content_index": 0}
        return self._event(f"content_part.{stage}", **place, part=self._content(part, text))

    def _text_event(self, part: Part, stage: str, text: str, tokens: Sequence[Token] = ()) -> str:
        extra: dict[str, Any]
        if part.kind == "content":
            name, key, extra = "output_text", "text", {"content_index": 0}
            extra["logprobs"] = self._logprobs(tokens)
        elif part.kind == "reasoning":
            name, key, extra = "reasoning_text", "text", {"content_index": 0}
        elif self._is_custom(part):
            name, key, extra = "custom_tool_call_input", "input", {}
        else:
            name, key, extra = "function_call_arguments", "arguments", self._called(part)
        fields = {**extra, key if stage == "done" else "delta": text}
        return self._event(
            f"{name}.{stage}", item_id=self._item_id(part), output_index=self._index, **fields
        )

    def _item(self, part: Part, done: bool) -> Object:
        cut = self._reply.finish == "length" and part is self._reply.parts[-1]
        status = (
            "in_progress" if not done else "incomplete" if cut or part.is_broken else "completed"
        )
        item = {"id": self._item_id(part), "status": status}
        content = [self._content(part, part.text)] if done else []
        if part.kind == "content":
            return {**item, "type": "message", "role": "assistant", "content": content}
        if part.kind == "reasoning":
            packed = _REASONING_PREFIX + base64.b64encode(part.text.encode()).decode()
            hidden: Object = {"summary": [], "encrypted_content": packed if done else None}
            return {**item, "type": "reasoning", "content": content, **hidden}
        item |= {"call_id": part.call_id, **self._called(part)}
        if self._is_custom(part):
            return {
                **item,
                "type": "custom_tool_call",
                "input": _custom_input(part) if done else "",
            }
        return {**item, "type": "function_call", "arguments": part.text if done else ""}

    def _content(self, part: Part, text: str) -> Object:
        if part.kind == "reasoning":
            return {"type": "reasoning_text", "text": text}
        logprobs = self._logprobs(part.tokens if text else ())
        return {"type": "output_text", "text": text, "annotations": [], "logprobs": logprobs}

    def _logprobs(self, tokens: Sequence[Token]) -> list[Object]:
        wanted = tokens if self._request.wants_logprobs else ()
        return openai_common.logprob_entries(self._model, wanted, self._request.top_logprobs)

    def _item_id(self, part: Part) -> str:
        call = "custom_tool_call" if self._is_custom(part) else "function_call"
        type = {"reasoning": "reasoning", "content": "message", "call": call}[part.kind]
        return stored_items.item_id(self.id, type, self._first_index + part.index)

    def _called(self, part: Part) -> dict[str, str]:
        offered = self._offered.get(part.name)
        if offered is None or offered.namespace is None:
            return {"name": part.name}
        return {"name": offered.name, "namespace": offered.namespace}

    def _is_custom(self, part: Part) -> bool:
        return part.name in self._offered and self._offered[part.name].is_custom

    def _usage(self) -> dict[str, Any]:
        generation = self._generation
        return {
            "input_tokens": generation.prompt_tokens,
            "input_tokens_details": {
                "cached_tokens": self._reply.reuse.total,
                "cache_write_tokens": 0,
            },
            "output_tokens": generation.output_tokens,
            "output_tokens_details": {"reasoning_tokens": self._reply.reasoning_tokens},
            "total_tokens": generation.prompt_tokens + generation.output_tokens,
        }


def _custom_input(part: Part) -> str:
    """A custom call's input, even if the model gave the argument another name."""
    arguments = parse_object(part.text) or {}
    text = arguments.get("input", next(iter(arguments.values()), ""))
    return text if isinstance(text, str) else json.dumps(text)
