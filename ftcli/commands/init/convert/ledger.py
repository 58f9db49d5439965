"""A config that is being converted: the recipe so far, and what has become of each of the config's keys.

The ledger fails closed. A key is converted, known not to be needed, or known to change only the optimisation, which
is warned about. Any other key that is switched on may change what is trained, so the config is refused.
"""

import os
import re
import string
from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NoReturn

import yaml

from ftcli.errors import InputError, first_line, listing
from ftcli.recipe import document, template
from ftcli.recipe.data import Source

# The recipe's keys that leave the rows, the tokens and the loss as they are. Only these may differ from the config.
OPTIMISATION = re.compile(
    r"optimizer\.|engine|trackers|base_model\.quantization|adapter\.(dropout|lora_plus)"
    r"|trainer\.(precision|tf32|eval_every|save_every|keep_|early_stopping)"
)
NULL = object()  # for a key of the recipe that is to be null, where None leaves it out
THE_SECTION = ""  # as a key of a view: the section itself, and not a key in it


class _Loader(yaml.SafeLoader):
    """These tools read 1e-4 as a number, which YAML 1.1 does not."""


_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?\d+\.?\d*[eE][-+]?\d+$"), list("-+0123456789")
)


def read_config(path: Path) -> dict[str, Any]:
    """Reads a YAML or JSON file's mapping, within the limits on a recipe's size, depth and aliases."""
    try:
        document.read(path)  # for its limits; it leaves every value as text, and these tools go by YAML's types
        config = yaml.load(path.read_bytes(), _Loader)
    except document.RecipeError as error:
        problem = error.problems[0]
        if problem.line is None:
            raise
        raise InputError(
            f"{path}:{problem.line} cannot be read: it {problem.message}.\n  {problem.suggestion}"
        ) from error
    except (yaml.YAMLError, ValueError) as error:
        raise InputError(f"{path} cannot be read: {first_line(error)}.\n  Correct that value.") from error
    return config if isinstance(config, dict) else {}


class Fate(StrEnum):
    """What has become of a key."""

    UNSUPPORTED = "Not supported"
    CONVERTED = "Converted"
    NOT_NEEDED = "Not needed"


@dataclass(frozen=True)
class Packing:
    """How the other tool fills its sequences with rows. Its batch size then counts sequences."""

    key: str  # that switches it on
    splits_rows: bool = False  # a row goes on in the next sequence, so every sequence is full
    joined: int = 1  # this many sequences are filled as a single long one
    most_rows: int | None = None  # in what is filled


@dataclass
class Conversion:
    """Keys on both sides are dotted. A list of mappings has its items' numbers among the dots."""

    path: Path
    config: dict[str, Any]
    devices: int  # that the other tool ran on
    data: Source | None = None  # from the command line, in place of the config's training data
    recipe: dict[str, Any] = field(default_factory=dict)
    fates: dict[str, tuple[Fate, str]] = field(default_factory=dict)  # with the recipe's key, or the reason
    arithmetic: list[str] = field(default_factory=list)  # how the batch size was worked out
    warnings: list[str] = field(default_factory=list)  # on converted keys and defaults that do not match exactly
    files: dict[str, str] = field(default_factory=dict)  # to write beside the recipe: contents by suffix
    packing: Packing | None = None
    streams: bool = False  # the tool does not download its data, so neither does the conversion
    special_tokens: dict[str, str] = field(default_factory=dict)  # by the config's key; the tokenizer must agree
    section: str = ""  # of the config, in a view that `under` made

    def under(self, section: str) -> "Conversion":
        """Returns a view of this conversion, whose methods take the config's keys relative to `section`.

        The view writes to the same recipe, fates and warnings. Set `packing` and `streams` on the original.
        """
        return replace(self, section=self.full_key(section))

    def full_key(self, key: str) -> str:
        """Returns a key of this view as the config has it, from the top."""
        return f"{self.section}.{key}".strip(".")

    def get(self, key: str, default: Any = None) -> Any:
        """A value or a whole section. Null is as if the key were not there."""
        value: Any = self.config
        for name in self.full_key(key).split("."):
            if isinstance(value, list) and name.isdecimal():
                value = dict(enumerate(value)).get(int(name))
            else:
                value = value.get(name) if isinstance(value, dict) else None
        return default if value is None else value

    def nullable(self, key: str, default: Any) -> Any:
        """Returns None for a key that is written as null. Only an absent key gets the default."""
        return dict(leaves(self.config)).get(self.full_key(key), default)

    def set(self, ours: str, value: Any, *theirs: str) -> None:
        """Sets a key of the recipe, unless the value is None, and counts the config's keys as converted to it."""
        if value is not None:
            self.recipe[ours] = value
        self.settle(Fate.CONVERTED, ours, *(key for key in theirs if self.get(key) is not None))

    def copy(self, ours: str, theirs: str, default: Any = None) -> None:
        """`default` is the other tool's, where that is not ours."""
        self.set(ours, self.get(theirs, default), theirs)

    def copy_if_on(self, ours: str, theirs: str) -> None:
        """Copies a value unless it is false, 0 or empty. Either way, the config's key counts as converted."""
        self.set_if_on(ours, self.get(theirs), theirs)

    def set_if_on(self, ours: str, value: Any, theirs: str) -> None:
        """Sets a key of the recipe to `value` if the config's switch is on. Either way, that counts as converted."""
        self.set(ours, value if self.get(theirs) else None, theirs)

    def copy_path(self, ours: str, theirs: str) -> None:
        """Copies a Hub id as it is, or a path as `place` finds it."""
        name = self.get(theirs)
        self.set(ours, name and self.place(name), theirs)

    def choice(self, key: str, allowed: Container[Any], noun: str, default: Any = None) -> Any:
        """Returns a key's value, and refuses one that is not `allowed` as "ftcli has no VALUE NOUN"."""
        value = self.get(key, default)
        if value not in allowed:
            self.refuse(key, f"{value} {noun}")
        return value

    def translate(self, ours: str, theirs: str, words: Mapping[Any, Any], default: Any = None) -> None:
        """Like `copy`, for a value that has another name here. `words` has patterns, such as adamw*."""
        value = self.get(theirs, default)
        for pattern, word in words.items():
            if value is not None and fnmatchcase(str(value), str(pattern)):
                self.set(ours, word, theirs)
                return
        if value is None:
            return
        if not OPTIMISATION.match(ours):
            self.refuse(theirs, f"{ours} like {value}", f"Write one of {', '.join(map(str, words))}.")
        self.settle(Fate.UNSUPPORTED, f"{ours} has nothing like {value}, and keeps its default", theirs)

    def settle(self, fate: Fate, detail: str, *patterns: str) -> None:
        """For the keys that match, or are under one that does, and have no fate yet."""
        for key, _ in self._unsettled(*patterns):
            self.fates[key] = fate, detail

    def _unsettled(self, *patterns: str) -> list[tuple[str, Any]]:
        """Returns the keys, with their values, that have no fate and match a pattern or are under a match."""
        full = [self.full_key(pattern) for pattern in " ".join(patterns).split()]
        return [
            (key, value)
            for key, value in leaves(self.config)
            if key not in self.fates and any(fnmatchcase(key, p) or fnmatchcase(key, f"{p}.*") for p in full)
        ]

    def converted_to_data(self, *patterns: str, is_train: bool = True) -> None:
        """Records that the matching keys of a data set were converted to data.train, or else to data.eval."""
        self.settle(Fate.CONVERTED, "data.train" if is_train else "data.eval", *patterns)

    def not_needed(self, reason: str, *patterns: str) -> None:
        """Records that ftcli trains the same without the matching keys."""
        self.settle(Fate.NOT_NEEDED, reason, *patterns)

    def only_as(self, values: Mapping[str, Any]) -> None:
        """Settles the keys that have the value which ftcli always behaves as, and refuses another value."""
        for key, usual in values.items():
            if self.get(key, usual) != usual:
                self.refuse(key, f"setting for that, and always trains as with {usual}")
            self.not_needed("ftcli trains so anyway", key)

    def differs(self, reason: str, *patterns: str) -> None:
        """Records a warning for the matching keys that are on. They must change only the optimisation."""
        for key, value in self._unsettled(*patterns):
            if value:
                self.fates[key] = Fate.UNSUPPORTED, reason

    def settle_by_tables(self, not_needed: Mapping[str, str], differences: Mapping[str, str]) -> None:
        """Calls `not_needed`, and then `differs`, for each reason of a table and the patterns under it."""
        for reason, patterns in not_needed.items():
            self.not_needed(reason, patterns)
        for reason, patterns in differences.items():
            self.differs(reason, patterns)

    def warn(self, key: str, difference: str) -> None:
        """Records a difference that is inherent, to be printed."""
        if (warning := f"{self.full_key(key)}: {difference}") not in self.warnings:
            self.warnings.append(warning)

    def refuse(self, key: str, what: str, fix: str = "Remove that from the config to convert the rest.") -> NoReturn:
        """Raises for something that ftcli does not have. No recipe would train the same thing."""
        raise InputError(f"{self.path}: {self.full_key(key)}: ftcli has no {what}.\n  {fix}")

    def refuse_any(self, methods: Mapping[str, str]) -> None:
        """`methods` says what each key would switch on."""
        for key in filter(self.get, methods):
            self.refuse(key, methods[key])

    def close(self) -> None:
        """Refuses the keys that have no fate and are switched on. Those that are off count as not needed.

        A data set's view is closed before the tables of patterns apply, since those are for the keys at the top.
        """
        unknown = [key for key, value in self._unsettled("*") if value]
        if unknown:
            cause = f"{self.path}: {listing(unknown, 12)}: not converted, and may change what is trained."
            raise InputError(f"{cause}\n  Remove that from the config to train without it.")
        self.not_needed("empty or switched off", "*")

    def include(self, file: Path, name: str, entry: dict[str, Any]) -> "Conversion":
        """Adds an entry of a side file to the config, so that its keys need a fate too. Returns a view of it."""
        stem, name = (re.sub(r"[^\w-]", "_", part) for part in (file.stem, name))
        self.config.setdefault(f"({stem})", {})[name] = entry
        return self.under(f"({stem}).{name}")

    def place(self, name: Any) -> str:
        """A path is looked for from the working directory, and then from the config's folder and those above it.

        One that is found is made absolute. Anything else, such as a Hub id, stays as it is.
        """
        path = os.path.expanduser(str(name))
        folders = (Path.cwd(), *self.path.absolute().parents)
        return next((os.path.abspath(folder / path) for folder in folders if (folder / path).exists()), path)


def leaves(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(value, list) and any(isinstance(item, dict) for item in value):
        value = dict(enumerate(value))
    if not (isinstance(value, dict) and value):
        yield key, value
        return
    for name, inner in value.items():
        yield from leaves(inner, f"{key}.{name}" if key else str(name))


def names_in(value: Any) -> list[str]:
    """A list, or text with commas."""
    return [str(name).strip() for name in (value if isinstance(value, list) else str(value).split(","))]


def literal(text: str) -> str:
    """A column template that is just this text."""
    pieces = template.split(text)
    return "".join(f"{{{template.LITERAL}{piece}}}" if index % 2 else piece for index, piece in enumerate(pieces))


def renamed(format_string: str, columns: Mapping[str, str], others_are_columns: bool = False) -> str:
    """Returns a Python format string as a column template. `columns` has the template for each of its fields."""
    converted = ""
    text = ""  # the parser breaks text at each doubled brace, and `literal` must see the braces together
    for before, name, layout, conversion in string.Formatter().parse(format_string):
        text += before
        if name is None:
            continue
        is_column = others_are_columns and template.columns(f"{{{name}}}") == (name,)
        if layout or conversion or not (name in columns or is_column):
            raise ValueError(f"the field {{{name}}} of {format_string[:60]!r} is not just a column")
        converted += literal(text) + columns.get(name, f"{{{name}}}")
        text = ""
    return converted + literal(text)
