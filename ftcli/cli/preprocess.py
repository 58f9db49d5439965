from pathlib import Path
from typing import Annotated

import typer

from ftcli.cli.common import AsJson, Debug, Overrides, RecipePath, checked_recipe, guarded, print_json, warn

Show = Annotated[str, typer.Option(metavar="COUNT|FILE:LINE", help="How many examples to print, or which row.")]
Dump = Annotated[Path | None, typer.Option(metavar="FILE", help="Write every training row's tokens as JSON Lines.")]


def preprocess(
    recipe_path: RecipePath,
    overrides: Overrides = None,
    show: Show = "3",
    dump: Dump = None,
    as_json: AsJson = False,
    debug: Debug = False,
) -> None:
    """Dry run: show exactly what would be trained on. Loads no weights, and fills the cache for train."""
    with guarded(as_json, debug):
        recipe = checked_recipe(recipe_path, overrides, machine=False)

        from ftcli.cli import dry_run, rows
        from ftcli.cli.dry_run_text import print_report
        from ftcli.cli.progress import display
        from ftcli.prepare import prepare

        rows.check_show(show)
        with display(visible=True) as observer:
            prepared = prepare(recipe, observer)
        facts = dry_run.report(prepared, show)
        if dump:
            rows.write_dump(prepared.train, recipe.trainer.task, dump)
        if as_json:
            print_json(facts)
        else:
            print_report(facts, whole_rows=not show.isdecimal())
        for warning in facts["warnings"]:
            warn(warning)
