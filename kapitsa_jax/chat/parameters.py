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
_NARROWING = {"enum", "const", "pattern", "format", "minLength", "maxLength", "allOf", "not", "if"}
_MAX_ALTERNATIVES = 256
_MAX_PYTHON_LITERAL = 10_000


def properties(parameters: Schema) -> dict[str, Any]:
    """The schema of each parameter, in order, whichever form of the parameters it comes in."""
    found: dict[str, list[Any]] = {}
    for form in alternatives(parameters, parameters):
        for key, schema in form_properties(form).items():
            found.setdefault(key, []).append(schema)
    return {key: each[0] if len(each) == 1 else {"anyOf": each} for key, each in found.items()}


def form_properties(form: Schema) -> dict[str, Any]:
    """The parameters of one plain schema, with those that it requires and does not describe."""
    described = _described(form)
    return described | {key: {} for key in required(form) if key not in described}


def required(form: Schema) -> list[str]:
    keys = form.get("required")
    return [key for key in keys if isinstance(key, str)] if isinstance(keys, list) else []


def alternatives(schema: Any, root: Schema) -> list[Schema]:
    """Follows references and unions to the plain schemas, one of which a value must fit.

    The keywords beside a reference or a union hold in each of its branches.
    """
    plain: list[Schema] = []
    pending: list[tuple[Schema, Any, tuple[int, ...]]] = [({}, schema, ())]
    for _ in range(_MAX_ALTERNATIVES):
        if not pending:
            return plain
        outer, inner, path = pending.pop(0)
        if id(inner) in path:  # References form a cycle.
            break
        current = _merged(outer, inner)
        if branches := _take_branches(current, root):
            path = (*path, id(inner)) if isinstance(inner, dict) else path
            pending += [(current, branch, path) for branch in branches[:_MAX_ALTERNATIVES]]
        else:
            plain.append(current)
    return [{}]


def types(schema: Any, root: Schema) -> frozenset[str]:
    return frozenset().union(*map(_plain_types, alternatives(schema, root)))


def is_free_text(schema: Any, root: Schema) -> bool:
    """Whether any string fits, and nothing else but perhaps null."""
    narrowed = any(_NARROWING & plain.keys() for plain in alternatives(schema, root))
    return not narrowed and types(schema, root) - {"null"} == {"string"}


def is_bare(schema: Any, root: Schema) -> bool:
    """Whether a grammar lets the value be written as it is, rather than as JSON."""
    return is_free_text(schema, root) or bool(choices(schema, root))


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


def _take_branches(schema: dict[str, Any], root: Schema) -> list[Any]:
    """Removes one reference or union from `schema`, and gives what it leads to."""
    if isinstance(schema.get("$ref"), str):
        return [_resolve(schema.pop("$ref"), root)]
    for key in ("anyOf", "oneOf", "allOf"):
        parts = schema.get(key)
        if isinstance(parts, list) and parts and (key != "allOf" or len(parts) == 1):
            return schema.pop(key)
    return []


def _merged(outer: Schema, inner: Any) -> dict[str, Any]:
    if not isinstance(inner, dict):
        return dict(outer)
    merged = {**outer, **inner}
    if (first := _described(outer)) and (second := _described(inner)):
        both = [key for key in second if isinstance(first.get(key), dict)]
        merged["properties"] = first | second | {k: _merged(first[k], second[k]) for k in both}
    if required(outer):
        merged["required"] = required(outer) + required(inner)
    return merged


def _described(schema: Schema) -> dict[str, Any]:
    described = schema.get("properties")
    return described if isinstance(described, dict) else {}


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
