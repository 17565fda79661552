"""Writes the llguidance grammar of a reply that must be JSON, or must call tools correctly."""

import json
from typing import Any

from kapitsa_jax.chat import parameters
from kapitsa_jax.chat.calls import END_FUNCTION, END_PARAMETER, FUNCTION, PARAMETER
from kapitsa_jax.chat.conversation import Conversation, Schema, Tool
from kapitsa_jax.chat.model import ChatModel
from kapitsa_jax.chat.parser import Reasoning
from kapitsa_jax.chat.tokenizer import CALL, END_CALL, END_THINK, THINK
from kapitsa_jax.errors import RequestError

MAX_SCHEMA_BYTES = 256 << 10

_MAX_GRAMMAR_BYTES, _RULE_COST = 4 << 20, 100
_ANY_TEXT = "/(?s:.*)/"
_END_VALUE = f"\n{END_PARAMETER}\n"
# Rules for the arguments as a whole. An XML call's grammar checks them one by one.
_NOT_IN_XML = {
    *("allOf", "not", "if", "enum", "const", "minProperties", "maxProperties"),
    *("dependencies", "dependentRequired", "dependentSchemas"),
}
# Free white space would let a model pad for ever. This spacing is the templates' own.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def reply_grammar(model: ChatModel, conversation: Conversation, reasoning: Reasoning) -> str | None:
    """The grammar in llguidance's Lark form, or None if the reply is free."""
    if conversation.schema is None and not conversation.constrains_calls:
        return None
    schemas = [conversation.schema, *(tool.parameters for tool in conversation.callable_tools)]
    if (size := len(json.dumps(schemas))) > MAX_SCHEMA_BYTES:
        raise RequestError(
            f"The schemas have {size} bytes; at most {MAX_SCHEMA_BYTES} can be enforced."
        )
    return _Writer(model, conversation).grammar(reasoning)


class _Writer:
    def __init__(self, model: ChatModel, conversation: Conversation) -> None:
        self._tokenizer = model.tokenizer
        self._xml = model.template is not None and model.template.call_format == "xml"
        self._conversation = conversation
        self._names: dict[tuple[str, str], str] = {}
        self._written = 0

    def grammar(self, reasoning: Reasoning) -> str:
        thought = f'{self._text_until(END_THINK)} "\\n\\n"'
        opening = {"open": thought, "possible": f"({self._tag(THINK)} {thought})?", "never": ""}
        start = f"start: {opening[reasoning]} ({self._answer()})"
        rules = (f"{name}{options}: {body}" for (body, options), name in self._names.items())
        return "\n".join([start, *rules])

    def _answer(self) -> str:
        conversation = self._conversation
        content = None if conversation.schema is None else self._json(conversation.schema, True)
        if content is not None and not conversation.callable_tools:
            return content
        call = self._rule(" | ".join(map(self._call, conversation.callable_tools)))
        more = f'("\\n" {self._tag(CALL)} {call})*' if conversation.tool_choice.parallel else ""
        if conversation.tool_choice.mode == "required":
            return f"{self._tag(CALL)} {call} {more}"
        if content is not None:
            return f"{content} | {self._tag(CALL)} {call} {more}"
        return f"{self._text_without(CALL)} | {self._text_until(CALL)} {call} {more}"

    def _call(self, tool: Tool) -> str:
        """A call from after its opening tag."""
        if self._xml:
            head, arguments, tail = (
                f"\n{FUNCTION}{tool.name}>\n",
                self._xml_arguments(tool),
                END_FUNCTION,
            )
        else:
            head = f'\n{{"name": {json.dumps(tool.name, ensure_ascii=False)}, "arguments": '
            arguments, tail = self._json({**tool.parameters, "type": "object"}, tool.strict), "}"
        closing = _literal(tail + "\n")
        return self._rule(f"{_literal(head)} {arguments} {closing} {self._tag(END_CALL)}")

    def _xml_arguments(self, tool: Tool) -> str:
        root = tool.parameters
        # The parser does not know which form a call takes, so a key is spelled one way in all.
        bare = {k for k, v in parameters.properties(root).items() if parameters.is_bare(v, root)}
        forms = [self._xml_form(form, tool, bare) for form in parameters.alternatives(root, root)]
        return f"({' | '.join(forms)})"

    def _xml_form(self, form: Schema, tool: Tool, bare: set[str]) -> str:
        if tool.strict and (beyond := _NOT_IN_XML & form.keys()):
            raise RequestError(
                f"{min(beyond)} cannot be enforced on the parameters of {tool.name}."
            )
        required = set(parameters.required(form))
        entries = []
        for key, schema in parameters.form_properties(form).items():
            opening = _literal(f"{PARAMETER}{key}>\n")
            value = self._xml_value(schema, tool, key in bare)
            entries.append(f"({opening} {value}){'' if key in required else '?'}")
        return " ".join(entries) or '""'

    def _xml_value(self, schema: Any, tool: Tool, bare: bool) -> str:
        """A value and its closing tag. A string that has rules of its own is written as JSON."""
        root = tool.parameters
        if bare and parameters.is_free_text(schema, root):
            return self._rule(f"{_ANY_TEXT} {_literal(_END_VALUE)}", "[lazy]")
        if bare and (choices := parameters.choices(schema, root)):
            return f"({' | '.join(_literal(choice + _END_VALUE) for choice in choices)})"
        return f"{self._json(_standalone(schema, root), tool.strict)} {_literal(_END_VALUE)}"

    def _json(self, schema: Schema, strict: bool) -> str:
        options = {**_JSON_STYLE, "lenient": not strict, "coerce_one_of": not strict}
        return self._rule(f"%json {json.dumps({**schema, 'x-guidance': options})}")

    def _tag(self, tag: str) -> str:
        id = self._tokenizer.added_id(tag)
        return _literal(tag) if id is None else f"<[{id}]>"

    def _text_until(self, tag: str) -> str:
        if self._tokenizer.added_id(tag) is None:
            return self._rule(f"{_ANY_TEXT} {_literal(tag)}", "[lazy]")
        return f"{self._text_without(tag)} {self._tag(tag)}"

    def _text_without(self, tag: str) -> str:
        # The parser reads text, so it would take a tag that is spelled out for the tag itself.
        pattern = tag.replace("/", "\\/")
        return self._rule(f"{_ANY_TEXT} & ~/(?s:.*){pattern}(?s:.*)/", prefix="TEXT")

    def _rule(self, body: str, options: str = "", prefix: str = "rule") -> str:
        self._written += len(body) + _RULE_COST
        if self._written > _MAX_GRAMMAR_BYTES:  # References can multiply a small schema.
            raise RequestError("The schemas expand to a grammar that is too large to enforce.")
        return self._names.setdefault((body, options), f"{prefix}_{len(self._names)}")


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _standalone(schema: Any, root: Schema) -> Schema:
    """A parameter's schema that carries the tool's whole schema along, if it refers to that."""
    if not isinstance(schema, dict):
        return {}
    moved = _moved_references(schema)
    return schema if moved == schema else {**moved, "$defs": {"tool": _moved_references(root)}}


def _moved_references(value: Any) -> Any:
    if isinstance(value, list):
        return [_moved_references(item) for item in value]
    if not isinstance(value, dict):
        return value
    moved = {key: _moved_references(item) for key, item in value.items()}
    if isinstance(target := value.get("$ref"), str) and target.startswith("#"):
        moved["$ref"] = f"#/$defs/tool{target[1:]}"
    return moved
