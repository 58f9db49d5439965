"""The arguments of the commands that use a trained run."""

from pathlib import Path
from typing import Annotated

import typer

from ftcli.errors import InputError

Run = Annotated[Path, typer.Argument(metavar="RUN", help="A run folder, or one of its checkpoints.")]
BaseModel = Annotated[Path | None, typer.Option(metavar="FOLDER", help="Where the base model is, if it has moved.")]
Base = Annotated[bool, typer.Option("--base", help="Use the model from before training.")]
System = Annotated[str | None, typer.Option(metavar="TEXT", help="A system message, in place of the recipe's.")]
Columns = Annotated[
    list[str] | None, typer.Option("--set", metavar="COLUMN=TEXT", help="A value for the recipe's templates.")
]
MaxNewTokens = Annotated[int | None, typer.Option(help="The longest answer.", rich_help_panel="Sampling")]
Temperature = Annotated[float | None, typer.Option(help="0 is greedy.", rich_help_panel="Sampling")]
TopP = Annotated[float | None, typer.Option(help="Draw from this share of the mass.", rich_help_panel="Sampling")]
TopK = Annotated[int | None, typer.Option(help="Draw from this many tokens.", rich_help_panel="Sampling")]
Seed = Annotated[int, typer.Option(help="Decides what is drawn.", rich_help_panel="Sampling")]


def sampling(*values: float | None) -> dict[str, float | None]:
    """The sampling flags' values, by their keys in trainer.sampling."""
    return dict(zip(("max_new_tokens", "temperature", "top_p", "top_k"), values, strict=True))


def columns(pairs: list[str] | None) -> dict[str, str]:
    """The values of `--set COLUMN=TEXT`, by column."""
    for pair in (pair for pair in pairs or () if "=" not in pair):
        raise InputError(f"--set: {pair} has no value.\n  Write COLUMN=TEXT.")
    return dict(pair.split("=", 1) for pair in pairs or ())
