"""Defines `ftcli validate` and `ftcli schema`, which check a recipe and list its keys."""

import os
from pathlib import Path
from typing import Annotated

import typer

from ftcli.cli.common import AsJson, Debug, guarded, out, print_json, problems_json, show_error
from ftcli.errors import InputError
from ftcli.recipe.document import RecipeError

Arguments = Annotated[
    list[str],
    typer.Argument(
        metavar="RECIPE... [KEY=VALUE]...",
        help="The recipes to check, followed by any overrides. The overrides apply to every recipe.",
    ),
]


def _is_override(word: str) -> bool:
    """Returns whether an argument is KEY=VALUE. A recipe's name may hold = too, as in lr=1e-4.yaml."""
    return "=" in word and not (word.endswith((".yaml", ".yml")) and os.path.isfile(word))


def validate(arguments: Arguments, as_json: AsJson = False, debug: Debug = False) -> None:
    """List every mistake in a recipe, and check that its data files have the columns it uses."""
    from ftcli.data.checks import checked_recipe

    with guarded(as_json, debug):
        overrides = [word for word in arguments[1:] if _is_override(word)]
        recipes = [word for word in arguments if word not in overrides]
        results = []
        for name in recipes:
            problems = []
            try:
                checked_recipe(Path(name), overrides, machine=True, every_row=True)
            except RecipeError as error:
                show_error(error)
                problems = problems_json(error)
            results.append({"recipe": name, "valid": not problems, "problems": problems})
            if not problems and not as_json:
                out.print(f"{name} is valid")
        valid = all(result["valid"] for result in results)
        if as_json:
            print_json({"valid": valid, "recipes": results})
        raise typer.Exit(0 if valid else InputError.status)


def schema(
    markdown: Annotated[
        bool, typer.Option("--markdown", help="Print a Markdown table of the recipe keys instead of the schema.")
    ] = False,
) -> None:
    """Print the recipe's JSON Schema, for completion and checks in an editor."""
    from ftcli.recipe.keys import json_schema, reference

    if markdown:
        print(reference(), end="")
    else:
        print_json(json_schema())
