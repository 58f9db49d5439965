"""Defines `ftcli init`: its arguments, and the questions that it asks on a terminal."""

import shlex
import sys
from pathlib import Path
from typing import Annotated

import typer

from ftcli import api
from ftcli.cli.common import AsJson, Debug, Overwrite, err, guarded, out, print_json
from ftcli.cli.progress import Display

_FROM = "Convert a config of Axolotl, LLaMA-Factory, TRL, ms-swift or Ludwig, or a script for ms-swift or Unsloth."
_TRAINERS = "sft, dpo, kto, reward, gkd, grpo, classify, rerank or embed."
_COLUMNS = "Columns: each a name, or a template such as 'Ticket: {text}'"


def _column(meaning: str) -> object:
    return typer.Option(metavar="COLUMN", help=meaning, rich_help_panel=_COLUMNS)


def init(
    data: Annotated[str | None, typer.Argument(metavar="DATA", help="A file, folder, URL or Hub data set.")] = None,
    example: Annotated[str | None, typer.Option(metavar="NAME", help="Copy a shipped recipe and its data.")] = None,
    config: Annotated[Path | None, typer.Option("--from", metavar="FILE", help=_FROM)] = None,
    devices: Annotated[int | None, typer.Option(min=1, metavar="N", help="With --from: how many it ran on.")] = None,
    from_run: Annotated[Path | None, typer.Option(metavar="RUN", help="Go on from this run's model.")] = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="The recipe to write.")] = None,
    trainer: Annotated[str | None, typer.Option(metavar="NAME", help=_TRAINERS)] = None,
    base_model: Annotated[str | None, typer.Option(metavar="MODEL", help="A Hub id or a folder.")] = None,
    teacher: Annotated[str | None, typer.Option(metavar="MODEL", help="For gkd.")] = None,
    reward: Annotated[list[str] | None, typer.Option(metavar="NAME", help="For grpo; may be repeated.")] = None,
    system: Annotated[str | None, typer.Option(metavar="TEXT", help="A system message.")] = None,
    prompt: Annotated[str | None, _column("What the model is asked, or is to classify.")] = None,
    completion: Annotated[str | None, _column("The answer.")] = None,
    chosen: Annotated[str | None, _column("The better answer of a pair.")] = None,
    rejected: Annotated[str | None, _column("The worse answer of a pair.")] = None,
    label: Annotated[str | None, _column("A class, a passage's relevance, or for kto good or bad.")] = None,
    query: Annotated[str | None, _column("For rerank and embed: the query.")] = None,
    positive: Annotated[str | None, _column("The passage or passages that answer it.")] = None,
    negative: Annotated[str | None, _column("The passage or passages that do not.")] = None,
    passages: Annotated[str | None, _column("In their place: passages whose relevance is in --label.")] = None,
    second_text: Annotated[str | None, _column("For classify: the second text of a pair.")] = None,
    messages: Annotated[str | None, _column("A list of messages.")] = None,
    images: Annotated[str | None, _column("A row's image or images.")] = None,
    text: Annotated[str | None, _column("Raw text.")] = None,
    overwrite: Overwrite = False,
    as_json: AsJson = False,
    debug: Debug = False,
) -> None:
    """Write a first recipe for a data file, or convert another tool's config."""
    given = {"system": system, "prompt": prompt, "completion": completion, "chosen": chosen, "rejected": rejected}
    given |= {"label": label, "messages": messages, "images": images, "text": text}
    given |= {"query": query, "positive": positive, "negative": negative}
    given |= {"passages": passages, "second_text": second_text}
    with guarded(as_json, debug):
        path = api.init(
            data,
            example=example,
            config=config,
            devices=devices,
            from_run=from_run,
            output=output,
            trainer=trainer,
            base_model=base_model,
            teacher=teacher,
            rewards=reward or (),
            columns={name: value for name, value in given.items() if value},
            overwrite=overwrite,
            ask=_Asker() if sys.stdin.isatty() and sys.stderr.isatty() else None,
            observer=Display(),
        )
        if as_json:
            print_json({"recipe": str(path)})
        else:
            from ftcli.recipe.privacy import masked_yaml

            out.print(masked_yaml(path.read_text(encoding="utf-8")))
            name = shlex.quote(str(path))
            out.print(f"Wrote {path}. Next:\n  ftcli preprocess {name}\n  ftcli train {name}")


class _Asker:
    """Asks on the terminal which column to use. It lists the columns before its first question."""

    has_listed = False

    def __call__(self, question: str, samples: dict[str, str]) -> str:
        """Asks until the answer is a column's number or name, or a template."""
        from ftcli.data.records import loose

        by_number = {str(number): name for number, name in enumerate(samples, 1)}
        if not self.has_listed:
            for number, name in by_number.items():
                line = " ".join(f"{name}: {samples[name][:200]}".split())
                err.print(f"{number:>3}  {line}", no_wrap=True, overflow="ellipsis", soft_wrap=False)
            self.has_listed = True
        choices = by_number | {loose(name): name for name in samples}
        while True:
            err.print(f"{question} ", end="")
            answer = sys.stdin.readline()
            if not answer:  # Ctrl-D
                raise KeyboardInterrupt
            if "{" in answer:
                return answer.strip()
            if loose(answer) in choices:
                return choices[loose(answer)]
            err.print("Type a number or a name from the list, or a template such as {a} {b}.")
