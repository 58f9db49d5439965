"""Defines the built-in rewards. Each takes its options and one sample, and returns None where it cannot judge."""

import json
import re
from collections.abc import Callable
from decimal import Decimal
from functools import lru_cache
from typing import Any, NamedTuple

Options = dict[str, Any]
LARGEST_REWARD = 1e15  # its square must fit in fp32
# Text with any of these is not a bare formula: \boxed, LaTeX's delimiters, a second line, or a word.
_PROSE = re.compile(r"\\boxed|\\[(\[]|(?<!\\)\$|\n|(?<![\\\w{])([A-Za-z]{3,}\b|[A-Za-z]{2}[\s:]|[A-Z]:)")


class RewardSample(NamedTuple):
    """A sample as a built-in reward sees it."""

    text: str | None  # None if the sample ended while it was reasoning
    tokens: int
    answer: str | None  # the row's right answer


def exact_match(options: Options, sample: RewardSample) -> float | None:
    """Returns 1 if the sample's text equals the right answer, 0 if not, and None if the row has no answer.

    With the `pattern` option, the last match in each is compared: its first group, if it has groups.
    """

    def last_match(text: str) -> str | None:
        matches = list(re.finditer(options["pattern"] or r"(?s).+", text))
        if not matches:
            return None
        group = min(1, matches[-1].re.groups)
        return (matches[-1][group] or "").strip()

    if sample.answer is None:
        return None
    expected = last_match(sample.answer) or sample.answer.strip()
    return float(last_match(sample.text or "") == expected)


def regex(options: Options, sample: RewardSample) -> float:
    """Returns 1 if the `pattern` option is found in the sample's text, and otherwise 0."""
    return float(sample.text is not None and bool(re.search(options["pattern"], sample.text)))


def as_json(text: str | None) -> dict[str, Any] | list[Any] | None:
    """Returns the JSON object or list that the whole text is, or None."""
    try:
        value = json.loads(text or "", parse_constant=int)  # NaN is not JSON, and int refuses it
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict | list) else None


def is_json(options: Options, sample: RewardSample) -> float:
    """Returns 1 for a JSON object that has the `keys` option's keys, and also for a list if that names none."""
    value = as_json(sample.text)
    if isinstance(value, dict):
        return float(all(key in value for key in options["keys"]))
    return float(value is not None and not options["keys"])


def length(options: Options, sample: RewardSample) -> float:
    """Returns minus the distance of the sample's length from the `target` option, as a share of `max_new_tokens`."""
    return float(-abs(sample.tokens - options["target"]) / options["max_new_tokens"])


def math(options: Options, sample: RewardSample) -> float | None:
    """Returns 1 if math-verify finds the sample equal to the right answer, 0 if not, and None without one to read."""
    from math_verify import verify

    gold = sample.answer and _gold(sample.answer)
    if not gold:
        return None
    return float(bool(sample.text and verify(gold, _expressions(sample.text))))


def _expressions(text: str) -> list[Any]:
    """Parses the final answer in a text.

    A bare answer, or one after GSM8K's ####, is read as LaTeX. Otherwise 2\\sqrt{3} would be read as 2.
    """
    from math_verify import parse

    bare = text
    _, marker, after = text.rpartition("####")
    if marker and "\\boxed" not in after:
        bare = after.strip().partition("\n")[0]
    bare = bare.strip().removesuffix(".")
    if _PROSE.search(re.sub(r"\\text\w*\{[^}]*\}", "", bare)):  # a Markdown heading after #### is prose too
        return list(parse(text))
    if re.fullmatch(r"-?\d+(\.\d+)?e-?\d\d?", bare):  # in LaTeX, the e of 1e5 would be Euler's number
        bare = f"{Decimal(bare):f}"
    if not re.search("[A-Za-z]", bare):  # of a sum such as 12 + 19 = 31, only the result counts
        bare = bare.rpartition("=")[2]
    return list(parse(f"${bare}$") or parse(text))


@lru_cache(maxsize=4096)
def _gold(answer: str) -> list[Any]:
    """Parses a row's right answer. A single word that is not otherwise understood is read as LaTeX."""
    from math_verify import parse

    expressions = _expressions(answer)
    if not expressions and len(answer.split()) == 1:
        return list(parse(f"${answer}$"))
    return expressions


BUILT_IN: dict[str, Callable[[Options, RewardSample], float | None]] = {
    "exact_match": exact_match,
    "regex": regex,
    "json": is_json,
    "length": length,
    "math": math,
}
