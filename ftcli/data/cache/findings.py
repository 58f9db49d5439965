"""Reports on the data before a run, as counts, warnings and notes.

A warning points at a likely fault, and the dry run and training both print it. A note describes something that is
normal for the kind of data, and only the dry run's report has it.
"""

import re
from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from ftcli.data.cache.blocks import BAD_ROW, ON_PURPOSE
from ftcli.data.cache.overlap import Mask
from ftcli.data.cache.splits import CAP, Split
from ftcli.data.cache.tokenising import Tokenised
from ftcli.data.dataset import visits
from ftcli.data.encode.merging import EVEN_SHORTENED
from ftcli.data.formats.detect import PAIR_TASKS
from ftcli.data.formats.images import IMAGE_COLUMNS
from ftcli.data.labels import are_classes, labels_among
from ftcli.data.records import loose
from ftcli.errors import listing
from ftcli.recipe.data import HEAD_TASKS, Task

_BINS = 8
_MANY = 0.05  # of the rows; a length limit that drops this share is worth changing
_FEW_REPEATS = 0.05  # of the rows; collected data often has a smaller share of exact repeats
# The names of columns that identify or date a row, or set an option of an API. Nobody expects to train on them.
_BOOKKEEPING = re.compile(
    r"(.+[_ -])?(id|idx|uuid)|index|timestamp|(created|updated)_at|meta(data)?|parallel_tool_calls", re.IGNORECASE
)


class _Finding(NamedTuple):
    text: str
    is_normal: bool = False  # for this kind of data, so that it is a note and not a warning


def duplicates(split: Split) -> Mask:
    """Returns the rows that have the same tokens as an earlier row."""
    return split.repeats("digest", split.used)


def conflicts(split: Split) -> Mask:
    """Returns the rows with an earlier row's prompt and a new answer, or with its answers and another judgement."""
    return split.repeats("subject", split.used & ~duplicates(split))


def _with_originals(split: Split, rows: Mask, name: str) -> str:
    """Lists the places of the first two rows, each with the earlier row that has its value in a column."""
    values = split.column(name)
    pairs = []
    for row in np.flatnonzero(rows)[:2]:
        original = np.flatnonzero(split.used & ~duplicates(split) & (values == values[row]))[0]
        pairs.append(f"{split.place(row)} and {split.place(original)}")
    return "; ".join(pairs)


def chosen_longer(split: Split) -> float:
    """Returns the fraction of the pairs whose chosen answer is longer than the rejected answer."""
    return float((split.used_column("lead") > 0).mean())


def good_rows(split: Split) -> int:
    """Returns how many of the used rows are labelled good."""
    return int(split.used_column("rating").sum())


def length_to_keep(split: Split, share: float) -> int | None:
    """Returns the least length limit that leaves this fraction of the rows whole. None if no limit would cut any."""
    lengths = split.column("length")
    if not lengths.any():
        return None
    return int(np.quantile(lengths[lengths > 0], share, method="inverted_cdf"))


def warnings(train: Split, evaluation: Split | None, task: Task) -> Iterator[str]:
    """Yields a line for each likely fault of the data."""
    return (finding.text for finding in _findings(train, evaluation, task) if not finding.is_normal)


def notes(train: Split, evaluation: Split | None, task: Task) -> Iterator[str]:
    """Yields a line for each finding that is normal for the kind of data, such as several answers to one prompt."""
    return (finding.text for finding in _findings(train, evaluation, task) if finding.is_normal)


def _findings(train: Split, evaluation: Split | None, task: Task) -> Iterator[_Finding]:
    splits = [split for split in (train, evaluation) if split is not None]
    origins = {origin.key: origin for split in splits for origin in split.origins}
    for origin in origins.values():
        yield from _source_findings(origin)
    labels = labels_among(answer for origin in origins.values() for answer in origin.store.summary.answers)
    has_labels = are_classes(labels or [], sum(map(len, splits)))
    for split in splits:
        yield from map(_Finding, losses(split))
        yield from _repeat_findings(split, task, has_labels)
    if task in PAIR_TASKS and len(train) >= 20:
        longer = chosen_longer(train)
        if longer >= 0.75:
            cause = f"The chosen answer is the longer in {longer:.0%} of the pairs"
            yield _Finding(f"{cause}, so the model may learn length alone")
    if evaluation is not None:
        rows = evaluation.overlap(train)
        if rows.any():
            count = f"{rows.sum():,} of {len(evaluation):,} eval rows"
            yield _Finding(f"{count} have a prompt that is also trained ({evaluation.places(rows)})")


def _source_findings(origin: Tokenised) -> Iterator[_Finding]:
    summary = origin.store.summary
    yield from map(_Finding, origin.found.warnings + summary.warnings)
    if origin.source.images and not origin.store.rows["images"].any():
        yield _Finding(f"No row of {origin.name} has an image in a column {origin.source.images}")
    if summary.unused:
        formats = listing(list(summary.shapes))
        text = f"{origin.name} is read as {formats}, which leaves out the columns {listing(summary.unused)}"
        if any(loose(name) in IMAGE_COLUMNS for name in summary.unused):
            text += ". To use images, set data.images"
        yield _Finding(text, is_normal=all(map(_BOOKKEEPING.fullmatch, summary.unused)))


def _repeat_findings(split: Split, task: Task, has_labels: bool) -> Iterator[_Finding]:
    """Yields a finding for repeated rows, and a finding for rows that differ from an earlier row in their answer.

    `has_labels` says that the answers are a small set of labels. Free text may have several right answers to a prompt.
    """
    rows = duplicates(split)
    if rows.any():
        text = f"{rows.sum():,} {split.name} rows repeat an earlier row ({_with_originals(split, rows, 'digest')})"
        yield _Finding(text, is_normal=bool(rows.sum() < _FEW_REPEATS * len(split)))
    rows = conflicts(split)
    if not rows.any():
        return
    is_normal = False
    if task in (*PAIR_TASKS, Task.LABELLED):
        what = "judge an earlier row's answers differently"
    elif task in HEAD_TASKS or has_labels:
        what = "label an earlier row's text differently"
    else:
        what = "give another answer to an earlier row's prompt"
        is_normal = task != Task.REWARDED  # a reward compares a sample with only one row's answer
    yield _Finding(f"{rows.sum():,} {split.name} rows {what} ({_with_originals(split, rows, 'subject')})", is_normal)


def losses(split: Split) -> Iterator[str]:
    """Yields a warning for each way in which a split's rows were cut, dropped or only partly trained."""
    return iter(losses_by_kind(split).values())


def losses_by_kind(split: Split) -> dict[str, str]:
    """Returns the warnings of `losses`, each under the words that say what happened to its rows."""
    found = {}
    lost = {"truncated to the length limit": split.column("truncated")} | split.phrases("warning")
    lost |= {f"dropped: {why}": rows for why, rows in split.phrases("dropped").items() if why not in ON_PURPOSE}
    for what, rows in lost.items():
        if rows.any():
            detail = split.places(rows)
            if what.endswith(BAD_ROW):
                summaries = (share.origin.store.summary for share in split.shares)
                detail = "; ".join(cause for summary in summaries for cause, _ in summary.faults[:3])
            count = f"{split.records(rows):,} of {split.read:,} {split.name} rows"
            found[what] = f"{count} {what} ({detail}){_remedy(split, rows)}"
    return found


def _remedy(split: Split, rows: Mask) -> str:
    """Returns advice on how to keep these rows, if they are many and it is the length limit that drops them."""
    lengths = split.column("length")
    if (rows & split.used).any() or not lengths[rows].all() or rows.sum() < _MANY * np.count_nonzero(lengths):
        return ""
    raise_limit = f"raise {CAP} to {int(lengths[rows].max()):,}"
    shortened = split.phrases("dropped").get(EVEN_SHORTENED)
    if shortened is not None and rows[shortened].any():
        return f". To keep them, {raise_limit}"
    return f". To keep them, set preprocessing.overflow to truncate_prompt, or {raise_limit}"


def _counts(split: Split) -> dict[str, Any]:
    return {
        "read": split.read,
        "used": split.records(split.used),
        "truncated": split.records(split.column("truncated")),
        "dropped": {reason: split.records(rows) for reason, rows in split.phrases("dropped").items()},
        "examples": len(split),
        "tokens": int(split.column("tokens").sum()),
        "trained_tokens": int(split.column("trained").sum()),
        "images": int(split.column("images").sum()),
        "image_tokens": int(split.column("image_tokens").sum()),
    }


def splits_facts(train: Split, evaluation: Split | None, task: Task) -> dict[str, Any]:
    """Returns the JSON report of both splits, with how many evaluation rows are also trained on."""
    facts = {"train": split_facts(train, task)}
    if evaluation is not None:
        facts["eval"] = split_facts(evaluation, task) | {"also_trained": int(evaluation.overlap(train).sum())}
    return facts


def split_facts(split: Split, task: Task) -> dict[str, Any]:
    """Returns the JSON report of one split: its rows, tokens, lengths and sources."""
    lengths = split.used_column("longest")
    percentiles = np.percentile(lengths, [0, 50, 95, 100], method="nearest").tolist()
    facts = _counts(split)
    if task == Task.LABELLED:
        facts |= {"good": good_rows(split), "bad": len(split) - good_rows(split)}
    elif task in PAIR_TASKS:
        facts["chosen_longer"] = chosen_longer(split)
    return facts | {
        "is_sample": split.is_sample,
        "lengths": dict(zip(("min", "median", "p95", "max"), percentiles, strict=True)),
        "histogram": _histogram(lengths),
        "long_answer": long_answer(split),
        "groups": _distinct(split, "group"),
        "strata": _distinct(split, "stratum"),
        "lost_tokens": int(split.column("lost").sum()),
        "length_for_99_percent": length_to_keep(split, 0.99),
        "duplicates": int(duplicates(split).sum()),
        "conflicting": int(conflicts(split).sum()),
        "sources": list(map(_source, split.by_source())),
    }


def long_answer(split: Split) -> int:
    """Returns the 95th percentile of the number of trained tokens in a row."""
    return int(np.percentile(split.used_column("trained"), 95, method="higher"))


def _distinct(split: Split, name: str) -> int:
    hashes = split.used_column(name)
    return len(np.unique(hashes[hashes > 0]))


def _source(split: Split) -> dict[str, Any]:
    """Returns the JSON report of a split that has only one source."""
    origin = split.origins[0]
    weight = origin.source.weight if split.name == "train" else 1
    return {
        "key": origin.key,
        "name": origin.name,
        "files": len(origin.found.files),
        "split": origin.found.split,
        "shapes": origin.store.summary.shapes,
        "mapped": origin.store.summary.mapped,
        "weight": weight,
        "per_epoch": visits(len(split), weight),
        "cached": origin.cached,
    } | _counts(split)


def _histogram(lengths: Any) -> list[dict[str, int]]:
    """Counts the lengths in bins. They have a long tail, so each bin is a constant factor wider than the last."""
    edges = np.unique(np.geomspace(lengths.min(), lengths.max() + 1, _BINS + 1).round().astype(int)).tolist()
    counts = np.histogram(lengths, edges)[0].tolist()
    return [
        {"from": low, "to": high - 1, "rows": rows} for (low, high), rows in zip(pairwise(edges), counts, strict=True)
    ]
