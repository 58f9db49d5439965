"""Column templates that are valid, and probably not what was meant."""

from collections.abc import Iterator

from ftcli.data.formats.columns import column
from ftcli.data.formats.detect import ANSWERS, DataFormat
from ftcli.data.records import DataError, Record, loose
from ftcli.recipe import template
from ftcli.recipe.data import TEMPLATES


def template_warnings(data_format: DataFormat, record: Record) -> Iterator[str]:
    """Of a column that is spelt in another language's way, and of a prompt that shows the answer."""
    texts = {key: getattr(data_format, key) or "" for key in TEMPLATES}
    for key, text in texts.items():
        for written, meant in template.near_misses(text):
            if _has(record, meant):
                yield f"data.{key}: {written} is trained as it is written. For the column, write {{{meant}}}"
    answers = [name for key in ("completion", "chosen", "rejected") for name in template.columns(texts[key])]
    shown = [(key, name) for key in ("system", "prompt") for name in template.columns(texts[key])]
    for key, name in shown:
        is_answer = any(_overlap(name, answer) for answer in answers) if answers else loose(name) in ANSWERS
        if is_answer and _has(record, name):
            cause = f"data.{key} has {{{name}}}, the answer's own column, so the model is shown the answer"
            yield f"{cause}. For the text {{{name}}}, write {{{template.LITERAL}{name}}}"


def _has(record: Record, name: str) -> bool:
    try:
        column(record, name)
    except DataError:
        return False
    return True


def _overlap(one: str, other: str) -> bool:
    """Whether they name the same value, or one that is inside the other."""
    steps = (map(loose, name.split(".")) for name in (one, other))
    return all(a == b for a, b in zip(*steps, strict=False))
