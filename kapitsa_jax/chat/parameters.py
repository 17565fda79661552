"""The types of tool parameters. In an XML call a value is bare text, and only the schema says
whether `1` is a number or a string."""

import ast
import json
from typing import Any

from kapitsa_jax.chat.conversation import Schema
from kapitsa_jax.chat.json_text import parse_json

_ANY = frozenset({"string", "integer", "number", "boolean", "null", "array", "object"})
_TYPE_OF = {
    str: "string",
    int: "integer",
    float: "number",
    bool: "boolean",
    type(None): "null",
    list: "array",
    dict: "object",
}
_NARROWING = {"enum", "const", "pattern", "format", "minLength", "maxLength", "allOf", "not"}
_MAX_ALTERNATIVES = 256
_MAX_PYTHON_LITERAL = 10_000


def properties(parameters: Schema) -> dict[str, Any]:
    """The schema of each parameter, in order."""
    listed = (schema.get("properties") for schema in alternatives(parameters, parameters))
    return {
        key: value for found in listed if isinstance(found, dict) for key, value in found.items()
    }


def alternatives(schema: Any, root: Schema) -> list[Schema]:
    """Follows references and unions to the plain schemas, one of which a value must fit."""
    plain: list[Schema] = []
    pending = [schema]
    for _ in range(_MAX_ALTERNATIVES):  # References may form a cycle.
        if not pending:
            return plain
        current = pending.pop(0)
        if not isinstance(current, dict):
            plain.append({})
        elif "type" in current:
            plain.append(current)
        elif isinstance(reference := current.get("$ref"), str):
            pending.append(_resolve(reference, root))
        elif isinstance(union := current.get("anyOf") or current.get("oneOf"), list):
            pending += union
        elif isinstance(parts := current.get("allOf"), list) and len(parts) == 1:
            pending += parts
        else:
            plain.append(current)
    return [{}]


def types(schema: Any, root: Schema) -> frozenset[str]:
    return frozenset().union(*map(_plain_types, alternatives(schema, root)))


def is_free_text(schema: Any, root: Schema) -> bool:
    """Whether any string fits, and nothing else but perhaps null."""
    narrowed = any(_NARROWING & plain.keys() for plain in alternatives(schema, root))
    return not narrowed and types(schema, root) - {"null"} == {"string"}


def choices(schema: Any, root: Schema) -> list[str] | None:
    """The strings that fit, if the schema lists them and nothing else fits."""
    listed = [_listed(plain) for plain in alternatives(schema, root)]
    values = [value for found in listed for value in found or [None]]
    return values if values and all(isinstance(value, str) for value in values) else None


def typed_json(text: str, allowed: frozenset[str]) -> str:
    """The JSON for a bare value. Text that fits none of the other types stays a string."""
    for candidate in (text.strip(), _from_python(text.strip())):
        try:
            kind = _TYPE_OF[type(parse_json(candidate))]
        except ValueError:
            continue
        numeric = kind in ("integer", "number") and allowed & {"integer", "number"}
        if (kind in allowed or numeric) and kind != "string":
            return candidate
    return json.dumps(text, ensure_ascii=False)


def _from_python(text: str) -> str:
    """Qwen3.5's template spells values as Python does, such as `True`, and so may the model."""
    try:
        return json.dumps(ast.literal_eval(text)) if len(text) <= _MAX_PYTHON_LITERAL else ""
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return ""


def _plain_types(schema: Schema) -> frozenset[str]:
    named = schema.get("type")
    if isinstance(named, str | list):
        names = named if isinstance(named, list) else [named]
        return frozenset(name for name in _ANY if name in names) or _ANY
    return frozenset(_TYPE_OF[type(value)] for value in _listed(schema)) or _ANY


def _listed(schema: Schema) -> list[Any]:
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    return values if isinstance(values, list) else []


def _resolve(reference: str, root: Schema) -> Any:
    target: Any = root if reference.startswith("#") else None
    for step in reference.split("/")[1:]:
        key = step.replace("~1", "/").replace("~0", "~")
        target = target.get(key) if isinstance(target, dict) else None
    return target
