"""Finds the types of a call's arguments, where the chat template writes the text "3" and the number 3 alike."""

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
_MAX_SCHEMA_DEPTH = 20  # a schema may refer to itself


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
        if node.id in _JSON_WORDS:
            return ast.Constant(_JSON_WORDS[node.id])
        return node


def is_plain_json(value: Any) -> bool:
    """Returns whether a value is strict JSON, and so can be logged and tokenised.

    Python's parser also lets through NaN, 1e999 and half of a surrogate pair.
    """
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
        if not isinstance(schema, dict):
            schema = {}
        if "properties" not in schema:  # some data lists only the properties
            schema = {"properties": schema}
        typed.append((name, _typed(arguments, schema, root=schema)))
    return typed


def _typed(value: Any, schema: Any, root: Schema) -> Any:
    """Returns a value with each Untyped in it read as its schema says. References in the schema start from `root`."""
    alternatives = _alternatives(schema, root, _MAX_SCHEMA_DEPTH)
    if isinstance(value, list):
        item_schema = {"anyOf": [alternative.get("items") for alternative in alternatives]}
        return [_typed(item, item_schema, root) for item in value]
    if isinstance(value, dict):
        members = {}
        for key, member in value.items():
            member_schema = {"anyOf": [_member_schema(alternative, key) for alternative in alternatives]}
            members[key] = _typed(member, member_schema, root)
        return members
    if not isinstance(value, Untyped):
        return value
    kinds = {kind for alternative in alternatives for kind in _declared(alternative)}
    if not value and "string" not in kinds and kinds & {"array", "object"}:  # tags that have no members
        return [] if "array" in kinds else {}
    with suppress(ValueError):
        read = literal(value)
        is_declared = _kind(read) in kinds or (_kind(read) == "integer" and "number" in kinds)
        cannot_be_text = alternatives and "string" not in kinds
        if not isinstance(read, str) and is_plain_json(read) and (is_declared or cannot_be_text):
            return read
    return str(value)


def _alternatives(schema: Any, root: Schema, depth: int) -> list[Schema]:
    """Returns the schemas that a value may follow, with references and unions opened."""
    if not isinstance(schema, dict) or not depth:
        return []
    reference = schema.get("$ref")
    if isinstance(reference, str):
        target: Any = root
        for step in reference.split("/")[1:]:
            target = target.get(step) if isinstance(target, dict) else None
        return _alternatives(target, root, depth - 1)
    unions = [schema[key] for key in ("anyOf", "oneOf", "allOf") if isinstance(schema.get(key), list)]
    members = [
        alternative for union in unions for member in union for alternative in _alternatives(member, root, depth - 1)
    ]
    says_more = not unions or schema.keys() & {"type", "nullable", "properties"}
    if says_more:
        return [schema, *members]
    return members


def _member_schema(schema: Schema, key: str) -> Any:
    properties = schema.get("properties")
    if isinstance(properties, dict) and key in properties:
        return properties[key]
    return schema.get("additionalProperties")


def _declared(schema: Schema) -> set[str]:
    """Returns the JSON types that a schema allows. transformers marks an Optional as nullable."""
    written = schema.get("type") or []
    names = written.split(",") if isinstance(written, str) else written  # as in "List[int], optional"
    kinds = {str(name).partition("[")[0].strip().lower() for name in names}
    kinds = {_OTHER_NAMES.get(kind, kind) for kind in kinds}
    if isinstance(schema.get("enum"), list):
        kinds.update(map(_kind, schema["enum"]))
    elif "const" in schema:
        kinds.add(_kind(schema["const"]))
    if schema.get("nullable"):
        kinds.add("null")
    return kinds


def _kind(value: Any) -> str:
    return next((name for kind, name in _KINDS.items() if isinstance(value, kind)), "null")


def are_equal(read: Any, given: Any) -> bool:
    """Returns whether two JSON values are equal. The order of keys does not count, and 1 equals 1.0 but not true.

    An Untyped value in `read` is taken to have the type of its counterpart in `given`.
    """
    if isinstance(read, Untyped) and not isinstance(given, str):
        if not read:
            return given in ([], {})
        try:
            return are_equal(literal(read), given)
        except ValueError:
            return False
    if isinstance(read, dict) and isinstance(given, dict):
        return read.keys() == given.keys() and all(are_equal(read[key], given[key]) for key in given)
    if isinstance(read, list) and isinstance(given, list):
        return len(read) == len(given) and all(map(are_equal, read, given))
    return bool(read == given) and isinstance(read, bool) == isinstance(given, bool)
