"""What may stand at a key, answered from the JSON Schema so that messages and editors cannot disagree."""

from collections.abc import Iterator
from functools import cache
from typing import Any

from ftcli.recipe.document import Key
from ftcli.recipe.schema import Recipe

Node = dict[str, Any]
_BOUNDS = {"minimum": "at least", "exclusiveMinimum": "above", "maximum": "at most", "exclusiveMaximum": "below"}
_KINDS = {"integer": "a whole number", "number": "a number", "string": "text", "boolean": "true or false"}


@cache
def json_schema() -> Node:
    """The recipe's JSON Schema."""
    return {"$schema": "https://json-schema.org/draft/2020-12/schema"} | Recipe.model_json_schema()


def _alternatives(node: Node) -> Iterator[Node]:
    if "$ref" in node:
        yield from _alternatives(json_schema()["$defs"][node["$ref"].rpartition("/")[2]])
    elif members := node.get("anyOf") or node.get("oneOf"):
        for member in members:
            yield from _alternatives(member)
    else:
        yield node


def fields(key: Key) -> dict[str, list[Node]]:
    """The keys directly under `key`, over every member of a union."""
    found: dict[str, list[Node]] = {}
    for form in forms(key):
        for name, node in form.get("properties", {}).items():
            found.setdefault(name, []).append(node)
    return found


def forms(key: Key) -> list[Node]:
    """The forms that the value at `key` may take; none if there is no such key."""
    if not key:
        return [json_schema()]
    if key[-1].isdecimal():  # an item in a list of sections
        items = [item for form in forms(key[:-1]) if "items" in form for item in _alternatives(form["items"])]
        return items if any("properties" in item for item in items) else []
    return [form for node in fields(key[:-1]).get(key[-1], []) for form in _alternatives(node)]


def default(key: Key, of_type: str | None) -> Any:
    """In the member of its section's union that has this `type`, or else in the first that has the key."""
    members = [form["properties"] for form in forms(key[:-1]) if key[-1] in form.get("properties", {})]
    chosen = [member for member in members if member.get("type", {}).get("const") == of_type] or members
    return chosen[0][key[-1]].get("default")


def all_keys(under: Key = ()) -> Iterator[Key]:
    """Every key under a section, at any depth."""
    for name in fields(under):
        yield (*under, name)
        yield from all_keys((*under, name))


def choices(key: Key) -> list[str]:
    """The fixed words that `key` accepts."""
    return list(dict.fromkeys(word for form in forms(key) for word in _words(form)))


def types_with(key: Key, word: str | None = None) -> list[str]:
    """The values of the section's `type` under which it has `key`, and under which `key` accepts `word`."""
    members = [form["properties"] for form in forms(key[:-1]) if {"type", key[-1]} <= form.get("properties", {}).keys()]
    accepting = [m for m in members if word is None or any(word in _words(f) for f in _alternatives(m[key[-1]]))]
    return [member["type"]["const"] for member in accepting]


def _words(form: Node) -> list[str]:
    return [form["const"]] if "const" in form else list(form.get("enum", []))


def expected(key: Key) -> str:
    """What `key` accepts, in words."""
    return " or ".join(dict.fromkeys(phrase for form in forms(key) for phrase in _words(form) or [_describe(form)]))


def _describe(form: Node) -> str:
    if form["type"] == "object" and "properties" not in form:
        return "names with their values"
    if form["type"] == "object":
        return "a section with keys such as " + ", ".join(list(form["properties"])[:3])
    if form["type"] == "array":
        items = form.get("prefixItems")
        if items:
            return f"a list of {len(items)}, each {_describe(items[0])}"
        return "a list of names" if form["items"].get("type") == "string" else "a list"
    if form.get("maxLength") == 1:
        return "one character"
    if "pattern" in form:
        return (
            "a size such as 24GB or 80GiB" if form["pattern"].endswith("B$") else "a duration such as 90s, 15min or 2h"
        )
    bounds = " and ".join(f"{word} {form[name]}" for name, word in _BOUNDS.items() if name in form)
    kind = "a path" if form.get("format") == "path" else _KINDS.get(form["type"], "null")
    return f"{kind} ({bounds})" if bounds else kind
