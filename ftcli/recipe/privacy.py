"""Masks what may not be stored, printed or published of a recipe. The schema's marks decide; see marks.py."""

import os
from collections.abc import Iterator
from enum import Enum
from pathlib import Path, PurePosixPath
from typing import Any

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from ftcli.masking import MASK, masked, masked_arguments, without_secrets
from ftcli.recipe.document import Key, parse
from ftcli.recipe.marks import Mark, Setting, is_list_of_sections, marks_of, sections_of, with_settings, words_of
from ftcli.recipe.schema import Recipe

_OF_THE_MACHINE = ("output_dir", "trackers", "engine")  # these say nothing about the model


def without_credentials(recipe: Recipe) -> Recipe:
    """Returns the recipe as it is stored: with the passwords and tokens masked, and nothing else changed."""

    def mask(setting: Setting) -> Any:
        if Mark.SECRET not in setting.marks or setting.value is None:
            return setting.value
        if isinstance(setting.value, list):
            return masked_arguments(setting.value)
        return masked(setting.value)

    return with_settings(recipe, mask)


def without_row_values(recipe: Recipe) -> Recipe:
    """Returns the recipe for a tracker. Keys such as `where` keep their columns' names and lose their values."""

    def mask(setting: Setting) -> Any:
        if Mark.ROWS in setting.marks and setting.value:
            return dict.fromkeys(setting.value, MASK)
        return setting.value

    return with_settings(recipe, mask)


def masked_value(key: Key, text: str) -> str:
    """Masks any password or token in the text of an override, if its key or a key under it can hold a secret."""
    sections: list[type[BaseModel]] = [Recipe]
    fields: list[FieldInfo] = []
    for name in key:
        if name.isdecimal():
            continue
        fields = [section.model_fields[name] for section in sections if name in section.model_fields]
        sections = [section for field in fields for section in sections_of(field)]
    return masked(text) if any(map(_can_hold_secret, fields)) else text


def _can_hold_secret(field: FieldInfo) -> bool:
    inner = (inner for section in sections_of(field) for inner in section.model_fields.values())
    return Mark.SECRET in marks_of(field) or any(map(_can_hold_secret, inner))


def masked_yaml(text: str) -> str:
    """Masks the passwords and tokens in a recipe's YAML text, which need not be a valid recipe."""
    for key, value in _scalars(parse(text, "recipe", Path.cwd()).data, ()):
        text = text.replace(value, masked_value(key, value))
    return text


def _scalars(value: Any, key: Key) -> Iterator[tuple[Key, str]]:
    if isinstance(value, str):
        yield key, value
    elif isinstance(value, dict):
        for name, inner in value.items():
            yield from _scalars(inner, (*key, name))
    elif isinstance(value, list):
        for index, inner in enumerate(value):
            yield from _scalars(inner, (*key, str(index)))


def public_name(place: str) -> str:
    """Returns a Hub id as it is, and only the last part of a path or a URL."""
    if "://" in place:
        return PurePosixPath(without_secrets(place).partition("://")[2].partition("/")[2]).name or MASK
    if os.path.isabs(place):
        return PurePosixPath(place).name
    return place


def public_recipe(recipe: Recipe) -> dict[str, Any]:
    """Returns the keys that differ from their defaults, for a model card. What may not be shown is MASK."""
    return {name: value for name, value in _public_section(recipe).items() if name not in _OF_THE_MACHINE}


def _public_section(section: BaseModel) -> dict[str, Any]:
    shown: dict[str, Any] = {}
    for name, field in type(section).model_fields.items():
        value = getattr(section, name)
        if isinstance(value, BaseModel):
            inner = _public_section(value)
            if inner:
                shown[name] = inner
        elif is_list_of_sections(value):
            shown[name] = [_public_value(item, field) for item in value]
        elif name == "type" or value != field.get_default(call_default_factory=True):
            shown[name] = _public_value(value, field)
    return shown


def _public_value(value: Any, field: FieldInfo) -> Any:
    marks = marks_of(field)
    if isinstance(value, BaseModel):
        return _public_section(value)
    if isinstance(value, list | tuple):
        items = [_public_value(item, field) for item in value]
        return MASK if MASK in items else items
    if isinstance(value, Enum):
        return value.value
    if isinstance(value, int | float | None) or value in words_of(field) or Mark.PUBLIC in marks:
        return value
    if Mark.PLACE in marks:
        return public_name(str(value))
    return MASK
