from pathlib import Path
from typing import Annotated

import typer

from ftcli.cli.common import AsJson, Debug, Overrides, RecipePath, checked_recipe, guarded, print_json, warn

Show = Annotated[int, typer.Option(min=0, metavar="COUNT", help="How many examples to print.")]
Dump = Annotated[Path | None, typer.Option(metavar="FILE", help="Write every training row's tokens as JSON Lines.")]


def preprocess(
    recipe_path: RecipePath,
    overrides: Overrides = None,
    show: Show = 3,
    dump: Dump = None,
    as_json: AsJson = False,
    debug: Debug = False,
) -> None:
    """Dry run: show exactly what would be trained on. Loads the tokenizer, and no weights."""
    with guarded(as_json, debug):
        recipe = checked_recipe(recipe_path, overrides, machine=False)

        from ftcli.cli import dry_run
        from ftcli.prepare import prepare

        prepared = prepare(recipe)
        if dump:
            dry_run.write_dump(prepared, dump)
        if as_json:
            print_json(dry_run.report(prepared, show))
        else:
            dry_run.print_report(prepared, show)
        for warning in prepared.warnings():
            warn(warning)
