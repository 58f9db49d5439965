"""Prints metrics with their confidence intervals, in tables that fit 80 columns."""

from collections.abc import Mapping, Sequence

from rich.table import Column, Table
from rich.text import Text

from ftcli.results import Interval, ModelScores


def models_table(models: Sequence[ModelScores]) -> Table:
    """Returns a table of the models' metrics. Two models stand side by side, and more have a line each."""
    first, *others = models
    if len(others) == 1:
        (other,) = others
        table = plain_table("", other["name"], first["name"], "change")
        for name, value in first["metrics"].items():
            if name in other["lead"]:
                change = interval_cell(other["lead"][name], "+")
                table.add_row(name, interval_cell(other["metrics"][name]), interval_cell(value), change)
            else:
                table.add_row(name, "not comparable", interval_cell(value))
        return table
    table = plain_table("", "value", "the first's lead") if others else plain_table("", first["name"])
    for name in dict.fromkeys(name for model in models for name in model["metrics"]):
        if not others:
            table.add_row(name, interval_cell(first["metrics"][name]))
            continue
        table.add_row(name)
        for model in models:
            if name in model["metrics"]:
                leads: Mapping[str, Interval] = model.get("lead", {})
                cell = interval_cell(leads[name], "+") if name in leads else ""
                table.add_row(f"  {model['name']}", interval_cell(model["metrics"][name]), cell)
    return table


def plain_table(*names: str) -> Table:
    """Returns an empty table with these column names, no lines, and little space between its columns."""
    columns = [Column(name, overflow="fold") for name in names]
    return Table(*columns, box=None, pad_edge=False, padding=(0, 1, 0, 0))


def interval_cell(interval: Interval, sign: str = "") -> Text:
    """Returns a table cell with a value and its confidence interval. A `sign` of + shows the value's sign."""
    bounds = (interval["low"], interval["high"])
    spec = _number_format(max(map(abs, bounds)))
    texts = []
    for bound in bounds:
        text = format(bound, spec)
        if spec == ".3f" and abs(bound) < 0.9995:
            text = text.replace("0.", ".", 1)
        texts.append(text)
    return Text.assemble(f"{interval['value']:{sign}{spec}}", (f" ({', '.join(texts)})", "dim"))


def _number_format(size: float) -> str:
    """Returns a format with fewer decimals for larger numbers, so that a row fits 80 columns."""
    for limit, spec in ((1.0005, ".3f"), (9.995, ".2f"), (99.95, ".1f"), (1e5, ".0f")):
        if size < limit:
            return spec
    return ".2g"
