"""Holds what the commands share: arguments, the two output streams, and how a failure ends."""

import json
import logging
import os
import re
import signal
import sys
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from rich.console import Console
from rich.text import Text

from ftcli.engines.launch import tell_launcher
from ftcli.errors import FtcliError, InputError, RunError, first_line, full_disk
from ftcli.masking import masked
from ftcli.recipe.document import RecipeError

RecipePath = Annotated[
    Path, typer.Argument(metavar="RECIPE", help="The recipe: a YAML file that describes the run.", show_default=False)
]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="KEY=VALUE...", help="Override recipe keys, as in optimizer.learning_rate=1e-4.", show_default=False
    ),
]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace the output if it already exists.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print the result on stdout as one JSON document.")]
Debug = Annotated[
    bool, typer.Option("--debug", help="Show tracebacks, and the log messages of libraries such as transformers.")
]
Run = Annotated[
    Path, typer.Argument(metavar="RUN", help="A run folder that ftcli train wrote, or a checkpoint in that folder.")
]
_ANY_MODEL = (
    "The model to use: a run folder, a checkpoint, a recipe, the folder or Hub id of a model or adapter, or the URL "
    "of an OpenAI-compatible server."
)
AnyModel = Annotated[str, typer.Argument(metavar="MODEL", help=_ANY_MODEL)]
Like = Annotated[
    str | None,
    typer.Option(
        metavar="RUN|RECIPE",
        help="Build prompts with the templates of this run or recipe. Use it when MODEL has no recipe.",
    ),
]
BaseModel = Annotated[
    Path | None,
    typer.Option(metavar="FOLDER", help="Load the base model from this folder, if it has moved since training."),
]
Base = Annotated[bool, typer.Option("--base", help="Use the run's base model, as it was before training.")]
System = Annotated[
    str | None, typer.Option(metavar="TEXT", help="Use this system message instead of the recipe's system message.")
]
Columns = Annotated[
    list[str] | None,
    typer.Option(
        "--set",
        metavar="COLUMN=TEXT",
        help="Fill a column of the recipe's prompt templates with this text. You can repeat the flag.",
    ),
]
Choices = Annotated[
    str | None,
    typer.Option(
        metavar="LABELS",
        help=(
            "Answer with the most likely label instead of generating text. "
            "List the labels as a,b,c, or write auto to take them from the data."
        ),
    ),
]
MaxNewTokens = Annotated[
    int | None, typer.Option(help="Stop each answer after this many tokens.", rich_help_panel="Sampling")
]
Temperature = Annotated[
    float | None,
    typer.Option(help="Sample at this temperature. 0 always picks the most likely token.", rich_help_panel="Sampling"),
]
TopP = Annotated[
    float | None,
    typer.Option(
        help="Sample only from the most likely tokens whose probabilities add up to this value.",
        rich_help_panel="Sampling",
    ),
]
TopK = Annotated[
    int | None, typer.Option(help="Sample only from this many of the most likely tokens.", rich_help_panel="Sampling")
]
Seed = Annotated[int, typer.Option(help="Set the random seed for sampling.", rich_help_panel="Sampling")]


def for_a_server(text: str, metavar: str | None = None) -> Any:
    """Returns an option that --help lists with the others for a server."""
    return typer.Option(help=text, metavar=metavar, rich_help_panel="A server")


ServedName = Annotated[
    str | None, for_a_server("Ask the server for this model. Leave it out if the server has only one model.", "NAME")
]
KeyVariable = Annotated[str | None, for_a_server("Read the server's API key from this environment variable.", "NAME")]
Send = Annotated[
    Literal["auto", "prompt", "text", "completion"],
    for_a_server(
        "Choose what the server is sent. prompt sends the messages that the recipe's templates make. text sends only "
        "the row's text, for a model exported with --bake-prompt. completion sends plain text to /v1/completions. "
        "auto tries each way on one row."
    ),
]
Concurrency = Annotated[int | None, for_a_server("Send this many requests at a time. The default is 8.", "COUNT")]
RequestsPerMinute = Annotated[
    float | None, for_a_server("Send the server at most this many requests a minute.", "COUNT")
]
TokensPerMinute = Annotated[float | None, for_a_server("Use at most this many tokens a minute on the server.", "COUNT")]

_FIRST_RANK_SPEAKS_WITHIN = 5  # seconds
# Control characters but tab and newline, changes of text direction, and lone surrogates.
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


class _Console(Console):
    """Escapes the control characters in every string that it prints, in tables too.

    A `Text` object is printed as it is, so build one only from `printable` text.
    """

    def render_str(self, text: str, **options: Any) -> Text:
        return super().render_str(printable(text), **options)


out = _Console(highlight=False, markup=False, emoji=False, soft_wrap=True)
err = _Console(highlight=False, markup=False, emoji=False, soft_wrap=True, stderr=True)


def printable(text: str) -> str:
    """Returns the text with its control characters escaped, so that a terminal cannot act on them."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def shown(text: str) -> str:
    """Returns a model's answer for stdout: escaped if that is a terminal, and exact for a file or a pipe."""
    if sys.stdout.isatty():
        return printable(text)
    return text


def say(console: Console, text: str, label: tuple[str, str] = ("", "")) -> None:
    """Prints prose, wrapped between words on a terminal and not at all elsewhere. `label` is a prefix and its style."""
    console.print(Text.assemble(label, printable(text)), soft_wrap=not console.is_terminal)


def tell(text: str, label: tuple[str, str] = ("", "")) -> None:
    """Prints a message on stderr with its secrets masked, since it may quote any value, or a library's words."""
    say(err, masked(text), label)


def warn(text: str) -> None:
    """Prints a warning on stderr."""
    tell(text, ("warning: ", "bold yellow"))


def show_error(error: FtcliError) -> None:
    """Prints an error on stderr, or each of a recipe's mistakes."""
    items = error.problems if isinstance(error, RecipeError) else [error]
    for item in items:
        tell(str(item), ("error: ", "bold red"))


def print_json(document: Any) -> None:
    """Prints the one document of `--json` on stdout."""
    print(json.dumps(document, indent=2, default=lambda unusable: None))


def problems_json(error: FtcliError) -> list[dict[str, Any]]:
    """Returns a recipe's mistakes as `--json` lists them, with secrets masked. Any other error has none."""
    if not isinstance(error, RecipeError):
        return []
    listed = []
    for problem in error.problems:
        fields = asdict(problem) | {"key": ".".join(problem.key)}
        for name in ("key", "message", "suggestion"):
            fields[name] = masked(fields[name])
        listed.append(fields)
    return listed


@contextmanager
def guarded(as_json: bool, debug: bool) -> Iterator[None]:
    """Runs a command with the libraries quiet, and turns a failure into a short message and an exit status."""
    if not debug:
        os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
        os.environ.setdefault("HF_HUB_VERBOSITY", "error")
        os.environ.setdefault("DATASETS_VERBOSITY", "error")
        logging.getLogger("bitsandbytes").setLevel(logging.ERROR)
    if not sys.stderr.isatty() or os.environ.get("RANK", "0") != "0":
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
        os.environ.setdefault("HF_DATASETS_DISABLE_PROGRESS_BARS", "1")
    try:
        yield
    except KeyboardInterrupt:
        err.print("Stopped.")
        raise typer.Exit(128 + signal.SIGINT) from None
    except (typer.Exit, BrokenPipeError):
        raise
    except Exception as cause:
        if debug:
            tell(traceback.format_exc())
        error = _as_ftcli_error(cause)
        if not tell_launcher(error):  # a launcher reports its ranks' first failure, once
            _report(error, as_json)
        raise typer.Exit(error.status) from None


def _as_ftcli_error(cause: Exception) -> FtcliError:
    """Returns any exception as one with a short message and an exit status."""
    if isinstance(cause, FtcliError):
        return cause
    message = full_disk(cause)
    if not message:
        return RunError(f"{type(cause).__name__}: {first_line(cause)}\n  Run with --debug to see where.")
    filename = getattr(cause, "filename", None)
    if filename:
        message += f" at {filename}"
    return RunError(f"{message}.\n  Free some space for the output, FTCLI_CACHE, HF_HOME and TMPDIR.")


def _report(error: FtcliError, as_json: bool) -> None:
    rank = int(os.environ.get("RANK", 0))
    if rank:
        # Under torchrun. If the first rank has failed too, it says why, and this one is ended while it waits.
        time.sleep(_FIRST_RANK_SPEAKS_WITHIN)
        if not isinstance(error, RecipeError):
            error = type(error)(f"On rank {rank}: {error}")
    show_error(error)
    if as_json and not rank:
        print_json({"error": masked(str(error)), "problems": problems_json(error)})


def sampling(
    max_new_tokens: int | None, temperature: float | None, top_p: float | None, top_k: int | None
) -> dict[str, float | None]:
    """Returns the sampling flags' values, by their keys in trainer.sampling."""
    return {"max_new_tokens": max_new_tokens, "temperature": temperature, "top_p": top_p, "top_k": top_k}


def columns(pairs: list[str] | None) -> dict[str, str]:
    """Parses the values of `--set COLUMN=TEXT`, and returns each column's text."""
    for pair in pairs or ():
        if "=" not in pair:
            raise InputError(f"--set: {pair} has no value.\n  Write COLUMN=TEXT.")
    return dict(pair.split("=", 1) for pair in pairs or ())
