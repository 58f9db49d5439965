"""Defines `ftcli evaluate`: its arguments, and the tables that it prints."""

from pathlib import Path
from typing import Annotated, Any

import typer

from ftcli import api
from ftcli.cli import common
from ftcli.cli.benchmarks import print_benchmarks
from ftcli.cli.common import AsJson, Debug, Overwrite, guarded, out, print_json
from ftcli.cli.progress import display
from ftcli.cli.tables import models_table, plain_table
from ftcli.errors import InputError
from ftcli.results import Evaluation, ModelScores

_METRICS = (
    "Compute these metrics, such as macro_f1,bleu or file.py:function. "
    "By default, ftcli chooses metrics that suit the data."
)
_OF_BENCHMARKS = ("benchmark", "more_benchmarks", "shots", "chat_template")
_OF_BOTH = ("run", "against", "limit", "output", "base_model", "overwrite", "as_json", "debug")
_FEW_ROWS = 20  # with fewer, resampling them gives intervals that are much too narrow
_MAX_CLASSES = 12
_MAX_CONFUSIONS = 5
_SENT = {"prompt": "the whole prompts", "text": "only each row's text", "completion": "the prompts as plain text"}


Against = Annotated[
    list[str] | None,
    typer.Option(metavar="MODEL", help="Compare with this model instead of the base model. You can repeat the flag."),
]
Url = Annotated[str | None, common.for_a_server("Compare with the model on this OpenAI-compatible server.", "URL")]
Names = Annotated[
    list[str] | None, common.for_a_server("Ask the server for this model. You can repeat the flag.", "NAME")
]
MoreBenchmarks = Annotated[list[str] | None, typer.Argument(hidden=True, metavar="")]  # as in --benchmark a b


def _for_benchmarks(text: str, *names: str, metavar: str | None = None) -> Any:
    return typer.Option(*names, help=text, metavar=metavar, rich_help_panel="Benchmarks")


Benchmarks = Annotated[
    list[str] | None,
    _for_benchmarks(
        "Score these lm-evaluation-harness tasks instead of the evaluation data. Give task names or task YAML files.",
        metavar="NAME...",
    ),
]
Shots = Annotated[
    int | None,
    _for_benchmarks("Put this many few-shot examples before each item. By default, the task decides.", metavar="COUNT"),
]
ChatTemplate = Annotated[
    bool, _for_benchmarks("Format the benchmark's prompts with each model's chat template.", "--chat-template")
]


def evaluate(
    context: typer.Context,
    run: common.AnyModel,
    more_benchmarks: MoreBenchmarks = None,
    against: Against = None,
    data: Annotated[
        str | None, typer.Option(metavar="FILE", help="Evaluate on this file instead of the recipe's data.eval.")
    ] = None,
    limit: Annotated[
        int | None,
        typer.Option(
            min=1,
            metavar="COUNT",
            help=(
                "Score a fixed sample of this many rows. "
                "With --benchmark, score this many items from the start of each task."
            ),
        ),
    ] = None,
    metrics: Annotated[list[str] | None, typer.Option(metavar="NAMES", help=_METRICS)] = None,
    choices: common.Choices = None,
    turns: Annotated[
        str | None,
        typer.Option(
            metavar="last|all",
            help="Answer only the last assistant turn of each conversation, or all of the assistant turns.",
        ),
    ] = None,
    general: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="Also compute the loss on this general text, to measure forgetting."),
    ] = None,
    corpus: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="For embed: add this file's passages to the passages that are searched."),
    ] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Write each row's predictions to this .jsonl or .csv file.")
    ] = None,
    benchmark: Benchmarks = None,
    shots: Shots = None,
    chat_template: ChatTemplate = False,
    endpoint: Url = None,
    model: Names = None,
    api_key_variable: common.KeyVariable = None,
    send: common.Send = "auto",
    concurrency: common.Concurrency = None,
    requests_per_minute: common.RequestsPerMinute = None,
    tokens_per_minute: common.TokensPerMinute = None,
    max_new_tokens: common.MaxNewTokens = None,
    temperature: common.Temperature = None,
    top_p: common.TopP = None,
    top_k: common.TopK = None,
    base_model: common.BaseModel = None,
    overwrite: Overwrite = False,
    as_json: AsJson = False,
    debug: Debug = False,
) -> None:
    """Score a model and compare it with its base model or with other models. Scores have confidence intervals."""
    with guarded(as_json, debug), display() as observer:
        _require_one_kind(context, bool(benchmark))
        if benchmark:
            names = [*benchmark, *(more_benchmarks or ())]
            scores = api.benchmark(
                run,
                names,
                against=against,
                shots=shots,
                limit=limit,
                chat_template=chat_template,
                output=output,
                overwrite=overwrite,
                base_model=base_model,
                observer=observer,
            )
            (print_json if as_json else print_benchmarks)(scores)
            return
        result = api.evaluate(
            run,
            against=against,
            endpoint=endpoint,
            model=model,
            api_key_variable=api_key_variable,
            send=send,
            concurrency=concurrency,
            requests_per_minute=requests_per_minute,
            tokens_per_minute=tokens_per_minute,
            data=data,
            limit=limit,
            metrics=metrics or (),
            choices=choices,
            turns=turns,
            general=general,
            corpus=corpus,
            output=output,
            overwrite=overwrite,
            sampling=common.sampling(max_new_tokens, temperature, top_p, top_k),
            base_model=base_model,
            observer=observer,
        )
        if as_json:
            print_json(result)
        else:
            _print(result)


def _require_one_kind(context: typer.Context, has_benchmarks: bool) -> None:
    """Raises if a flag for rows is given with --benchmark, or a flag for benchmarks without it."""
    given = [
        option.name for option in context.command.params if context.params[option.name] not in (option.default, (), [])
    ]
    for name in given:
        flag = f"--{name}".replace("_", "-")
        if name == "more_benchmarks" and not has_benchmarks:
            raise InputError("evaluate takes one MODEL.\n  Give each of the others with --against.")
        if name in _OF_BENCHMARKS and not has_benchmarks:
            raise InputError(f"{flag} is for benchmarks.\n  Name one with --benchmark, or leave the flag out.")
        if name not in (*_OF_BENCHMARKS, *_OF_BOTH) and has_benchmarks:
            raise InputError(
                f"{flag} has no effect on a benchmark.\n  Leave it out, or run evaluate again without --benchmark."
            )


def _print(result: Evaluation) -> None:
    opening = f"Step {result['step']:,}, on" if result["step"] else "On"
    out.print(f"{opening} {result['rows']:,} rows of {result['data']}, with 95% intervals:\n")
    models = [model.copy() for model in result["models"]]
    if len(models) == 2 and not result["against"]:
        models[0]["name"] = "tuned"
    for model in models:
        if "endpoint" in model:
            model["name"] = model["endpoint"]["model"]
    out.print(models_table(models))
    _print_labels(result)
    _print_notes(result)


def _print_notes(result: Evaluation) -> None:
    """Prints how the rows were answered, and anything that limits what the scores mean."""
    total = result["generated_rows"]
    if result["choices"]:
        out.print(f"\n{total:,} prompts were answered with the likeliest of {len(result['choices']):,} labels.")
    sampling = result["sampling"]
    if sampling:
        how = f"at temperature {sampling['temperature']:g}" if sampling["temperature"] else "greedily"
        out.print(f"\n{total:,} prompts were answered {how}, in up to {sampling['max_new_tokens']} tokens.")
    if result["references"] > total:
        out.print(f"Rows with the same prompt count once, and their {result['references']:,} answers are references.")
    if "queries" in result:
        out.print(
            f"\nThey have {result['queries']:,} different queries, and {result['passages']:,} passages are ranked."
        )
    if result["rows"] < _FEW_ROWS:
        out.print("With so few rows, the intervals may be too narrow.")
    if result["trained_rows"]:
        out.print(f"{result['trained_rows']:,} of the rows were trained on, so these scores are inflated.")
    if "tool_call_turns" in result:
        out.print(f"{result['tool_call_turns']:,} of those turns should call a tool.")
    for model in result["models"]:
        if "endpoint" in model:
            _print_server(model, total, has_tokenizer="endpoint" not in result["models"][0])
    refused = result.get("refused_rows")
    if refused:
        out.print(f"The server refused {len(refused):,} more, which are left out for every model.")
    unjudged = result.get("unjudged_rows")
    if unjudged:
        out.print(f"A judge gave no verdict on {len(unjudged):,}, which are left out of its scores for every model.")
    if result["predictions"]:
        out.print(f"Each row's answers and scores are in {result['predictions']}")


def _print_server(model: ModelScores, total: int, has_tokenizer: bool) -> None:
    """Prints how a server was asked and what that took, and how like the first model it is."""
    server, tokens = model["endpoint"], model["tokens"]
    out.print(f"{model['name']} was sent {_SENT[server['sent']]}.")
    out.print(f"It took {tokens['prompt']:,} prompt tokens and {tokens['answer']:,} answer tokens.")
    if has_tokenizer:
        out.print(
            f"It counted as many tokens as the first model in {server['same_prompt_length']:,} of {total:,} prompts,"
        )
        out.print(f"and gave that model's answer to {model['same_answers']:,}.")


def _print_labels(result: Evaluation) -> None:
    """Prints the first model's weakest classes and commonest confusions."""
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
