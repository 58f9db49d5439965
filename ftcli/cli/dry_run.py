"""The dry run's facts, as one JSON document, and its dump of tokens."""

import json
import re
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from ftcli.data import findings
from ftcli.data.example import Example, TokenSequence
from ftcli.data.order import visits
from ftcli.data.packing import Packer
from ftcli.data.splits import Split
from ftcli.data.tokens import Tokens
from ftcli.errors import InputError, listing
from ftcli.prepare import Prepared
from ftcli.recipe.data import Format, Task
from ftcli.recipe.sampling import Grpo
from ftcli.rewards.judge import Judge
from ftcli.rewards.trial import try_rewards

_BINS = 8


def report(prepared: Prepared, show: str, budget: int) -> dict[str, Any]:
    tokens, renderer, train = prepared.merger.tokens, prepared.merger.renderer, prepared.train
    stored, computed, exact = findings.epoch_tokens(train, prepared.order, Packer("tree", budget))
    held_out, task = prepared.eval, prepared.recipe.trainer.task
    rewards, doubts = _rewards(prepared)
    return {
        "trainer": prepared.recipe.trainer.type,
        "train": _split(train, task),
        "expert": None if prepared.expert is None else _split(prepared.expert, Task.ANSWERS),
        "eval": None
        if held_out is None
        else _split(held_out, task) | {"also_trained": len(findings.shared(held_out, train))},
        "steps": prepared.rate.total,
        "steps_per_epoch": prepared.steps_per_epoch,
        "batch_size": prepared.order.batch_size,
        "epoch": {"stored_tokens": stored, "computed_tokens": computed, "exact": exact},
        "max_sequence_length": prepared.merger.cap,
        "chat_template": renderer.template is not None and prepared.has_chats,
        "stop_token": tokens.spelling(prepared.stop_ids[0]),
        "examples": [_example(split, row, tokens, task) for split, row in _chosen(prepared, show)],
        "rewards": rewards,
        "warnings": [*prepared.warnings(), *doubts],
    }


def _rewards(prepared: Prepared) -> tuple[dict[str, float | None], list[str]]:
    if not isinstance(options := prepared.recipe.trainer, Grpo):
        return {}, []
    with Judge(options, prepared.rate.total, prepared.steps_per_epoch) as judge:
        return try_rewards(judge, prepared.train, prepared.merger.tokens)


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


def _split(split: Split, task: Task) -> dict[str, Any]:
    lengths = split.column("longest")[split.used]
    marks = np.percentile(lengths, [0, 50, 95, 100], method="nearest").tolist()
    judgements: dict[str, Any] = {}
    if task == Task.LABELLED:
        judgements = {"good": findings.good_rows(split), "bad": len(split) - findings.good_rows(split)}
    elif task in (Task.PAIRS, Task.SCORED_PAIRS):
        judgements = {"chosen_longer": findings.chosen_longer(split)}
    return (
        _counts(split)
        | judgements
        | {
            "lengths": dict(zip(("min", "median", "p95", "max"), marks, strict=True)),
            "histogram": _histogram(lengths),
            "lost_tokens": int(split.column("lost").sum()),
            "length_for_99_percent": findings.length_to_keep(split, 0.99),
            "duplicates": len(findings.duplicates(split)),
            "conflicting": len(findings.conflicts(split)),
            "sources": [_source(part) for part in split.by_source()],
        }
    )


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


def _chosen(prepared: Prepared, show: str) -> list[tuple[Split, int]]:
    """A count is spread over the data, which is often sorted by label. `file:line` is the record that has the line."""
    if show.isdecimal():
        used = np.flatnonzero(prepared.train.used)
        return [(prepared.train, used[int(i)]) for i in np.linspace(0, len(used) - 1, min(int(show), len(used)))]
    name, _, line = show.replace("\\", "/").rpartition(":")
    names = {known for origin in prepared.origins.values() for known in origin.store.names}
    meant = [n for n in names if n == name] or [
        n for n in names if f"/{n}".endswith(f"/{name}") or name.endswith(f"/{n}")
    ]
    if len(meant) != 1:
        raise InputError(f"--show: {name} is not one of the data's files.\n  They are {listing(sorted(names))}.")
    found = []
    for part in (part for split in prepared.splits for part in split.by_source()):
        store = part.shares[0].origin.store
        if meant[0] in store.names:
            file = store.names.index(meant[0])
            lines = store.rows["line"][store.rows["file"] == file]
            one_line_each = part.shares[0].origin.found.files[file].format not in (Format.TEXT, Format.JSON)
            beyond = one_line_each and int(line) > lines.max(initial=0)
            start = 0 if beyond else lines[lines <= int(line)].max(initial=0)
            rows = np.flatnonzero((part.column("file") == file) & (part.column("line") == start))
            found += [(part, int(row)) for row in rows]
    if not found:
        raise InputError(f"--show: {meant[0]} has no row at line {line}.\n  Give a line that a row starts on.")
    return found


def check_show(show: str) -> None:
    if not re.fullmatch(r"(.+:)?[0-9]{1,18}", show):
        raise InputError(f"--show: {show} is neither a count nor a place.\n  Write 5, or tickets.csv:37.")


def _rating(example: Example, task: Task) -> dict[str, Any]:
    rating = example.sequences[0].columns["rating"] if example.sequences else None
    if task == Task.LABELLED and rating is not None:
        return {"label": bool(rating)}
    return {"margin": rating} if rating else {}


def _example(split: Split, row: int, tokens: Tokens, task: Task) -> dict[str, Any]:
    return _rating(split.example(row), task) | {
        "source": split.place(row),
        "split": split.name,
        "dropped": None
        if split.used[row]
        else next(why for why, rows in split.phrases("dropped").items() if rows[row]),
        "sequences": [_spans(sequence, tokens) for sequence in split.example(row).sequences],
    }


def _spans(sequence: TokenSequence, tokens: Tokens) -> list[dict[str, Any]]:
    """Runs of text with one weight. Prefixes are decoded, since a token's text can depend on what precedes it."""
    spans, end, before = [], 0, ""
    for weight, run in groupby(sequence.weights.tolist()):
        end += len(list(run))
        text = tokens.decode(sequence.ids[:end].tolist())
        spans.append({"text": text[len(before) :], "trained": weight > 0, "weight": round(weight, 6)})
        before = text
    return spans


def write_dump(train: Split, task: Task, path: Path) -> None:
    """A line per record, so a document's windows share one."""
    try:
        if path.is_file() and path.stat().st_size:
            with path.open("rb") as old:
                start = old.read(1024)
            if not (start.startswith(b'{"source": ') and b'"sequences": [{"input_ids": ' in start):
                raise InputError(f"--dump: {path} exists and is not an earlier dump.\n  Choose another file.")
        record_of = np.cumsum(train.begins)
        with path.open("w", encoding="utf-8") as file:
            for _, rows in groupby(np.flatnonzero(train.used), record_of.__getitem__):
                examples = [train.example(int(row)) for row in rows]
                sequences = [sequence for example in examples for sequence in example.sequences]
                listed = [{"input_ids": s.ids.tolist(), "weights": s.weights.tolist()} for s in sequences]
                file.write(
                    json.dumps({"source": examples[0].source, "sequences": listed} | _rating(examples[0], task)) + "\n"
                )
    except OSError as error:
        raise InputError(f"--dump: cannot write {path}: {error.strerror}.\n  Choose another file.") from error
