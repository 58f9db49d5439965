"""What is worth knowing about the data before a run, as counts and warnings. The dry run and training give the same."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ftcli.data.cache.blocks import BAD_ROW, ON_PURPOSE
from ftcli.data.cache.overlap import Mask
from ftcli.data.cache.splits import CAP, Split
from ftcli.data.dataset import visits
from ftcli.data.encode.merging import EVEN_SHORTENED
from ftcli.data.formats.detect import PAIR_TASKS
from ftcli.data.formats.images import IMAGE_COLUMNS
from ftcli.data.records import loose
from ftcli.errors import listing
from ftcli.recipe.data import Task

_CONFLICT = ("give another answer to an earlier row's prompt", "judge an earlier row's answers differently")
_BINS = 8
_MANY = 0.05  # of the rows; a length limit that drops this share is worth changing


def duplicates(split: Split) -> Mask:
    """Returns the rows that have the same tokens as an earlier row."""
    return split.repeats("digest", split.used)


def conflicts(split: Split) -> Mask:
    """Returns the rows with an earlier row's prompt and a new answer, or with its answers and another judgement."""
    return split.repeats("subject", split.used & ~duplicates(split))


def _with_originals(split: Split, rows: Mask, name: str) -> str:
    """Lists the places of the first two of these rows, each with the first row that has its value in a column."""
    values = split.column(name)
    pairs = []
    for row in np.flatnonzero(rows)[:2]:
        original = np.flatnonzero(split.used & ~duplicates(split) & (values == values[row]))[0]
        pairs.append(f"{split.place(row)} and {split.place(original)}")
    return "; ".join(pairs)


def chosen_longer(split: Split) -> float:
    """The share of pairs whose chosen answer is the longer."""
    return float((split.column("lead")[split.used] > 0).mean())


def good_rows(split: Split) -> int:
    """How many rows are labelled good."""
    return int(split.column("rating")[split.used].sum())


def length_to_keep(split: Split, share: float) -> int | None:
    """The least cap that leaves this share of the rows whole."""
    lengths = split.column("length")
    return int(np.quantile(lengths[lengths > 0], share, method="inverted_cdf")) if lengths.any() else None


def warnings(train: Split, evaluation: Split | None, task: Task) -> Iterator[str]:
    """Every warning about the data, each as one line."""
    splits = [train] if evaluation is None else [train, evaluation]
    for origin in {share.origin.key: share.origin for split in splits for share in split.shares}.values():
        summary = origin.store.summary
        yield from origin.found.warnings + summary.warnings
        if origin.source.images and not origin.store.rows["images"].any():
            yield f"No row of {origin.name} has an image in a column {origin.source.images}"
        if summary.unused:
            formats = listing(list(summary.shapes))
            fix = ". To use images, set data.images" * any(loose(name) in IMAGE_COLUMNS for name in summary.unused)
            yield f"{origin.name} is read as {formats}, which leaves out the columns {listing(summary.unused)}{fix}"
    for split in splits:
        yield from losses(split)
        for rows, name, what in (
            (duplicates(split), "digest", "repeat an earlier row"),
            (conflicts(split), "subject", _CONFLICT[task in (*PAIR_TASKS, Task.LABELLED)]),
        ):
            if rows.any():
                yield f"{rows.sum():,} {split.name} rows {what} ({_with_originals(split, rows, name)})"
    if task in PAIR_TASKS and len(train) >= 20 and (longer := chosen_longer(train)) >= 0.75:
        yield f"The chosen answer is the longer in {longer:.0%} of the pairs, so the model may learn length alone"
    if evaluation is not None and (rows := evaluation.overlap(train)).any():
        count = f"{rows.sum():,} of {len(evaluation):,} eval rows"
        yield f"{count} have a prompt that is also trained ({evaluation.places(rows)})"


def losses(split: Split) -> Iterator[str]:
    """A warning for each way in which rows were cut, dropped or only partly trained."""
    return iter(losses_by_kind(split).values())


def losses_by_kind(split: Split) -> dict[str, str]:
    """The same, by the words that say what happened to them."""
    found = {}
    lost = {"truncated to the length limit": split.column("truncated")} | split.phrases("warning")
    lost |= {f"dropped: {why}": rows for why, rows in split.phrases("dropped").items() if why not in ON_PURPOSE}
    for what, rows in lost.items():
        if rows.any():
            detail = split.places(rows)
            if what.endswith(BAD_ROW):
                detail = "; ".join(
                    cause for share in split.shares for cause, _ in share.origin.store.summary.faults[:3]
                )
            count = f"{split.records(rows):,} of {split.read:,} {split.name} rows"
            found[what] = f"{count} {what} ({detail}){_remedy(split, rows)}"
    return found


def _remedy(split: Split, rows: Mask) -> str:
    """What would keep these rows, if they are many and it is the length limit that drops them."""
    lengths = split.column("length")
    if (rows & split.used).any() or not lengths[rows].all() or rows.sum() < _MANY * np.count_nonzero(lengths):
        return ""
    is_shortened = rows[split.phrases("dropped").get(EVEN_SHORTENED, slice(0))].any()
    shorten = "" if is_shortened else "set preprocessing.overflow to truncate_prompt, or "
    return f". To keep them, {shorten}raise {CAP} to {int(lengths[rows].max()):,}"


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
    """The counts of both splits, and how many evaluation rows are also trained on."""
    facts = {"train": split_facts(train, task)}
    if evaluation is not None:
        facts["eval"] = split_facts(evaluation, task) | {"also_trained": int(evaluation.overlap(train).sum())}
    return facts


def split_facts(split: Split, task: Task) -> dict[str, Any]:
    """A split's rows, tokens and lengths."""
    lengths = split.column("longest")[split.used]
    marks = np.percentile(lengths, [0, 50, 95, 100], method="nearest").tolist()
    facts = _counts(split)
    if task == Task.LABELLED:
        facts |= {"good": good_rows(split), "bad": len(split) - good_rows(split)}
    elif task in PAIR_TASKS:
        facts["chosen_longer"] = chosen_longer(split)
    return facts | {
        "is_sample": split.is_sample,
        "lengths": dict(zip(("min", "median", "p95", "max"), marks, strict=True)),
        "histogram": _histogram(lengths),
        "long_answer": long_answer(split),
        "groups": _distinct(split, "group"),
        "strata": _distinct(split, "stratum"),
        "lost_tokens": int(split.column("lost").sum()),
        "length_for_99_percent": length_to_keep(split, 0.99),
        "duplicates": int(duplicates(split).sum()),
        "conflicting": int(conflicts(split).sum()),
        "sources": [_source(part) for part in split.by_source()],
    }


def long_answer(split: Split) -> int:
    """The trained tokens that 95% of the rows are within."""
    return int(np.percentile(split.column("trained")[split.used], 95, method="higher"))


def _distinct(split: Split, name: str) -> int:
    hashes = split.column(name)[split.used]
    return len(np.unique(hashes[hashes > 0]))


def _source(part: Split) -> dict[str, Any]:
    origin = part.shares[0].origin
    weight = origin.source.weight if part.name == "train" else 1
    return {
        "key": origin.key,
        "name": origin.name,
        "files": len(origin.found.files),
        "split": origin.found.split,
        "shapes": origin.store.summary.shapes,
        "mapped": origin.store.summary.mapped,
        "weight": weight,
        "per_epoch": visits(len(part), weight),
        "cached": origin.cached,
    } | _counts(part)


def _histogram(lengths: Any) -> list[dict[str, int]]:
    """Lengths have a long tail, so each bin is a constant factor wider than the last."""
    edges = np.unique(np.geomspace(lengths.min(), lengths.max() + 1, _BINS + 1).round().astype(int)).tolist()
    counts = np.histogram(lengths, edges)[0].tolist()
    return [{"from": a, "to": b - 1, "rows": n} for a, b, n in zip(edges, edges[1:], counts, strict=False)]
