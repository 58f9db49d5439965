"""`ftcli evaluate`: its arguments, and the table that it prints."""

from pathlib import Path
from typing import Annotated

import typer
from rich.table import Table
from rich.text import Text

from ftcli import api
from ftcli.cli import common
from ftcli.cli.common import AsJson, Debug, Overwrite, guarded, out, print_json, printable
from ftcli.cli.progress import display
from ftcli.results import Evaluation, Interval


def evaluate(
    run: common.Run,
    data: Annotated[str | None, typer.Option(metavar="FILE", help="Rows to use, in place of data.eval.")] = None,
    limit: Annotated[int | None, typer.Option(min=1, metavar="ROWS", help="Use a fixed sample of them.")] = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="A .jsonl or .csv for the predictions.")] = None,
    max_new_tokens: common.MaxNewTokens = None,
    temperature: common.Temperature = None,
    top_p: common.TopP = None,
    top_k: common.TopK = None,
    base_model: common.BaseModel = None,
    overwrite: Overwrite = False,
    as_json: AsJson = False,
    debug: Debug = False,
) -> None:
    """Compare the base and the tuned model, with confidence intervals."""
    with guarded(as_json, debug), display() as observer:
        sampling = common.sampling(max_new_tokens, temperature, top_p, top_k)
        result = api.evaluate(
            run,
            data=data,
            limit=limit,
            output=output,
            overwrite=overwrite,
            sampling=sampling,
            base_model=base_model,
            observer=observer,
        )
        (print_json if as_json else _print)(result)


def _print(result: Evaluation) -> None:
    out.print(
        printable(f"Step {result['step']:,}, on {result['rows']:,} rows of {result['data']}, with 95% intervals:\n")
    )
    table = Table(box=None, pad_edge=False, padding=(0, 1, 0, 0))
    for name in ("", "base", "tuned", "change"):
        table.add_column(name, overflow="fold")
    for name, sides in result["metrics"].items():
        table.add_row(Text(printable(name)), _cell(sides["base"]), _cell(sides["tuned"]), _cell(sides["change"], "+"))
    out.print(table)
    if sampling := result["sampling"]:
        how = f"at temperature {sampling['temperature']:g}" if sampling["temperature"] else "greedily"
        out.print(f"\n{result['generated_rows']:,} were answered {how}, in up to {sampling['max_new_tokens']} tokens.")
    if result["predictions"]:
        out.print(printable(f"Each row is in {result['predictions']}"))


def _cell(interval: Interval, sign: str = "") -> Text:
    """Fewer decimals for larger values, so that a row fits 80 columns."""
    value = interval["value"]
    low = interval["low"]
    high = interval["high"]
    size = max(abs(low), abs(high))
    kind = (
        ".3f" if size < 1.0005 else ".2f" if size < 9.995 else ".1f" if size < 99.95 else ".0f" if size < 1e5 else ".2g"
    )
    ends = (f"{end:{kind}}".replace("0.", ".", abs(end) < 0.9995 and kind == ".3f") for end in (low, high))
    return Text.assemble(f"{value:{sign}{kind}}", (f" ({', '.join(ends)})", "dim"))
