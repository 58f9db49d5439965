"""Defines `ftcli evaluate`: its arguments, and the tables that it prints."""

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
_MAX_CLASSES = 12
_MAX_CONFUSIONS = 5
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
    if "endpoint" in result:
        names = ("server", "run")
    elif result["against"]:
        names = (result["against"], str(run))
    else:
        names = ("base", "tuned")
    table = plain_table("", *names, "change")
    for name, sides in result["metrics"].items():
        change = interval_cell(sides["change"], "+")
        table.add_row(name, interval_cell(sides["base"]), interval_cell(sides["tuned"]), change)
    out.print(table)
    _print_labels(result)
    _print_notes(result)


def _print_notes(result: Evaluation) -> None:
    """Prints how the rows were answered, and anything that limits what the scores mean."""
    total = result["generated_rows"]
    if result["choices"]:
        out.print(f"\n{total:,} were answered with the likeliest of {len(result['choices']):,} labels.")
    sampling = result["sampling"]
    if sampling:
        how = f"at temperature {sampling['temperature']:g}" if sampling["temperature"] else "greedily"
        out.print(f"\n{total:,} were answered {how}, in up to {sampling['max_new_tokens']} tokens.")
    if result["references"] > total:
        out.print(f"Rows with the same prompt count once, and their {result['references']:,} answers are references.")
    if result["trained_rows"]:
        out.print(f"{result['trained_rows']:,} of the rows were trained on, so these scores are flattered.")
    if "tool_call_turns" in result:
        out.print(f"{result['tool_call_turns']:,} of those turns should call a tool.")
    server = result.get("endpoint")
    if server:
        out.print(f"{result['against']} was sent {_SENT[server['sent']]}.")
        out.print(f"It counted as many tokens as the run in {server['same_prompt_length']:,} of {total:,} prompts,")
        out.print(f"and gave the run's own answer to {result['same_answers']:,}.")
    refused = result.get("refused_rows")
    if refused:
        out.print(f"The server refused {len(refused):,} more, which are left out for both models.")
    unjudged = result.get("unjudged_rows")
    if unjudged:
        out.print(f"A judge gave no verdict on {len(unjudged):,}, which are left out of its scores for both models.")
    if result["predictions"]:
        out.print(f"Each row is in {result['predictions']}")


def _print_labels(result: Evaluation) -> None:
    """Prints the tuned model's weakest classes and commonest confusions."""
    classes = sorted(result.get("classes", ()), key=lambda figures: (figures["f1"], -figures["rows"]))
    if classes:
        title = f"weakest of {len(classes)} labels" if len(classes) > _MAX_CLASSES else "label"
        table = plain_table(title, "rows", "precision", "recall", "F1")
        for figures in classes[:_MAX_CLASSES]:
            scores = (f"{value:.3f}" for value in (figures["precision"], figures["recall"], figures["f1"]))
            table.add_row(figures["label"], f"{figures['rows']:,}", *scores)
        out.print("", table)
    confusions = result.get("confusions")
    if confusions:
        table = plain_table("right label", "answered as", "rows")
        for pair in confusions[:_MAX_CONFUSIONS]:
            table.add_row(pair["reference"], pair["answer"] or "(no label)", f"{pair['rows']:,}")
        out.print("", table)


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
