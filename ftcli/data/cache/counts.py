"""A split in numbers, for the dry run and for a run's own record."""

from typing import Any

import numpy as np

from ftcli.data.cache import findings
from ftcli.data.cache.order import visits
from ftcli.data.cache.splits import Split
from ftcli.recipe.data import Task

_BINS = 8


def _counts(split: Split) -> dict[str, Any]:
    return {
        "read": split.read,
        "used": split.records(split.used),
        "truncated": split.records(split.column("truncated")),
        "dropped": {reason: split.records(rows) for reason, rows in split.phrases("dropped").items()},
        "examples": len(split),
        "tokens": int(split.column("tokens").sum()),
        "trained_tokens": int(split.column("trained").sum()),
    }


def splits_facts(train: Split, evaluation: Split | None, task: Task) -> dict[str, Any]:
    """The counts of both splits, and how many evaluation rows are also trained on."""
    facts = {"train": split_facts(train, task)}
    if evaluation is not None:
        facts["eval"] = split_facts(evaluation, task) | {"also_trained": len(findings.shared(evaluation, train))}
    return facts


def split_facts(split: Split, task: Task) -> dict[str, Any]:
    """A split's rows, tokens and lengths."""
    lengths = split.column("longest")[split.used]
    marks = np.percentile(lengths, [0, 50, 95, 100], method="nearest").tolist()
    facts = _counts(split)
    if task == Task.LABELLED:
        facts |= {"good": findings.good_rows(split), "bad": len(split) - findings.good_rows(split)}
    elif task in (Task.PAIRS, Task.SCORED_PAIRS):
        facts["chosen_longer"] = findings.chosen_longer(split)
    return facts | {
        "lengths": dict(zip(("min", "median", "p95", "max"), marks, strict=True)),
        "histogram": _histogram(lengths),
        "lost_tokens": int(split.column("lost").sum()),
        "length_for_99_percent": findings.length_to_keep(split, 0.99),
        "duplicates": len(findings.duplicates(split)),
        "conflicting": len(findings.conflicts(split)),
        "sources": [_source(part) for part in split.by_source()],
    }


def _source(part: Split) -> dict[str, Any]:
    origin = part.shares[0].origin
    weight = origin.source.weight if part.name == "train" else 1
    return {
        "key": origin.key,
        "name": origin.name,
        "files": len(origin.found.files),
        "split": origin.found.split,
        "shapes": origin.store.summary.shapes,
        "weight": weight,
        "per_epoch": visits(len(part), weight),
        "cached": origin.cached,
    } | _counts(part)


def _histogram(lengths: Any) -> list[dict[str, int]]:
    """Lengths have a long tail, so each bin is a constant factor wider than the last."""
    edges = np.unique(np.geomspace(lengths.min(), lengths.max() + 1, _BINS + 1).round().astype(int)).tolist()
    counts = np.histogram(lengths, edges)[0].tolist()
    return [{"from": a, "to": b - 1, "rows": n} for a, b, n in zip(edges, edges[1:], counts, strict=False)]
