"""`ftcli generate`: its arguments, and how answers are printed."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from ftcli import api
from ftcli.cli import flags
from ftcli.cli.common import AsJson, Debug, Overwrite, err, guarded, print_json, printable, shown
from ftcli.cli.progress import display
from ftcli.results import Answer


def generate(
    run: flags.Run,
    prompt: Annotated[str | None, typer.Argument(metavar="PROMPT", help="One prompt; - reads stdin.")] = None,
    data: Annotated[str | None, typer.Option(metavar="FILE", help="Answer every row of this instead.")] = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="A .jsonl or .csv for those answers.")] = None,
    columns: flags.Columns = None,
    answer: Annotated[str | None, typer.Option(metavar="TEXT", help="For a reward model: what to score.")] = None,
    base: flags.Base = False,
    system: flags.System = None,
    max_new_tokens: flags.MaxNewTokens = None,
    temperature: flags.Temperature = None,
    top_p: flags.TopP = None,
    top_k: flags.TopK = None,
    seed: flags.Seed = 0,
    base_model: flags.BaseModel = None,
    overwrite: Overwrite = False,
    as_json: AsJson = False,
    debug: Debug = False,
) -> None:
    """Answer one prompt or a file of them, built as in training. A reward model scores."""
    with guarded(as_json, debug), display() as observer:
        answers = api.generate(
            run,
            sys.stdin.read().removesuffix("\n") if prompt == "-" else prompt,
            data=data,
            output=output,
            overwrite=overwrite,
            columns=flags.columns(columns),
            answer=answer,
            base=base,
            system=system,
            sampling=flags.sampling(max_new_tokens, temperature, top_p, top_k),
            seed=seed,
            base_model=base_model,
            each=(lambda answer: None) if output or as_json else _print_row,
            observer=observer,
        )
        if as_json:
            print_json({"answers": answers})
        elif output:
            err.print(printable(f"Wrote {len(answers):,} rows to {output}"))
        elif not data:
            print(shown(answers[0]["generated"]) if "generated" in answers[0] else f"{answers[0]['score']:.6g}")


def _print_row(answer: Answer) -> None:
    from ftcli.commands.generate.tables import flat, json_line

    print(json_line(flat(answer)), flush=True)
