"""Defines the marks that say what a key's value is, such as a path or a secret, and walks over a recipe's keys.

A key is marked in its annotation, as in `Annotated[Text, Mark.PLACE]`. No other module keeps a list of such keys.
"""

from collections.abc import Callable, Iterator
from enum import Enum, auto
from typing import Any, Literal, NamedTuple, TypeVar, get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo

S = TypeVar("S", bound=BaseModel)


class Mark(Enum):
    """Says what a key's value is, for the commands that store, move or publish a recipe."""

    PLACE = auto()  # a path, a URL or a Hub id. It follows a moved project, and a model card shows only its name
    SECRET = auto()  # it can hold a password or a token, which is masked wherever the value is stored or printed
    ROWS = auto()  # it holds values of the data's rows, which are not sent to a tracker
    PUBLIC = auto()  # text that a model card may show. Numbers and the schema's own words need no mark


class Setting(NamedTuple):
    """Holds a key of a recipe that is not a section, with its value."""

    key: tuple[str, ...]
    value: Any
    field: FieldInfo
    is_written: bool  # false if the recipe leaves it out, so that it has its default

    @property
    def marks(self) -> set[Mark]:
        return marks_of(self.field)


def marks_of(field: FieldInfo) -> set[Mark]:
    """Returns a key's marks, with those of its list's items and of its union's members."""
    return {part for part in _parts_of(field) if isinstance(part, Mark)}


def words_of(field: FieldInfo) -> list[Any]:
    """Returns the fixed words that a key accepts, such as auto."""
    return [word for part in _parts_of(field) if get_origin(part) is Literal for word in get_args(part)]


def sections_of(field: FieldInfo) -> list[type[BaseModel]]:
    """Returns the classes of the sections that may stand at a key."""
    return [part for part in _parts_of(field) if isinstance(part, type) and issubclass(part, BaseModel)]


def _parts_of(field: FieldInfo) -> Iterator[Any]:
    """Yields every type and piece of metadata in a field's annotation, at any depth."""
    waiting = [field.annotation, *field.metadata]
    while waiting:
        part = waiting.pop()
        waiting += get_args(part)
        yield part


def with_settings(section: S, change: Callable[[Setting], Any], key: tuple[str, ...] = ()) -> S:
    """Returns a copy of the section in which each setting, at any depth, has the value that `change` gives it."""
    changed = {}
    for name, field in type(section).model_fields.items():
        old = getattr(section, name)
        if isinstance(old, BaseModel):
            new: Any = with_settings(old, change, (*key, name))
        elif is_list_of_sections(old):
            new = [_with_item(item, change, (*key, name, str(index)), field) for index, item in enumerate(old)]
        else:
            new = change(Setting((*key, name), old, field, name in section.model_fields_set))
        if new != old:
            changed[name] = new
    return section.model_copy(update=changed)


def _with_item(item: Any, change: Callable[[Setting], Any], key: tuple[str, ...], field: FieldInfo) -> Any:
    """Changes an item of a list that has sections. It may have plain values among them, as trainer.tools does."""
    if isinstance(item, BaseModel):
        return with_settings(item, change, key)
    return change(Setting(key, item, field, is_written=True))


def settings_of(section: BaseModel) -> list[Setting]:
    """Returns every setting of the section, at any depth."""
    found = []

    def note(setting: Setting) -> Any:
        found.append(setting)
        return setting.value

    with_settings(section, note)
    return found


def is_list_of_sections(value: Any) -> bool:
    """Returns whether the value is a list that has sections, such as trainer.rewards."""
    return isinstance(value, list) and any(isinstance(item, BaseModel) for item in value)
