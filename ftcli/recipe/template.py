"""Column templates. `{name}` and `{a.b}` stand for a column; every other brace is literal, and nothing is evaluated."""

import re
from functools import cache

_WORD = r"\w+(?:[ -]\w+)*"
_PLACEHOLDER = re.compile(rf"\{{({_WORD}(?:\.{_WORD})*)\}}")


@cache
def split(template: str) -> tuple[str, ...]:
    """Literal text at the even indices, column names at the odd ones."""
    return tuple(_PLACEHOLDER.split(template))


def columns(template: str) -> tuple[str, ...]:
    return split(template)[1::2]
