from typing import Annotated

import typer

from ftcli.cli.common import AsJson, Debug, Overrides, RecipePath, checked_recipe, guarded, print_json

Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace the run that is in the output folder.")]


def train(
    recipe_path: RecipePath,
    overrides: Overrides = None,
    overwrite: Overwrite = False,
    as_json: AsJson = False,
    debug: Debug = False,
) -> None:
    """Train, evaluate and save."""
    with guarded(as_json, debug):
        recipe = checked_recipe(recipe_path, overrides)

        from ftcli.run.folder import RunFolder

        assert recipe.output_dir is not None
        folder = RunFolder(recipe.output_dir)
        folder.check(recipe, overwrite)

        from ftcli.builder import build_run, prepare
        from ftcli.cli.progress import Display
        from ftcli.cli.summary import print_summary, summary

        with Display() as display:
            prepared = prepare(recipe)
            for split in prepared.splits:
                display.note(f"Using {len(split.examples):,} of {split.read:,} {split.name} rows")
            for warning in prepared.warnings():
                display.warn(warning)
            run = build_run(recipe, prepared, folder, display)
            run.train()
        (print_json if as_json else print_summary)(summary(run, prepared))
