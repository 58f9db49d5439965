"""Parses column templates, in which `{name}` and `{a.b}` stand for a column.

Every other brace is literal, and nothing is evaluated. `{literal.name}` is the text `{name}`, unless the row really has
such a column.
"""

import re
from collections.abc import Iterator
from functools import cache

LITERAL = "literal."
_WORD = r"\w+(?:[ -]\w+)*"
_PLACEHOLDER = re.compile(rf"\{{({_WORD}(?:\.{_WORD})*)\}}")
# As Python's format strings and Jinja would name a column: {a[0].b}, {a['b']}, { a }, {a!r} or {a:>5}.
_OTHER_WAYS = re.compile(
    rf"""\{{\s*({_WORD}(?:\.{_WORD}|\[["']?{_WORD}["']?\])*)\s*(?:![rsa])?(?::[<>^.,\d]*[sdf]?)?\}}"""
)


@cache
def split(template: str) -> tuple[str, ...]:
    """Splits a template into its literal text, at the even indices, and its column names, at the odd ones."""
    return tuple(_PLACEHOLDER.split(template))


def columns(template: str | None) -> tuple[str, ...]:
    """Returns the names of the columns that a template uses, in order. None uses no column."""
    return split(template or "")[1::2]


def near_misses(template: str) -> Iterator[tuple[str, str]]:
    """Yields each piece of literal text that looks like a column, such as {a[0]}, with the name that was meant."""
    for match in _OTHER_WAYS.finditer(template):
        if not _PLACEHOLDER.fullmatch(match[0]):
            yield match[0], re.sub(r"""\[["']?([^]"']+)["']?\]""", r".\1", match[1])
