"""`ftcli evaluate`: its arguments, and the table that it prints."""

from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from rich.table import Column, Table
from rich.text import Text

from ftcli import api
from ftcli.cli import common
from ftcli.cli.common import AsJson, Debug, Overwrite, guarded, out, print_json
from ftcli.cli.progress import display
from ftcli.results import Evaluation, Interval

_METRICS = "Such as macro_f1,bleu or file.py:function. By default, those that suit the data."
_MOST_CLASSES = 12
_MOST_CONFUSIONS = 5
_SENT = {"prompt": "the whole prompts", "text": "only each row's text", "completion": "the prompts as plain text"}


def _for_a_server(text: str, metavar: str | None = None) -> Any:
    return typer.Option(help=text, metavar=metavar, rich_help_panel="A server")


Url = Annotated[str | None, _for_a_server("Compare with this OpenAI-compatible server, not the base.", "URL")]
Name = Annotated[str | None, _for_a_server("Which of its models; by default its only one.", "NAME")]
KeyVariable = Annotated[str | None, _for_a_server("The environment variable that holds its key.", "NAME")]
Send = Annotated[
    Literal["auto", "prompt", "text", "completion"],
    _for_a_server("Whole prompts, only the text for a baked prompt, or no chat at all. auto tries each."),
]
Concurrency = Annotated[int | None, _for_a_server("Requests at a time; 8 by default.", "COUNT")]


def evaluate(
    run: common.Run,
    against: Annotated[Path | None, typer.Option(metavar="RUN", help="Compare with this run, not the base.")] = None,
    data: Annotated[str | None, typer.Option(metavar="FILE", help="Rows to use, in place of data.eval.")] = None,
    limit: Annotated[int | None, typer.Option(min=1, metavar="COUNT", help="Score a fixed sample of them.")] = None,
    metrics: Annotated[list[str] | None, typer.Option(metavar="NAMES", help=_METRICS)] = None,
    choices: common.Choices = None,
    turns: Annotated[str | None, typer.Option(metavar="last|all", help="Which of a chat's turns to answer.")] = None,
    general: Annotated[str | None, typer.Option(metavar="FILE", help="General text, to measure forgetting on.")] = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="A .jsonl or .csv for the predictions.")] = None,
    endpoint: Url = None,
    model: Name = None,
    api_key_variable: KeyVariable = None,
    send: Send = "auto",
    concurrency: Concurrency = None,
    max_new_tokens: common.MaxNewTokens = None,
    temperature: common.Temperature = None,
    top_p: common.TopP = None,
    top_k: common.TopK = None,
    base_model: common.BaseModel = None,
    overwrite: Overwrite = False,
    as_json: AsJson = False,
    debug: Debug = False,
) -> None:
    """Compare the tuned model with its base, another run or a server, with confidence intervals."""
    with guarded(as_json, debug), display() as observer:
        result = api.evaluate(
            run,
            against=against,
            endpoint=endpoint,
            model=model,
            api_key_variable=api_key_variable,
            send=send,
            concurrency=concurrency,
            data=data,
            limit=limit,
            metrics=metrics or (),
            choices=choices,
            turns=turns,
            general=general,
            output=output,
            overwrite=overwrite,
            sampling=common.sampling(max_new_tokens, temperature, top_p, top_k),
            base_model=base_model,
            observer=observer,
        )
        if as_json:
            print_json(result)
        else:
            _print(result, run)


def _print(result: Evaluation, run: Path) -> None:
    out.print(f"Step {result['step']:,}, on {result['rows']:,} rows of {result['data']}, with 95% intervals:\n")
    names = (result["against"], str(run)) if result["against"] else ("base", "tuned")
    table = plain_table("", *(("server", "run") if "endpoint" in result else names), "change")
    for name, sides in result["metrics"].items():
        cells = interval_cell(sides["base"]), interval_cell(sides["tuned"]), interval_cell(sides["change"], "+")
        table.add_row(name, *cells)
    out.print(table)
    _print_labels(result)
    if choices := result["choices"]:
        out.print(f"\n{result['generated_rows']:,} were answered with the likeliest of {len(choices):,} labels.")
    if sampling := result["sampling"]:
        how = f"at temperature {sampling['temperature']:g}" if sampling["temperature"] else "greedily"
        out.print(f"\n{result['generated_rows']:,} were answered {how}, in up to {sampling['max_new_tokens']} tokens.")
    if result["references"] > result["generated_rows"]:
        out.print(f"Rows with the same prompt count once, and their {result['references']:,} answers are references.")
    if result["trained_rows"]:
        out.print(f"{result['trained_rows']:,} of the rows were trained on, so these scores are flattered.")
    if "tool_call_turns" in result:
        out.print(f"{result['tool_call_turns']:,} of those turns should call a tool.")
    if server := result.get("endpoint"):
        total = result["generated_rows"]
        out.print(f"{result['against']} was sent {_SENT[server['sent']]}.")
        out.print(f"It counted as many tokens as the run in {server['same_prompt_length']:,} of {total:,} prompts,")
        out.print(f"and gave the run's own answer to {result['same_answers']:,}.")
    if refused := result.get("refused_rows"):
        out.print(f"The server refused {len(refused):,} more, which are left out for both models.")
    if unjudged := result.get("unjudged_rows"):
        out.print(f"A judge gave no verdict on {len(unjudged):,}, which are left out of its scores for both models.")
    if result["predictions"]:
        out.print(f"Each row is in {result['predictions']}")


def _print_labels(result: Evaluation) -> None:
    """The tuned model's weakest classes and commonest confusions."""
    if classes := sorted(result.get("classes", ()), key=lambda one: (one["f1"], -one["rows"])):
        title = f"weakest of {len(classes)} labels" if len(classes) > _MOST_CLASSES else "label"
        table = plain_table(title, "rows", "precision", "recall", "F1")
        for one in classes[:_MOST_CLASSES]:
            figures = (f"{value:.3f}" for value in (one["precision"], one["recall"], one["f1"]))
            table.add_row(one["label"], f"{one['rows']:,}", *figures)
        out.print("", table)
    if confusions := result.get("confusions"):
        table = plain_table("right label", "answered as", "rows")
        for pair in confusions[:_MOST_CONFUSIONS]:
            table.add_row(pair["reference"], pair["answer"] or "(no label)", f"{pair['rows']:,}")
        out.print("", table)


def plain_table(*names: str) -> Table:
    """With no lines, and little space between its columns."""
    columns = [Column(name, overflow="fold") for name in names]
    return Table(*columns, box=None, pad_edge=False, padding=(0, 1, 0, 0))


def interval_cell(interval: Interval, sign: str = "") -> Text:
    """A value and its interval, with fewer decimals for larger values so that a row fits 80 columns."""
    value = interval["value"]
    low = interval["low"]
    high = interval["high"]
    size = max(abs(low), abs(high))
    kind = (
        ".3f" if size < 1.0005 else ".2f" if size < 9.995 else ".1f" if size < 99.95 else ".0f" if size < 1e5 else ".2g"
    )
    ends = (f"{end:{kind}}".replace("0.", ".", abs(end) < 0.9995 and kind == ".3f") for end in (low, high))
    return Text.assemble(f"{value:{sign}{kind}}", (f" ({', '.join(ends)})", "dim"))
