"""Prints the report of `ftcli preprocess` as text."""

import json
import math
from collections.abc import Iterable, Iterator
from itertools import repeat
from typing import Any

from rich.table import Table
from rich.text import Text

from ftcli.cli.common import out, printable, say
from ftcli.errors import listing
from ftcli.memory.advice import described

_SHOWN = 600  # characters of one stretch of tokens, unless one row was asked for
_BAR_WIDTH = 30
_MARKED = {  # for the trainers that train no tokens
    "reward": "The reward is read at the token",
    "classify": "The labels are for all the text up to the token",
    "rerank": "The score is for all the text up to the token",
    "embed": "A vector is pooled from the tokens",
}
_OPEN, _CLOSE, _BAR = ("⟦", "⟧", "█") if out.encoding.startswith("utf") else ("[[", "]]", "#")


def print_report(facts: dict[str, Any], whole_rows: bool) -> None:
    """Prints the dry run's facts: some rows with their trained tokens marked, and then the counts."""
    _print_examples(facts, whole_rows)
    splits = {name: facts[name] for name in ("train", "eval", "expert") if facts[name]}
    if facts["train"]["is_sample"]:
        say(out, "The train rows are streamed. These counts are of a sample, from the start of the files.\n")
    out.print(_table(splits))
    out.print()
    lines = [*_sources(splits), *_shaping(splits), *facts["notes"], ""]
    lines += [*_lengths(facts["train"]), ""]
    lines += [_length_limit(facts), *_contents(facts), *_schedule(facts), *_agent(facts)]
    for line in lines:
        say(out, line)


def _print_examples(facts: dict[str, Any], whole_rows: bool) -> None:
    for example in facts["examples"]:
        split = example["split"]
        if example["dropped"]:
            split += f", dropped: {example['dropped']}"
        out.print(f"{example['source']} ({split})", style="bold")
        for spans, title in zip(example["sequences"], _titles(example, facts), strict=False):
            if title:
                out.print(f"{title}:", style="bold")
            out.print(Text.assemble(*(_styled(span, whole_rows, facts["trainer"]) for span in spans)), end="\n\n")
    if any(span["trained"] for example in facts["examples"] for spans in example["sequences"] for span in spans):
        marked = _MARKED.get(facts["trainer"], "Trained tokens are")
        out.print(f"{marked} between {_OPEN} and {_CLOSE}.\n")


def _titles(example: dict[str, Any], facts: dict[str, Any]) -> Iterable[str]:
    """Returns a heading for each of an example's sequences. It is empty if they need none."""
    if "label" in example:
        return ["good" if example["label"] else "bad"]
    if "labels" in example:
        return [", ".join(example["labels"]) or "no label"]
    if "relevance" in example:
        return ["query" if grade is None else f"relevance {grade:g}" for grade in example["relevance"]]
    if "chosen_longer" not in facts["train"]:  # only pairs have that figure
        return repeat("")
    if "margin" in example:
        return [f"chosen, by {example['margin']:g}", "rejected"]
    return ["chosen", "rejected"]


def _styled(span: dict[str, Any], whole: bool, trainer: str) -> tuple[str, str]:
    """Returns the text and the style for a stretch of tokens with one loss weight."""
    text = printable(span["text"])
    if len(text) > _SHOWN and not whole:
        text = f"{text[: _SHOWN // 2]} [{len(text) - _SHOWN:,} characters not shown] {text[-_SHOWN // 2 :]}"
    if not span["trained"]:
        return text, "dim"
    text = _OPEN + text + _CLOSE
    if span["weight"] != 1 and trainer not in _MARKED:
        text += f"(weight {span['weight']:g})"
    return text, "bold green"


def _table(splits: dict[str, Any]) -> Table:
    table = Table(box=None, pad_edge=False)
    table.add_column("", overflow="fold")
    for name in ("read", "used", "truncated", "dropped", "tokens", "trained"):
        table.add_column(name, justify="right", no_wrap=True)
    for name, split in splits.items():
        labelled = [(name, split)]
        if len(split["sources"]) > 1:
            labelled += [(f"  {source['name']}", source) for source in split["sources"]]
        for label, counts in labelled:
            row = [counts["read"], counts["used"], counts["truncated"], sum(counts["dropped"].values())]
            row += [counts["tokens"], counts["trained_tokens"]]
            table.add_row(label, *(f"{value:,}" for value in row))
    return table


def _sources(splits: dict[str, Any]) -> Iterator[str]:
    """Yields a line for each source. A source that is in several splits is described as in the first."""
    by_key = {source["key"]: source for split in reversed(splits.values()) for source in split["sources"]}
    for source in by_key.values():
        formats = source["shapes"]
        facts = list(formats)
        if len(formats) > 1:
            facts = [f"{name} ({count:,})" for name, count in formats.items()]
        if source["files"] > 1:
            facts.append(f"{source['files']:,} files")
        if source["split"]:
            facts.append(f"split {source['split']}")
        if source["examples"] > source["used"]:
            facts.append(f"cut into {source['examples']:,} windows")
        if source["weight"] != 1:
            visits = "" if splits["train"]["is_sample"] else f", so {source['per_epoch']:,} an epoch"
            facts.append(f"weight {source['weight']:g}{visits}")
        facts += [f"{name} mapped in {count:,} rows" for name, count in source["mapped"].items()]
        if source["cached"]:
            facts.append("from the cache")
        yield f"{source['name']}: {', '.join(facts)}"


def _shaping(splits: dict[str, Any]) -> Iterator[str]:
    for name, split in splits.items():
        if split["dropped"]:
            yield f"Dropped from {name}: " + ", ".join(f"{count:,} ({why})" for why, count in split["dropped"].items())
    for kind, key in (("groups", "group_by"), ("strata", "stratify_by")):
        if splits["train"][kind]:
            yield f"Values of {key}: {splits['train'][kind]:,} in train, and {splits['eval'][kind]:,} in eval"


def _lengths(train: dict[str, Any]) -> Iterator[str]:
    yield "Length in tokens: median {median:,}, 95th percentile {p95:,}, longest {max:,}".format(**train["lengths"])
    buckets = train["histogram"]
    width = len(f"{train['lengths']['max']:,}")
    tallest = max(bucket["rows"] for bucket in buckets)
    for bucket in buckets:
        bar = _BAR * math.ceil(bucket["rows"] * _BAR_WIDTH / tallest)
        yield f"  {bucket['from']:>{width},} - {bucket['to']:>{width},}  {bar:<{_BAR_WIDTH}}  {bucket['rows']:,}"


def _agent(facts: dict[str, Any]) -> Iterator[str]:
    for tool in facts["tools"]:
        yield f"Tool: {json.dumps(tool['function'], ensure_ascii=False)}"
    tried = facts["environment"]
    if tried:
        added = f"adds {tried['observation'][:_SHOWN]!r}" if tried["observation"] else "adds nothing"
        yield f"Environment: {tried['name']}. Reset from {tried['source']}, it {added} to the prompt."
        if tried["reply"] is not None:
            yield f"To the row's own answer, it replies {tried['reply'][:_SHOWN]!r}."
        if tried["reward"] is not None:
            yield f"It rewards that rollout, which calls no tool, with {tried['reward']:.3g}."


def _length_limit(facts: dict[str, Any]) -> str:
    """Returns a sentence on what the length limit cuts off."""
    train = facts["train"]
    limit = facts["max_sequence_length"]
    lost = train["lost_tokens"]
    if not limit:
        text = "none"
    elif not lost:
        text = f"{limit:,}, which costs {'nothing' if facts['trainer'] in _MARKED else 'no answer'}"
    elif facts["trainer"] in _MARKED:
        text = f"{limit:,}, which costs {lost:,} tokens ({lost / (lost + train['tokens']):.1%})"
    else:
        text = f"{limit:,}, which costs {lost:,} trained tokens ({lost / (lost + train['trained_tokens']):.1%})"
    if train["length_for_99_percent"]:
        text += f"; {train['length_for_99_percent']:,} would keep 99% of the rows whole"
    return f"Length limit: {text}."


def _contents(facts: dict[str, Any]) -> Iterator[str]:
    """Yields lines on an epoch's tokens, and on the train rows' images, labels and rewards."""
    train = facts["train"]
    stored = facts["epoch"]["stored_tokens"]
    computed = facts["epoch"]["computed_tokens"]
    count = f"{computed:,} ({computed / stored:.0%})"
    if not facts["epoch"]["exact"]:
        count = f"about {count}"
    whole = "The sample" if train["is_sample"] else "An epoch"
    how = "With padding" if computed > stored else "With shared prefixes computed once"
    yield f"{whole} has {stored:,} tokens. {how}, {count} are computed."
    classes = facts["classes"]
    if classes:
        names = classes["labels"]
        labels = f", with {len(names):,} labels: {listing(names, 4)}" if names else ""
        yield f"The problem is {classes['problem']}{labels}."
    if train["images"]:
        share = train["image_tokens"] / train["tokens"]
        yield f"Images make {train['image_tokens']:,} of the train rows' tokens ({share:.0%})."
    if "chosen_longer" in train:
        yield f"The chosen answer is the longer in {train['chosen_longer']:.0%} of the pairs."
    if "good" in train:
        yield f"{train['good']:,} train rows are labelled good, and {train['bad']:,} bad."
    for name, mean in facts["rewards"].items():
        given = "nothing" if mean is None else f"{mean:.3g} on average"
        yield f"The reward {name} gives the rows' own answers {given}."


def _schedule(facts: dict[str, Any]) -> Iterator[str]:
    """Yields lines on the run's steps, memory and chat template."""
    steps = f"{facts['steps']:,}, with {facts['batch_size']} rows in each"
    if not facts["train"]["is_sample"]:
        epochs = f"{facts['steps'] / facts['steps_per_epoch']:.3g}"
        steps += " (1 epoch)" if epochs == "1" else f" ({epochs} epochs)"
    yield f"Steps: {steps}."
    yield described(facts["memory"]) + "."
    if facts["stop_token"]:
        yield f"Chat template: {'yes' if facts['chat_template'] else 'none'}. Stop token: {facts['stop_token']}"
