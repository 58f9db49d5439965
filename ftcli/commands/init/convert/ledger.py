"""A config that is being converted: the recipe so far, and what has become of each of the config's keys."""

import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NoReturn

import yaml

from ftcli.errors import InputError, first_line
from ftcli.recipe import template

NULL = object()  # for a key of the recipe that is to be null, where None leaves it out


class _Loader(yaml.SafeLoader):
    """These tools read 1e-4 as a number, which YAML 1.1 does not."""


_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?\d+\.?\d*[eE][-+]?\d+$"), list("-+0123456789")
)


def read_config(path: Path | str) -> dict[str, Any]:
    """A YAML or JSON file's mapping."""
    try:
        config = yaml.load(Path(path).read_bytes(), _Loader)
    except (OSError, yaml.YAMLError, RecursionError) as error:
        raise InputError(f"--from: {path} cannot be read: {first_line(error)}.\n  Give a YAML or JSON file.") from error
    return config if isinstance(config, dict) else {}


class Fate(StrEnum):
    """What has become of a key."""

    UNSUPPORTED = "Not supported"
    CONVERTED = "Converted"
    NOT_NEEDED = "Not needed"


@dataclass
class Conversion:
    """Keys on both sides are dotted. A list of mappings has its items' numbers among the dots."""

    path: Path
    config: dict[str, Any]
    devices: int  # that the other tool ran on
    recipe: dict[str, Any] = field(default_factory=dict)
    fates: dict[str, tuple[Fate, str]] = field(default_factory=dict)  # with the recipe's key, or the reason
    notes: list[str] = field(default_factory=list)  # on where the recipe may train something else
    files: dict[str, str] = field(default_factory=dict)  # to write beside the recipe: contents by suffix

    def get(self, key: str, default: Any = None) -> Any:
        """A value or a whole section. Null is as if the key were not there."""
        value: Any = self.config
        for name in key.split("."):
            if isinstance(value, list) and name.isdecimal():
                value = dict(enumerate(value)).get(int(name))
            else:
                value = value.get(name) if isinstance(value, dict) else None
        return default if value is None else value

    def set(self, ours: str, value: Any, *theirs: str) -> None:
        """Sets a key of the recipe, unless the value is None, and counts the config's keys as converted to it."""
        if value is not None:
            self.recipe[ours] = value
        self.settle(Fate.CONVERTED, ours, *(key for key in theirs if self.get(key) is not None))

    def copy(self, ours: str, theirs: str, default: Any = None) -> None:
        """`default` is the other tool's, where that is not ours."""
        self.set(ours, self.get(theirs, default), theirs)

    def translate(self, ours: str, theirs: str, words: Mapping[Any, Any], default: Any = None) -> None:
        """Like `copy`, for a value that has another name here. `words` has patterns, such as adamw*."""
        value = self.get(theirs, default)
        for pattern, word in words.items():
            if value is not None and fnmatchcase(str(value), str(pattern)):
                self.set(ours, word, theirs)
                return
        if value is not None:
            self.settle(Fate.UNSUPPORTED, f"{ours} has nothing like {value}, and keeps its default", theirs)

    def settle(self, fate: Fate, detail: str, *patterns: str) -> None:
        """For the keys that match, or are under one that does, and have no fate yet."""
        for key in self.leaf_keys():
            if any(fnmatchcase(key, pattern) or fnmatchcase(key, f"{pattern}.*") for pattern in patterns):
                self.fates.setdefault(key, (fate, detail))

    def not_needed(self, reasons: Mapping[str, str]) -> None:
        """`reasons` has patterns for keys, with spaces between, under each reason."""
        for reason, patterns in reasons.items():
            self.settle(Fate.NOT_NEEDED, reason, *patterns.split())

    def refuse(self, key: str, what: str) -> NoReturn:
        """For a method that ftcli does not have. No recipe would train the same thing."""
        raise InputError(
            f"{self.path}: {key}: ftcli has no {what}.\n  Remove that from the config to convert the rest."
        )

    def refuse_any(self, methods: Mapping[str, str]) -> None:
        """`methods` says what each key would switch on."""
        for key in filter(self.get, methods):
            self.refuse(key, methods[key])

    def settle_the_rest(self) -> None:
        """So that no key vanishes."""
        for key in self.leaf_keys():
            if key not in self.fates and self.get(key) in (None, "", [], {}):
                self.fates[key] = Fate.NOT_NEEDED, "no value"
            elif key not in self.fates and self.get(key) is False:
                self.fates[key] = Fate.NOT_NEEDED, "switched off"
        self.settle(Fate.UNSUPPORTED, "ftcli has no such setting", "*")

    def leaf_keys(self) -> list[str]:
        """Of every value in the config."""
        return list(_leaves(self.config, ""))

    def place(self, name: Any) -> str:
        """A path is looked for from the working directory, and then from the config's folder and those above it.

        One that is found is made absolute. Anything else, such as a Hub id, stays as it is.
        """
        path = os.path.expanduser(str(name))
        folders = (Path.cwd(), *self.path.absolute().parents)
        return next((os.path.abspath(folder / path) for folder in folders if (folder / path).exists()), path)


def _leaves(value: Any, key: str) -> Iterator[str]:
    if isinstance(value, list) and any(isinstance(item, dict) for item in value):
        value = dict(enumerate(value))
    if not (isinstance(value, dict) and value):
        yield key
        return
    for name, inner in value.items():
        yield from _leaves(inner, f"{key}.{name}" if key else str(name))


def names_in(value: Any) -> list[str]:
    """A list, or text with commas."""
    return [str(name).strip() for name in (value if isinstance(value, list) else str(value).split(","))]


def literal(text: str) -> str:
    """A column template that is just this text."""
    pieces = template.split(text)
    return "".join(f"{{{template.LITERAL}{piece}}}" if index % 2 else piece for index, piece in enumerate(pieces))


def renamed(format_string: str, columns: Mapping[str, str]) -> str:
    """A Python format string as a column template. `columns` has the text that takes the place of some fields."""
    replacements = {"{{": "{", "}}": "}"} | {f"{{{name}}}": text for name, text in columns.items()}
    return re.sub(r"\{\{|\}\}|\{\w+\}", lambda match: replacements.get(match[0], match[0]), format_string)
