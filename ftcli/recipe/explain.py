"""Rewords pydantic's errors as a key, a cause and a fix."""

import re
from dataclasses import dataclass
from typing import Any

from pydantic_core import ErrorDetails

from ftcli.errors import closest
from ftcli.recipe import foreign, keys
from ftcli.recipe.document import Key

_BOUNDS = {
    "greater_than": "above",
    "greater_than_equal": "at least",
    "less_than": "below",
    "less_than_equal": "at most",
}


@dataclass(frozen=True)
class Mistake:
    """Says what is wrong at one key and how to fix it, with the key or value that was probably meant."""

    key: Key
    cause: str
    fix: str
    meant_key: Key | None = None
    meant_value: str | None = None


def explain(error: ErrorDetails) -> Mistake:
    """Returns one of pydantic's errors as a Mistake, in the recipe's terms."""
    kind = error["type"]
    value = error["input"]
    if kind == "extra_forbidden":
        return _unknown_key(_key(error["loc"][:-1]), str(error["loc"][-1]))
    key = _key(error["loc"])
    if kind == "missing" and key[-1] == error["loc"][-1]:
        if key == ("data",):
            key = ("data", "train")
        return Mistake(key, "is missing", "Add it. " + keys.fields(key[:-1])[key[-1]][0]["description"])
    if kind == "union_tag_invalid":
        return _wrong_value((*key, "type"), error["ctx"]["tag"])
    if kind == "value_error":
        cause, _, fix = str(error["ctx"]["error"]).rpartition(". ")
        return Mistake(key, cause, fix)
    if kind in _BOUNDS and len({str(form) for form in keys.forms(key) if form["type"] == "number"}) > 1:
        (bound,) = error["ctx"].values()  # members of a union differ in what they allow
        return Mistake(key, f"cannot be {value}", f"Write a number that is {_BOUNDS[kind]} {bound:g}.")
    if kind == "enum":  # of this member of a union, which may not be the only one to have the key
        return _wrong_word(key, value, re.findall(r"'([^']*)'", error["ctx"]["expected"]))
    return _wrong_value(key, value)


def _key(location: tuple[int | str, ...]) -> Key:
    """Returns the recipe key in an error's location, without the names that pydantic adds for union members."""
    key: Key = ()
    for part in location:
        if keys.forms((*key, str(part))):
            key = (*key, str(part))
    return key


def _unknown_key(section: Key, name: str) -> Mistake:
    key = (*section, name)
    here = keys.fields(section)
    if name in here:  # another member of this union has it
        types = keys.types_with(key)
        if not types or len(keys.choices((*section, "type"))) == 1:
            fix = (
                "Remove it: an adapter that is loaded from a path keeps its saved settings."
                if types
                else "Give either a path or hold_out."
            )
            return Mistake(key, "does not go with the other keys here", fix)
        fix = f"Remove it, or set {'.'.join(section)}.type to {' or '.join(types)}."
        return Mistake(key, f"has no effect with this {section[-1]}", fix)
    advice = foreign.advice_for(section, name)
    if advice:
        return Mistake(key, "is another tool's key", advice)
    meant = _meant_key(section, name)
    if meant is None:
        return Mistake(key, "is not a recipe key", f"The keys here are: {', '.join(here)}.")
    if ".".join(meant) == name:
        return Mistake(key, "is not a recipe key", f"In a recipe, indent {meant[-1]} under {meant[-2]}.", meant)
    shown = meant[-1] if meant[:-1] == section else ".".join(meant)
    cause = "is another tool's key" if name in foreign.KEYS else "is not a key here"
    return Mistake(key, cause, f"Did you mean {shown}?", meant)


def _meant_key(section: Key, name: str) -> Key | None:
    """Guesses the key that was meant: a close one in this section, else anywhere, else a less close one here."""
    near = closest(name, keys.fields(section), cutoff=0.8)
    if near:
        return (*section, near)
    # Of several keys with the same last name, the least nested comes last and wins.
    by_last_name = {key[-1]: key for key in sorted(keys.all_keys(), key=len)[::-1]}
    known = foreign.KEYS | by_last_name | {".".join(key): key for key in keys.all_keys()}
    near = closest(name, known, cutoff=0.8)
    if near:
        return known[near]
    near = closest(name, keys.fields(section))
    return (*section, near) if near else None


def _wrong_word(key: Key, value: Any, words: list[str]) -> Mistake:
    """Explains a word that is not among `words`, which are those that the section's `type` allows."""
    if words == keys.choices(key):
        return _wrong_value(key, value)
    types = keys.types_with(key, str(value))
    if types:
        fix = f"Write {' or '.join(words)}, or set {key[0]}.type to {' or '.join(types)}."
        return Mistake(key, f"cannot be {value} with this {key[0]}", fix)
    return _wrong_value(key, value, words)


def _wrong_value(key: Key, value: Any, words: list[str] | None = None) -> Mistake:
    expected = " or ".join(words or ()) or keys.expected(key)
    fix = f"Write {expected}."
    if value == "" or value is None:
        return Mistake(key, "has no value", fix)
    if isinstance(value, list):
        return Mistake(key, "cannot be this list", fix)
    if isinstance(value, dict):
        if list(value.values()) == [""] and "text" in fix:  # a column template without quotes
            return Mistake(key, "is read by YAML as a mapping", f'Put it in quotes: "{{{next(iter(value))}}}".')
        return Mistake(key, "cannot be this mapping", fix)
    text = str(value)
    cause = f"cannot be {text[:60]}"
    if key[0] == "adapter" and text.lower() in foreign.ADAPTER_TYPES:
        return Mistake(key, cause, foreign.ADAPTER_TYPES[text.lower()])
    words = words or keys.choices(key)
    meant = foreign.VALUES.get(text)
    if meant not in words:
        meant = closest(text, words, cutoff=0.7)
    if meant:
        return Mistake(key, cause, f"Did you mean {meant}?", meant_value=meant)
    if text.lower() in ("none", "off", "false") and "null" in fix:
        return Mistake(key, cause, "Did you mean null?")
    types = keys.choices((*key, "type"))
    if types:
        fix = f"Write it as a section: {key[-1]}: {{type: {closest(text, types) or types[0]}}}."
    return Mistake(key, cause, fix)
