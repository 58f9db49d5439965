"""Keeps the ledger of a conversion: the recipe so far, and the fate of each of the other tool's keys.

A key's fate says what has become of it. To settle a key is to give it a fate, and the first fate stays.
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
from ftcli.masking import masked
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
    """This YAML loader reads 1e-4 as a number, as the other tools do and YAML 1.1 does not."""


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


def read_script(path: Path) -> str:
    """Reads the text of a script or a notebook."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise InputError(f"{path} cannot be read: {first_line(error)}.\n  Give a file in UTF-8.") from error


@dataclass(frozen=True)
class Unresolved:
    """This stands for a script's value that only running it would give. It holds no text, which may be a secret."""

    place: str  # such as "line 3"


class Fate(StrEnum):
    """A fate says what has become of a config's key. Its value is the heading in the recipe's comments."""

    UNSUPPORTED = "Not supported"
    CONVERTED = "Converted"
    NOT_NEEDED = "Not needed"


@dataclass(frozen=True)
class Packing:
    """This describes how the other tool fills its sequences with rows. Its batch size then counts sequences."""

    key: str  # that switches it on
    splits_rows: bool = False  # a row goes on in the next sequence, so every sequence is full
    joined: int = 1  # this many sequences are filled as a single long one
    max_rows: int | None = None  # in each sequence that is filled


@dataclass
class Conversion:
    """This holds another tool's config, the recipe that is being made of it, and the fate of each key.

    The converters call it `c`. Keys on both sides are dotted, and a list of mappings has its items' numbers among the
    dots. A pattern is a key with shell wildcards, and one string may hold several with spaces between.
    """

    path: Path
    config: dict[str, Any]
    devices: int  # that the other tool ran on
    data: Source | None = None  # from the command line, in place of the config's training data
    defaults: dict[str, Any] = field(default_factory=dict)  # the tool's, by key; they prevail over a caller's
    recipe: dict[str, Any] = field(default_factory=dict)
    fates: dict[str, tuple[Fate, str]] = field(default_factory=dict)  # with the recipe's key, or the reason
    arithmetic: list[str] = field(default_factory=list)  # how the batch size was worked out
    warnings: list[str] = field(default_factory=list)  # on converted keys and defaults that do not match exactly
    files: dict[str, str] = field(default_factory=dict)  # to write beside the recipe: contents by suffix
    packing: Packing | None = None
    streams: bool = False  # the tool does not download its data, so neither does the conversion
    streaming_key: str | None = None  # the config's key that asks for a stream
    special_tokens: dict[str, str] = field(default_factory=dict)  # by the config's key; the tokenizer must agree
    folder: Path | None = None  # that a script changes to before it runs the tool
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
        """Returns a value or a whole section of the config. A key that is null or absent gets the default.

        A value that is not resolved is an error only here, so a key that is not needed may have one.
        """
        default = self.defaults.get(self.full_key(key), default)
        value: Any = self.config
        for name in self.full_key(key).split("."):
            if isinstance(value, list) and name.isdecimal():
                value = dict(enumerate(value)).get(int(name))
            elif isinstance(value, dict):
                value = value.get(name)
            else:
                return default
        for item in value if isinstance(value, list) else [value]:
            if isinstance(item, Unresolved):
                cause = f"{self.path}, {item.place}: {self.full_key(key)} is known only by running the script."
                raise InputError(f"{cause}\n  Write the value itself there, or a variable that is set once.")
        return default if value is None else value

    def nullable(self, key: str, default: Any) -> Any:
        """Returns a value of the config, or None if it is written as null. Only an absent key gets the default."""
        return self.get(key) if self.full_key(key) in dict(leaves(self.config)) else default

    def set(self, recipe_key: str, value: Any, *config_keys: str) -> None:
        """Sets a key of the recipe, and records the config's keys as converted to it.

        A value of None leaves the recipe as it is, and only records the keys.
        """
        if value is not None:
            self.recipe[recipe_key] = value
        written = [key for key in config_keys if self.get(key) is not None]
        self.settle(Fate.CONVERTED, recipe_key, *written)

    def copy(self, recipe_key: str, config_key: str, default: Any = None) -> None:
        """Copies a value from the config to the recipe. Give the other tool's `default` if ftcli's differs."""
        self.set(recipe_key, self.get(config_key, default), config_key)

    def copy_if_on(self, recipe_key: str, config_key: str) -> None:
        """Copies a value unless it is false, 0 or empty. Either way, the config's key counts as converted."""
        self.set_if_on(recipe_key, self.get(config_key), config_key)

    def set_if_on(self, recipe_key: str, value: Any, config_key: str) -> None:
        """Sets a key of the recipe to `value` if the config's switch is on. Either way, that counts as converted."""
        self.set(recipe_key, value if self.get(config_key) else None, config_key)

    def copy_path(self, recipe_key: str, config_key: str) -> None:
        """Copies a Hub id as it is, or a path as `place` finds it."""
        name = self.get(config_key)
        self.set(recipe_key, name and self.place(name), config_key)

    def choice(self, key: str, allowed: Container[Any], noun: str, default: Any = None) -> Any:
        """Returns a key's value, and refuses one that is not `allowed` as "ftcli has no VALUE NOUN"."""
        value = self.get(key, default)
        if value not in allowed:
            self.refuse(key, f"{value} {noun}")
        return value

    def translate(self, recipe_key: str, config_key: str, words: Mapping[Any, Any], default: Any = None) -> None:
        """Copies a value that has another name in ftcli. `words` maps patterns, such as adamw*, to those names.

        A value that matches none is refused, or only warned about if the key changes just the optimisation.
        """
        value = self.get(config_key, default)
        if value is None:
            return
        for pattern, word in words.items():
            if fnmatchcase(str(value), str(pattern)):
                self.set(recipe_key, word, config_key)
                return
        if not OPTIMISATION.match(recipe_key):
            self.refuse(config_key, f"{recipe_key} like {value}", f"Write one of {', '.join(map(str, words))}.")
        self.settle(Fate.UNSUPPORTED, f"{recipe_key} has no equivalent of {value}, and keeps its default", config_key)

    def settle(self, fate: Fate, detail: str, *patterns: str) -> None:
        """Gives a fate to the config's keys that have none yet, and match a pattern or are under a match."""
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
        """Refuses a key unless it is absent or has the given value, which is how ftcli always trains."""
        for key, usual in values.items():
            if self.get(key, usual) != usual:
                self.refuse(key, f"setting for this key, and always trains as if it were {usual}")
            self.not_needed("ftcli always trains this way", key)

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
        """Records a warning that ftcli does not train exactly as the other tool does with this key."""
        warning = masked(f"{self.full_key(key)}: {difference}")  # it may name a URL
        if warning not in self.warnings:
            self.warnings.append(warning)

    def refuse(self, key: str, what: str, fix: str = "Remove that from the config to convert the rest.") -> NoReturn:
        """Raises an InputError that ftcli has no `what`, which the config's `key` asks for."""
        raise InputError(f"{self.path}: {self.full_key(key)}: ftcli has no {what}.\n  {fix}")

    def refuse_any(self, methods: Mapping[str, str]) -> None:
        """Refuses the config if any of these keys is on. `methods` names what each key would switch on."""
        for key, method in methods.items():
            if self.get(key):
                self.refuse(key, method)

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
        """Returns the absolute path of a file or folder that the config names.

        It is looked for from the tool's working directory, and then from the config's folder and those above it. A
        name that is not found, such as a Hub id, stays as it is.
        """
        path = os.path.expanduser(str(name))
        for folder in (self.folder or Path.cwd(), *self.path.absolute().parents):
            if (folder / path).exists():
                return os.path.abspath(folder / path)
        return path


def leaves(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """Yields the dotted key and the value of everything in a config that is not a section."""
    if isinstance(value, list) and any(isinstance(item, dict) for item in value):
        value = dict(enumerate(value))
    if not (isinstance(value, dict) and value):
        yield key, value
        return
    for name, inner in value.items():
        yield from leaves(inner, f"{key}.{name}" if key else str(name))


def names_in(value: Any) -> list[str]:
    """Returns the names in a list, or in text with commas between them."""
    if not isinstance(value, list):
        value = str(value).split(",")
    return [str(name).strip() for name in value]


def literal(text: str) -> str:
    """Returns a column template that renders as exactly this text, with its braces escaped."""
    pieces = list(template.split(text))
    pieces[1::2] = [f"{{{template.LITERAL}{name}}}" for name in pieces[1::2]]  # what would be read as columns
    return "".join(pieces)


def format_to_template(format_string: str, columns: Mapping[str, str], others_are_columns: bool = False) -> str:
    """Returns a Python format string as a column template, or raises ValueError if it cannot be.

    `columns` has the template for each field. With `others_are_columns`, any other field is the column of its name.
    """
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
