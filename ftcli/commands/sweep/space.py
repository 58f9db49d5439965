"""Reads what a sweep varies: `key=a,b,c` is a list of values, `key=low..high` a range, and `key=a` is fixed."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import NamedTuple, cast

import yaml

from ftcli.errors import InputError
from ftcli.recipe.privacy import masked_value
from ftcli.recipe.values import is_number

Settings = dict[str, str]  # by key: the label of each value, which is the value as an override writes it
LARGEST_GRID = 1000


class Range(NamedTuple):
    """A range stands for the numbers between two ends, which are kept as they were written."""

    low: str
    high: str

    @property
    def is_whole(self) -> bool:
        """Returns whether only integers are tried. 0..1 is taken to mean fractions."""
        return self.low.isdecimal() and self.high.isdecimal() and self != ("0", "1")

    @property
    def is_logarithmic(self) -> bool:
        """Returns whether values are drawn on a log scale, as they are over a factor of ten or more."""
        return 0 < 10 * float(self.low) <= float(self.high) * (1 + 1e-9)


@dataclass(frozen=True)
class Space:
    """A space holds the settings that a sweep's trials are taken from."""

    fixed: list[str]  # overrides
    varied: dict[str, list[str] | Range]
    pinned: tuple[str, ...] = ()  # overrides for keys within the others, which so come last

    @cached_property
    def labels(self) -> dict[str, dict[str, str]]:
        """Returns each key's values by their labels, which hide secrets and are what is stored and shown.

        A range has its two ends.
        """
        return {key: _labelled(key, values) for key, values in self.varied.items()}

    @property
    def shown(self) -> dict[str, list[str] | Range]:
        """Returns what is varied, with labels in place of values."""
        return {
            key: values if isinstance(values, Range) else list(self.labels[key]) for key, values in self.varied.items()
        }

    def grid(self) -> list[Settings]:
        """Returns the settings of every combination of the values."""
        return [dict(zip(self.labels, labels, strict=True)) for labels in product(*self.labels.values())]

    def covering(self) -> list[Settings]:
        """Returns a few combinations, in which every value stands at least once."""
        labels = {key: list(values) for key, values in self.labels.items()}
        count = max(map(len, labels.values()))
        return [{key: values[min(index, len(values) - 1)] for key, values in labels.items()} for index in range(count)]

    def label(self, key: str, value: str) -> str:
        """Returns the label of a value. Given a label, it returns that."""
        labels = {written: label for label, written in self.labels[key].items()}
        return labels.get(value) or masked_value(tuple(key.split(".")), value)

    def overrides(self, settings: Settings) -> list[str]:
        """Returns the key=value overrides with which a trial of these settings is trained."""
        varied = (f"{key}={self.labels[key].get(label, label)}" for key, label in settings.items())
        return [*self.fixed, *varied, *self.pinned]


def _labelled(key: str, values: Sequence[str]) -> dict[str, str]:
    """Labels each value with itself, but for its secrets. Values that differ only in those are numbered."""
    labelled: dict[str, str] = {}
    for number, value in enumerate(values, 1):
        label = masked_value(tuple(key.split(".")), value)
        if label in labelled:
            label += f" ({number})"
        labelled[label] = value
    return labelled


def space_of(words: Sequence[str], has_trials: bool) -> Space:
    """Parses the command line's key=values words. Unless `has_trials`, they must make a grid, without ranges."""
    space = Space([], {})
    for word in words:
        key, _, text = word.partition("=")
        values = _range(key, text) or _values(text)
        if key in space.varied:
            raise InputError(f"{key} cannot be varied twice.\n  Remove it.")
        if key == "output_dir" and len(values) > 1:
            raise InputError(f"{key} cannot be varied by a sweep.\n  Remove it.")
        if isinstance(values, Range) and not has_trials:
            raise InputError(f"{key}: a range needs a number of trials.\n  Add --trials 20, or list the values.")
        if len(set(values)) < len(values):
            raise InputError(f"{key}: {text} has a value twice.\n  Keep one.")
        if len(values) > 1:
            space.varied[key] = values
        else:
            space.fixed.append(word)
    if not space.varied:
        raise InputError("Nothing is varied.\n  Give a key several values, as in optimizer.learning_rate=1e-4,3e-4.")
    size = math.prod(map(len, space.varied.values()))
    if size > LARGEST_GRID and not has_trials:
        raise InputError(f"The grid has {size:,} trials.\n  List fewer values, or let --trials 50 choose among them.")
    return space


def _range(key: str, text: str) -> Range | None:
    ends = text.split("..")
    if len(ends) != 2 or not all(is_number(end) and not end.endswith("%") for end in ends):
        return None
    if float(ends[0]) >= float(ends[1]):
        raise InputError(f"{key}: {text} is not an increasing range.\n  Write the lower end first.")
    return Range(*ends)


def _values(text: str) -> list[str]:
    """Splits text at the commas outside quotes and brackets. Text that YAML cannot read so is a single value."""
    listed = f"[{text}]"
    try:
        items = cast(yaml.Node, yaml.compose(listed, yaml.BaseLoader)).value
    except yaml.YAMLError:
        return [text]
    return [listed[item.start_mark.index : item.end_mark.index] for item in items] or [text]
