"""Defines `ftcli init`: its arguments, and the questions that it asks on a terminal."""

import shlex
import sys
from pathlib import Path
from typing import Annotated

import typer

from ftcli import api
from ftcli.cli.common import AsJson, Debug, Overwrite, err, guarded, out, print_json
from ftcli.cli.progress import Display

_FROM = "Convert this Axolotl, LLaMA-Factory, TRL, ms-swift or Ludwig config, or this ms-swift or Unsloth script."
_TRAINERS = (
    "Choose the training method: sft, dpo, kto, reward, gkd, grpo, classify, rerank or embed. "
    "By default, init chooses from the data."
)
_COLUMNS = "Columns: give a column's name, or a template such as 'Ticket: {text}'"


def _column(meaning: str) -> object:
    return typer.Option(metavar="COLUMN", help=meaning, rich_help_panel=_COLUMNS)


def init(
    data: Annotated[
        str | None, typer.Argument(metavar="DATA", help="The training data: a file, a folder, a URL or a Hub data set.")
    ] = None,
    example: Annotated[
        str | None, typer.Option(metavar="NAME", help="Copy an example recipe that comes with ftcli, and its data.")
    ] = None,
    config: Annotated[Path | None, typer.Option("--from", metavar="FILE", help=_FROM)] = None,
    devices: Annotated[
        int | None,
        typer.Option(
            min=1,
            metavar="N",
            help="With --from: the number of devices that the config ran on, which its batch size depends on.",
        ),
    ] = None,
    from_run: Annotated[
        Path | None, typer.Option(metavar="RUN", help="Write a recipe that continues training this run's model.")
    ] = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="Write the recipe to this file.")] = None,
    trainer: Annotated[str | None, typer.Option(metavar="NAME", help=_TRAINERS)] = None,
    base_model: Annotated[
        str | None, typer.Option(metavar="MODEL", help="The model to fine-tune, as a Hub id or a folder.")
    ] = None,
    teacher: Annotated[
        str | None, typer.Option(metavar="MODEL", help="For gkd: the teacher model to distil from.")
    ] = None,
    reward: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="For grpo: a built-in reward or file.py:function. You can repeat the flag."),
    ] = None,
    system: Annotated[str | None, typer.Option(metavar="TEXT", help="Put this system message in the recipe.")] = None,
    prompt: Annotated[str | None, _column("The column with the prompt, or with the text to classify.")] = None,
    completion: Annotated[str | None, _column("The column with the answer.")] = None,
    chosen: Annotated[str | None, _column("The column with the better answer of a pair.")] = None,
    rejected: Annotated[str | None, _column("The column with the worse answer of a pair.")] = None,
    label: Annotated[
        str | None,
        _column("The column with the class (classify), the relevance (rerank, embed), or good or bad (kto)."),
    ] = None,
    query: Annotated[str | None, _column("For rerank and embed: the column with the query.")] = None,
    positive: Annotated[str | None, _column("The column with the passages that answer the query.")] = None,
    negative: Annotated[str | None, _column("The column with the passages that do not answer the query.")] = None,
    passages: Annotated[
        str | None,
        _column("The column with passages whose relevance is in --label. It replaces --positive and --negative."),
    ] = None,
    second_text: Annotated[str | None, _column("For classify: the column with the second text of a pair.")] = None,
    messages: Annotated[str | None, _column("The column with a conversation, as a list of messages.")] = None,
    images: Annotated[str | None, _column("The column with each row's image or images.")] = None,
    text: Annotated[str | None, _column("The column with raw text, which is trained with no chat template.")] = None,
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
