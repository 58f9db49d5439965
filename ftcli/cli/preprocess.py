"""Defines `ftcli preprocess`, the dry run."""

from pathlib import Path
from typing import Annotated

import typer

from ftcli import api
from ftcli.cli.common import AsJson, Debug, Overrides, RecipePath, guarded, print_json, warn
from ftcli.cli.progress import display

Show = Annotated[
    str, typer.Option(metavar="COUNT|FILE:LINE", help="Print this many examples, or the whole row at FILE:LINE.")
]
Dump = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Write every training row's tokens to this JSON Lines file.")
]


def preprocess(
    recipe_path: RecipePath,
    overrides: Overrides = None,
    show: Show = "3",
    dump: Dump = None,
    as_json: AsJson = False,
    debug: Debug = False,
) -> None:
    """Do a dry run: show exactly what would be trained on. It loads no weights, and caches the tokens for train."""
    with guarded(as_json, debug):
        with display() as observer:
            facts = api.preprocess(recipe_path, overrides or (), show=show, dump=dump, observer=observer)

        from ftcli.cli.dry_run_text import print_report

        if as_json:
            print_json(facts)
        else:
            print_report(facts, whole_rows=not show.isdecimal())
        for warning in facts["warnings"]:
            warn(warning)
