"""The dry run's report, for people."""

import json
from collections.abc import Iterable, Iterator
from itertools import repeat
from typing import Any

from rich.table import Table
from rich.text import Text

from ftcli.cli.common import out, printable, say
from ftcli.memory.advice import described

_SHOWN = 600  # characters of one span, unless one row was asked for
_BAR_WIDTH = 30
_OPEN, _CLOSE, _BAR = ("⟦", "⟧", "█") if out.encoding.startswith("utf") else ("[[", "]]", "#")


def print_report(facts: dict[str, Any], whole_rows: bool) -> None:
    """Prints the dry run's facts: some rows with their trained tokens marked, and then the counts."""
    for example in facts["examples"]:
        fate = f", dropped: {example['dropped']}" if example["dropped"] else ""
        out.print(f"{example['source']} ({example['split']}{fate})", style="bold")
        for spans, title in zip(example["sequences"], _titles(example, facts), strict=False):
            if title:
                out.print(f"{title}:", style="bold")
            out.print(Text.assemble(*(_styled(span, whole_rows) for span in spans)), end="\n\n")
    if any(span["trained"] for example in facts["examples"] for spans in example["sequences"] for span in spans):
        marked = "The reward is read at the token" if facts["trainer"] == "reward" else "Trained tokens are"
        out.print(f"{marked} between {_OPEN} and {_CLOSE}.\n")
    splits = {name: facts[name] for name in ("train", "eval", "expert") if facts[name]}
    if facts["train"]["is_sample"]:
        say(out, "The train rows are streamed. These counts are of a sample, from the start of the files.\n")
    out.print(_table(splits))
    out.print()
    for line in (
        *_sources(splits),
        *_shaping(splits),
        "",
        *_lengths(facts["train"]),
        "",
        *_costs(facts),
        *_agent(facts),
    ):
        say(out, line)


def _titles(example: dict[str, Any], facts: dict[str, Any]) -> Iterable[str]:
    if "label" in example:
        return ["good" if example["label"] else "bad"]
    margin = f", by {example['margin']:g}" if "margin" in example else ""
    return [f"chosen{margin}", "rejected"] if "chosen_longer" in facts["train"] else repeat("")


def _styled(span: dict[str, Any], whole: bool) -> tuple[str, str]:
    text = printable(span["text"])
    if len(text) > _SHOWN and not whole:
        text = f"{text[: _SHOWN // 2]} [{len(text) - _SHOWN:,} characters not shown] {text[-_SHOWN // 2 :]}"
    weight = "" if span["weight"] == 1 else f"(weight {span['weight']:g})"
    return (_OPEN + text + _CLOSE + weight, "bold green") if span["trained"] else (text, "dim")


def _table(splits: dict[str, Any]) -> Table:
    table = Table(box=None, pad_edge=False)
    table.add_column("", overflow="fold")
    for name in ("read", "used", "truncated", "dropped", "tokens", "trained"):
        table.add_column(name, justify="right", no_wrap=True)
    for name, split in splits.items():
        parts = [(f"  {source['name']}", source) for source in split["sources"] if len(split["sources"]) > 1]
        for label, counts in [(name, split), *parts]:
            row = [counts["read"], counts["used"], counts["truncated"], sum(counts["dropped"].values())]
            row += [counts["tokens"], counts["trained_tokens"]]
            table.add_row(label, *(f"{value:,}" for value in row))
    return table


def _sources(splits: dict[str, Any]) -> Iterator[str]:
    for source in {s["key"]: s for split in reversed(splits.values()) for s in split["sources"]}.values():
        formats = source["shapes"]
        facts = [f"{name} ({count:,})" if len(formats) > 1 else name for name, count in formats.items()]
        facts += [f"{source['files']:,} files"] * (source["files"] > 1)
        facts += [f"split {source['split']}"] * bool(source["split"])
        facts += [f"cut into {source['examples']:,} windows"] * (source["examples"] > source["used"])
        visits = "" if splits["train"]["is_sample"] else f", so {source['per_epoch']:,} an epoch"
        facts += [f"weight {source['weight']:g}{visits}"] * (source["weight"] != 1)
        facts += [f"{name} mapped in {count:,} rows" for name, count in source["mapped"].items()]
        facts += ["from the cache"] * source["cached"]
        yield f"{source['name']}: {', '.join(facts)}"


def _shaping(splits: dict[str, Any]) -> Iterator[str]:
    for name, split in splits.items():
        if split["dropped"]:
            yield f"Dropped from {name}: " + ", ".join(f"{count:,} {why}" for why, count in split["dropped"].items())
    for kind, key in (("groups", "group_by"), ("strata", "stratify_by")):
        if splits["train"][kind]:
            yield f"Values of {key}: {splits['train'][kind]:,} in train, and {splits['eval'][kind]:,} in eval"


def _lengths(train: dict[str, Any]) -> Iterator[str]:
    yield "Length in tokens: median {median:,}, 95th percentile {p95:,}, longest {max:,}".format(**train["lengths"])
    bins = train["histogram"]
    width = len(f"{train['lengths']['max']:,}")
    most = max(one["rows"] for one in bins)
    for one in bins:
        bar = _BAR * -(-one["rows"] * _BAR_WIDTH // most)
        yield f"  {one['from']:>{width},} - {one['to']:>{width},}  {bar:<{_BAR_WIDTH}}  {one['rows']:,}"


def _agent(facts: dict[str, Any]) -> Iterator[str]:
    for tool in facts["tools"]:
        yield f"Tool: {json.dumps(tool['function'], ensure_ascii=False)}"
    if tried := facts["environment"]:
        added = f"adds {tried['observation'][:_SHOWN]!r}" if tried["observation"] else "adds nothing"
        yield f"Environment: {tried['name']}. Reset from {tried['source']}, it {added} to the prompt."
        if tried["reply"] is not None:
            yield f"To the row's own answer, it replies {tried['reply'][:_SHOWN]!r}."
        if tried["reward"] is not None:
            yield f"It rewards that rollout, which calls no tool, with {tried['reward']:.3g}."


def _costs(facts: dict[str, Any]) -> Iterator[str]:
    train = facts["train"]
    cap = facts["max_sequence_length"]
    epoch = facts["epoch"]
    lost = train["lost_tokens"]
    enough = train["length_for_99_percent"]
    cost = (
        f"costs {lost:,} trained tokens ({lost / (lost + train['trained_tokens']):.1%})" if lost else "costs no answer"
    )
    if lost and facts["trainer"] == "reward":
        cost = f"costs {lost:,} tokens ({lost / (lost + train['tokens']):.1%})"
    keep = f"; {enough:,} would keep 99% of the rows whole" if enough else ""
    yield (f"Length limit: {cap:,}, which {cost}" if cap else "Length limit: none") + f"{keep}."
    stored = epoch["stored_tokens"]
    computed = epoch["computed_tokens"]
    count = f"{'' if epoch['exact'] else 'about '}{computed:,} ({computed / stored:.0%})"
    whole = "The sample" if train["is_sample"] else "An epoch"
    yield f"{whole} has {stored:,} tokens. With shared prefixes computed once, {count} are computed."
    if train["images"]:
        share = train["image_tokens"] / train["tokens"]
        yield f"Images make {train['image_tokens']:,} of the train rows' tokens ({share:.0%})."
    if "chosen_longer" in train:
        yield f"The chosen answer is the longer in {train['chosen_longer']:.0%} of the pairs."
    if "good" in train:
        yield f"{train['good']:,} rows are labelled good, and {train['bad']:,} bad."
    for name, mean in facts["rewards"].items():
        given = "nothing" if mean is None else f"{mean:.3g} on average"
        yield f"The reward {name} gives the rows' own answers {given}."
    steps = facts["steps"]
    epochs = f"{facts['steps'] / facts['steps_per_epoch']:.3g}"
    length = "" if train["is_sample"] else f" ({epochs} epoch{'s' * (epochs != '1')})"
    yield f"Steps: {steps:,} of {facts['batch_size']} records{length}."
    yield described(facts["memory"]) + "."
    yield f"Chat template: {'yes' if facts['chat_template'] else 'none'}. Stop token: {facts['stop_token']}"
