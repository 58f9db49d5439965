"""The types of a call's arguments, where the chat template writes the text "3" and the number 3 alike."""

import ast
import json
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from ftcli.data.records import is_too_deep

Calls = Sequence[tuple[str, dict[str, Any]]]  # each call's name and arguments
Schema = dict[str, Any]  # of a tool, as in OpenAI's API

_CLOSERS = {"[": "]", "{": "}", '"': '"', "'": "'"}
_JSON_WORDS = {"true": True, "false": False, "null": None}
_KINDS = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
# How data sets that follow Python's annotations name the types.
_OTHER_NAMES = {"str": "string", "bool": "boolean", "int": "integer", "float": "number", "dict": "object"}
_OTHER_NAMES |= {"list": "array", "tuple": "array", "optional": "null", "none": "null"}
_DEEPEST = 20  # levels of a schema, which may refer to itself


class Untyped(str):
    """A value that was written alike for a text and for any other type. Only the tool's schema says which it is."""


def literal(text: str) -> Any:
    """Reads a value that is written in JSON, as in Python, or in a mix. It raises ValueError for any other text."""
    text = text.strip()
    if not text.endswith(_CLOSERS.get(text[:1], "")):  # a parser tries many ends for a value, so this must be quick
        raise ValueError("The value is not closed.")
    try:
        with suppress(ValueError):
            return json.loads(text)
        tree = _WithJsonWords().visit(ast.parse(text, mode="eval"))
        return json.loads(json.dumps(ast.literal_eval(tree)))
    except (SyntaxError, TypeError, MemoryError, RecursionError) as error:
        raise ValueError(text) from error


class _WithJsonWords(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Constant(_JSON_WORDS[node.id]) if node.id in _JSON_WORDS else node


def is_plain_json(value: Any) -> bool:
    """Returns whether it can be logged and tokenised. Python also reads NaN, 1e999 and half of a surrogate pair."""
    try:
        json.dumps(value, allow_nan=False, ensure_ascii=False).encode()
    except (ValueError, RecursionError):
        return False
    return not is_too_deep(value)


def with_types(calls: Calls, tools: Sequence[Schema]) -> Calls:
    """Gives each Untyped value the type that its tool declares. A value that fits none stays text."""
    parameters = {tool["function"]["name"]: tool["function"].get("parameters") for tool in tools}
    typed = []
    for name, arguments in calls:
        schema = parameters.get(name)
        schema = schema if isinstance(schema, dict) else {}
        root = schema if "properties" in schema else {"properties": schema}  # some data lists only the properties
        typed.append((name, _typed(arguments, root, root)))
    return typed


def _typed(value: Any, schema: Any, root: Schema) -> Any:
    choices = _choices(schema, root, _DEEPEST)
    if isinstance(value, list):
        items = {"anyOf": [choice.get("items") for choice in choices]}
        return [_typed(item, items, root) for item in value]
    if isinstance(value, dict):
        return {key: _typed(value[key], {"anyOf": [_member(choice, key) for choice in choices]}, root) for key in value}
    if not isinstance(value, Untyped):
        return value
    kinds = {kind for choice in choices for kind in _declared(choice)}
    if not value and not kinds & {"string"} and kinds & {"array", "object"}:  # tags that have no members
        return [] if "array" in kinds else {}
    with suppress(ValueError):
        read = literal(value)
        is_declared = _kind(read) in kinds or (_kind(read) == "integer" and "number" in kinds)
        if not isinstance(read, str) and is_plain_json(read) and (is_declared or (choices and "string" not in kinds)):
            return read
    return str(value)


def _choices(schema: Any, root: Schema, depth: int) -> list[Schema]:
    """Returns the schemas that a value may follow, with references and unions opened."""
    if not isinstance(schema, dict) or not depth:
        return []
    if isinstance(reference := schema.get("$ref"), str):
        target: Any = root
        for step in reference.split("/")[1:]:
            target = target.get(step) if isinstance(target, dict) else None
        return _choices(target, root, depth - 1)
    unions = [schema[key] for key in ("anyOf", "oneOf", "allOf") if isinstance(schema.get(key), list)]
    members = [choice for union in unions for member in union for choice in _choices(member, root, depth - 1)]
    says_more = not unions or schema.keys() & {"type", "nullable", "properties"}
    return [schema, *members] if says_more else members


def _member(schema: Schema, key: str) -> Any:
    properties = schema.get("properties")
    return properties[key] if isinstance(properties, dict) and key in properties else schema.get("additionalProperties")


def _declared(schema: Schema) -> set[str]:
    """Returns the JSON types that a schema allows. transformers marks an Optional as nullable."""
    written = schema.get("type") or []
    names = written.split(",") if isinstance(written, str) else written  # as in "List[int], optional"
    kinds = {str(name).partition("[")[0].strip().lower() for name in names}
    kinds = {_OTHER_NAMES.get(kind, kind) for kind in kinds}
    allowed = schema["enum"] if isinstance(schema.get("enum"), list) else [schema["const"]] if "const" in schema else []
    kinds |= set(map(_kind, allowed))
    return kinds | {"null"} if schema.get("nullable") else kinds


def _kind(value: Any) -> str:
    return next((name for kind, name in _KINDS.items() if isinstance(value, kind)), "null")


def could_be(read: Any, given: Any) -> bool:
    """Returns whether a value that was read is the given value, under a schema that declares the given type."""
    if isinstance(read, Untyped) and not isinstance(given, str):
        try:
            return could_be(literal(read), given) if read else given in ([], {})
        except ValueError:
            return False
    if isinstance(read, dict) and isinstance(given, dict):
        return read.keys() == given.keys() and all(could_be(read[key], given[key]) for key in given)
    if isinstance(read, list) and isinstance(given, list):
        return len(read) == len(given) and all(map(could_be, read, given))
    return bool(read == given) and isinstance(read, bool) == isinstance(given, bool)
