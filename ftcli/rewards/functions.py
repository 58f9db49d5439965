"""The built-in rewards. Each takes its options and one sample, and gives None where it cannot judge."""

import json
import re
from collections.abc import Callable
from decimal import Decimal
from functools import lru_cache
from typing import Any, NamedTuple

Options = dict[str, Any]
LARGEST_REWARD = 1e15  # its square must fit in fp32
_PROSE = re.compile(r"\\boxed|\\[(\[]|(?<!\\)\$|\n|(?<![\\\w{])([A-Za-z]{3,}\b|[A-Za-z]{2}[\s:]|[A-Z]:)")


class Attempt(NamedTuple):
    """What a built-in reward sees of a sample."""

    text: str | None  # None if the sample ended while it was reasoning
    tokens: int
    answer: str | None  # the row's own


def exact_match(options: Options, attempt: Attempt) -> float | None:
    """1 if the sample is the right answer. With a pattern, their last matches are compared."""

    def part(text: str) -> str | None:
        matches = list(re.finditer(options["pattern"] or r"(?s).+", text))
        return (matches[-1][min(1, matches[-1].re.groups)] or "").strip() if matches else None

    if attempt.answer is None:
        return None
    return float(part(attempt.text or "") == (part(attempt.answer) or attempt.answer.strip()))


def regex(options: Options, attempt: Attempt) -> float:
    """1 if the pattern is found."""
    return float(attempt.text is not None and bool(re.search(options["pattern"], attempt.text)))


def as_json(text: str | None) -> dict[str, Any] | list[Any] | None:
    """Returns the JSON object or list that the whole text is, or None."""
    try:
        value = json.loads(text or "", parse_constant=int)  # NaN is not JSON, and int refuses it
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict | list) else None


def is_json(options: Options, attempt: Attempt) -> float:
    """Returns 1 for a JSON object that has the `keys` option's keys, and also for a list if that names none."""
    value = as_json(attempt.text)
    if isinstance(value, dict):
        return float(all(key in value for key in options["keys"]))
    return float(value is not None and not options["keys"])


def length(options: Options, attempt: Attempt) -> float:
    """Minus the distance from the target length, as a share of the longest sample."""
    return float(-abs(attempt.tokens - options["target"]) / options["max_new_tokens"])


def math(options: Options, attempt: Attempt) -> float | None:
    """1 if math-verify finds the sample's answer equal to the right one."""
    from math_verify import verify

    gold = _gold(attempt.answer) if attempt.answer else []
    return float(bool(attempt.text and verify(gold, _expressions(attempt.text)))) if gold else None


def _expressions(text: str) -> list[Any]:
    """The answer in a text. A bare one, or one after GSM8K's ####, is read as LaTeX, or 2\\sqrt{3} would be 2."""
    from math_verify import parse

    _, marker, after = text.rpartition("####")
    bare = (after.strip().partition("\n")[0] if marker and "\\boxed" not in after else text).strip().removesuffix(".")
    if _PROSE.search(re.sub(r"\\text\w*\{[^}]*\}", "", bare)):  # which a Markdown heading is too
        return list(parse(text))
    if re.fullmatch(r"-?\d+(\.\d+)?e-?\d\d?", bare):
        bare = f"{Decimal(bare):f}"
    bare = bare if re.search("[A-Za-z]", bare) else bare.rpartition("=")[2]  # 12 + 19 = 31
    return list(parse(f"${bare}$") or parse(text))


@lru_cache(maxsize=4096)
def _gold(answer: str) -> list[Any]:
    from math_verify import parse

    return _expressions(answer) or (list(parse(f"${answer}$")) if len(answer.split()) == 1 else [])


BUILT_IN: dict[str, Callable[[Options, Attempt], float | None]] = {
    "exact_match": exact_match,
    "regex": regex,
    "json": is_json,
    "length": length,
    "math": math,
}
