"""Prints the result of `ftcli evaluate --benchmark`."""

from collections.abc import Iterator

from rich.text import Text

from ftcli.cli.common import out
from ftcli.cli.tables import interval_cell, plain_table
from ftcli.commands.benchmarks.types import Benchmarked, BenchmarkScores, Estimate

_MAX_MEMBERS = 12  # that are shown under a group which has scores of its own
_NAME_WIDTH = 20  # what three columns of intervals leave of 80


def print_benchmarks(result: Benchmarked) -> None:
    """Prints a table with each benchmark's metrics for every model, and then what limits their meaning."""
    how = "with" if result["chat_template"] else "without"
    out.print(f"lm-evaluation-harness {result['harness_version']}, {how} the chat template, with 95% intervals:\n")
    subject, *others = result["models"]
    changes = ["change"] if len(others) == 1 else [f"{subject} - {other}" for other in others]
    table = plain_table("", *others, subject, *changes)
    benchmarks = result["benchmarks"]
    members = {member for scores in benchmarks.values() for member in scores["members"]}
    roots = [name for name in benchmarks if name not in members]
    shown = [entry for root in roots for entry in _with_members(benchmarks, [root])]
    for *groups, name in shown:
        indent = "  " * len(groups)
        title = name.removeprefix(f"{groups[-1]}_") if groups else name
        table.add_row(Text(indent + title, "bold"), Text(_size(benchmarks[name]), "dim"))
        for metric, scores in benchmarks[name]["metrics"].items():
            cells = [_cell(scores["values"].get(model)) for model in (*others, subject)]
            cells += [_cell(scores["changes"].get(other), "+") for other in others]
            label = f"{indent}  {metric}"
            if len(label) > _NAME_WIDTH:
                label = label.replace("/", f"/\n{indent}  ")
            table.add_row(Text(label), *cells)
    out.print(table)
    notes = list(_notes(result, roots))
    if len(shown) < len(benchmarks):
        notes.append(f"{len(benchmarks) - len(shown):,} more members of these groups are in the JSON.")
    if notes:
        out.print("\n" + "\n".join(notes))


def _with_members(benchmarks: dict[str, BenchmarkScores], path: list[str]) -> Iterator[list[str]]:
    """Yields the path to a benchmark, through its groups, and then the paths to those of its members that are shown."""
    yield path
    scores = benchmarks[path[-1]]
    is_brief = len(path) == 1 and len(scores["members"]) <= _MAX_MEMBERS
    if is_brief or not scores["metrics"]:
        for member in scores["members"]:
            yield from _with_members(benchmarks, [*path, member])


def _size(scores: BenchmarkScores) -> str:
    items = f"{scores['items']:,} items"
    return items if scores["shots"] is None else f"{items}, {scores['shots']}-shot"


def _cell(estimate: Estimate | None, sign: str = "") -> Text:
    if estimate is None:
        return Text("-")
    if estimate["low"] is None or estimate["high"] is None:
        return Text(f"{estimate['value']:{sign}.4g}")
    return interval_cell({"value": estimate["value"], "low": estimate["low"], "high": estimate["high"]}, sign)


def _notes(result: Benchmarked, roots: list[str]) -> Iterator[str]:
    """Yields a sentence for each thing that limits what the scores mean."""
    benchmarks = result["benchmarks"]
    if any(scores["items"] < scores["all_items"] for scores in benchmarks.values()):
        yield f"Each task was scored on its first {result['limit']:,} items, which are not a random sample."
    for name in roots:
        scores = benchmarks[name]
        items = f"the {scores['items']:,} items of {name}"
        for model, count in scores["trained_items"].items():
            if count:
                yield f"The training data of {model} has {count:,} of {items}, so its scores are inflated."
        if scores["unchecked_items"]:
            yield f"Too short to be looked for in the training data: {scores['unchecked_items']:,} of {items}."
    for model, count in benchmarks[roots[0]]["trained_items"].items():
        if count is None:
            yield f"The training data of {model} could not be read, so it was not checked for these items."
    metrics = [entry for scores in benchmarks.values() for entry in scores["metrics"].items()]
    falling = dict.fromkeys(name for name, scores in metrics if scores["higher_is_better"] is False)
    if falling:
        yield f"Lower is better for {', '.join(falling)}."
    if result.get("predictions"):
        yield f"Each item is in {result['predictions']}"
