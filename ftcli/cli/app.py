"""The `ftcli` command. Commands import what is slow inside their bodies, so that --help and validate start at once."""

import gc
import io
import sys
from typing import Annotated

import typer

from ftcli import __version__
from ftcli.cli.preprocess import preprocess
from ftcli.cli.schema import schema
from ftcli.cli.train import train
from ftcli.cli.validate import validate

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
for command in (validate, preprocess, train, schema):
    app.command()(command)


def _version(asked: bool) -> None:
    if asked:
        print(f"ftcli {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Fine-tune language models from one YAML recipe."""


def main() -> None:
    gc.set_threshold(20_000)  # importing makes many objects and little garbage, and is most of a quick command
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # data may hold what the terminal's encoding lacks
    app(prog_name="ftcli")
