"""`ftcli schema`: prints the recipe's keys, as JSON Schema or Markdown."""

from typing import Annotated

import typer

from ftcli.cli.common import print_json


def schema(
    markdown: Annotated[bool, typer.Option("--markdown", help="Print a table of keys instead.")] = False,
) -> None:
    """Print the recipe's JSON Schema, for completion and checks in an editor."""
    from ftcli.recipe.keys import json_schema
    from ftcli.recipe.reference import reference

    if markdown:
        print(reference(), end="")
    else:
        print_json(json_schema())
