"""The dry run's report, for people and for scripts."""

import json
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
from rich.table import Table
from rich.text import Text

from ftcli.cli.common import out, printable
from ftcli.data.example import Example, TokenSequence
from ftcli.data.splits import Split
from ftcli.data.tokens import Tokens
from ftcli.errors import InputError
from ftcli.prepare import Prepared

_SHOWN = 600  # characters of one span
_OPEN, _CLOSE = ("⟦", "⟧") if out.encoding.startswith("utf") else ("[[", "]]")


def report(prepared: Prepared, show: int) -> dict[str, Any]:
    tokens, renderer = prepared.merger.tokens, prepared.merger.renderer
    return {
        "train": _counts(prepared.train),
        "eval": _counts(prepared.eval) if prepared.eval else None,
        "steps": prepared.rate.total,
        "steps_per_epoch": prepared.order.steps_per_epoch,
        "max_sequence_length": prepared.merger.cap,
        "chat_template": renderer.template is not None,
        "stop_token": tokens.spelling(renderer.stop_id),
        "examples": [
            {"source": example.source, "sequences": [_spans(sequence, tokens) for sequence in example.sequences]}
            for example in _sample(prepared.train.examples, show)
        ],
        "warnings": prepared.warnings(),
    }


def _counts(split: Split) -> dict[str, Any]:
    sequences = [sequence for example in split.examples for sequence in example.sequences]
    lengths = [len(sequence) for sequence in sequences]
    marks = np.percentile(lengths, [0, 50, 95, 100], method="nearest").tolist()
    return {
        "read": split.read,
        "used": len(split.examples),
        "truncated": len(split.truncated),
        "dropped": {reason: len(rows) for reason, rows in split.dropped.items()},
        "tokens": sum(lengths),
        "trained_tokens": sum(sequence.targets for sequence in sequences),
        "lengths": dict(zip(("min", "median", "p95", "max"), marks, strict=True)),
    }


def _sample(examples: list[Example], count: int) -> list[Example]:
    """Spread over the file, which is often sorted by label."""
    return [examples[int(index)] for index in np.linspace(0, len(examples) - 1, min(count, len(examples)))]


def _spans(sequence: TokenSequence, tokens: Tokens) -> list[dict[str, Any]]:
    """Runs of trained and untrained text. Prefixes are decoded, since a token's text can depend on what precedes it."""
    spans, end, before = [], 0, ""
    for trained, run in groupby((sequence.weights > 0).tolist()):
        end += len(list(run))
        text = tokens.decode(sequence.ids[:end].tolist())
        spans.append({"text": text[len(before) :], "trained": trained})
        before = text
    return spans


def print_report(prepared: Prepared, show: int) -> None:
    facts = report(prepared, show)
    for example in facts["examples"]:
        out.print(printable(example["source"]), style="bold")
        for spans in example["sequences"]:
            out.print(Text.assemble(*map(_styled, spans)), end="\n\n")
    if facts["examples"]:
        out.print(f"Trained tokens are between {_OPEN} and {_CLOSE}.\n")
    table = Table("", box=None, pad_edge=False, collapse_padding=True)
    for name in ("read", "used", "truncated", "dropped", "tokens", "trained", "median", "p95", "longest"):
        table.add_column(name, justify="right")
    for split in prepared.splits:
        counts = facts[split.name]
        row = [counts["read"], counts["used"], counts["truncated"], sum(counts["dropped"].values()), counts["tokens"]]
        row += [counts["trained_tokens"], *(counts["lengths"][mark] for mark in ("median", "p95", "max"))]
        table.add_row(split.name, *(f"{value:,}" for value in row))
    out.print(table)
    steps, cap = facts["steps"], facts["max_sequence_length"]
    out.print(
        f"\nSteps: {steps:,} of {prepared.order.batch_size} records ({steps / facts['steps_per_epoch']:.3g} epochs)"
    )
    template = "yes" if facts["chat_template"] else "none"
    out.print(f"Chat template: {template}. Stop token: {facts['stop_token']}. Length limit: {cap or 'none'}.")


def _styled(span: dict[str, Any]) -> tuple[str, str]:
    text = printable(span["text"])
    if len(text) > _SHOWN:
        text = f"{text[: _SHOWN // 2]} [{len(text) - _SHOWN:,} characters not shown] {text[-_SHOWN // 2 :]}"
    return (_OPEN + text + _CLOSE, "bold green") if span["trained"] else (text, "dim")


def write_dump(prepared: Prepared, path: Path) -> None:
    try:
        if path.is_file() and path.stat().st_size:
            with path.open("rb") as old:
                start = old.read(1024)
            if not (start.startswith(b'{"source": ') and b'"sequences": [{"input_ids": ' in start):
                raise InputError(f"--dump: {path} exists and is not an earlier dump.\n  Choose another file.")
        with path.open("w", encoding="utf-8") as file:
            for example in prepared.train.examples:
                rows = [{"input_ids": s.ids.tolist(), "weights": s.weights.tolist()} for s in example.sequences]
                file.write(json.dumps({"source": example.source, "sequences": rows}) + "\n")
    except OSError as error:
        raise InputError(f"--dump: cannot write {path}: {error.strerror}.\n  Choose another file.") from error
