"""Defines `ftcli train`, which trains in this process, or launches a process for each device."""

import os
import sys
from contextlib import redirect_stdout, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NoReturn

import typer

from ftcli.cli.common import AsJson, Debug, Overrides, RecipePath, err, guarded, print_json, warn
from ftcli.engines.launch import follow_launcher, launch, train_command
from ftcli.streams import outlive_readers
from ftcli.training.stopping import StopRequest, watch_signals

if TYPE_CHECKING:
    from ftcli.build.reuse import Reusable
    from ftcli.recipe.schema import Recipe

Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace the run that is in the output folder.")]
ResumeFrom = Annotated[
    Path | None,
    typer.Option(metavar="CHECKPOINT", help="Resume from this checkpoint instead of the latest checkpoint."),
]


def train(
    recipe_path: RecipePath,
    overrides: Overrides = None,
    overwrite: Overwrite = False,
    resume_from: ResumeFrom = None,
    as_json: AsJson = False,
    debug: Debug = False,
) -> None:
    """Train a model from a recipe, evaluate it and save it. Run the same command again to resume a stopped run."""
    run_train(recipe_path, overrides, overwrite, resume_from, as_json, debug)


def run_train(
    recipe_path: Path,
    overrides: list[str] | None,
    overwrite: bool = False,
    resume_from: Path | None = None,
    as_json: bool = False,
    debug: bool = False,
    reusable: "Reusable | None" = None,
) -> NoReturn:
    """Runs the command, and raises its exit status. A single process may take over what is in `reusable`."""
    from ftcli.data.checks import checked_recipe
    from ftcli.recipe.machine import launched_world

    follow_launcher()
    outlive_readers()
    is_rank = launched_world() is not None
    announces = os.environ.get("RANK", "0") == "0"

    def announce() -> None:
        if announces:
            err.print("Stopping: finishing this step and saving. A second signal exits at once.")

    with guarded(as_json, debug), watch_signals(announce, _show_cursor, echo=1.0 if is_rank else 0.2) as stop:
        recipe = checked_recipe(recipe_path, overrides, machine=True)
        count = 1 if is_rank else _process_count(recipe)
        if count == 1:
            raise typer.Exit(_train_here(recipe, overwrite, resume_from, as_json, stop, reusable))
        arguments = [str(recipe_path), *(overrides or ())]
        command = train_command(arguments, overwrite=overwrite, resume_from=resume_from, as_json=as_json, debug=debug)
        stop.patient = True
        announces = False  # the first rank announces a stop
        raise typer.Exit(launch(command, count, lambda: stop.number))


def _show_cursor() -> None:
    if sys.stderr.isatty():
        with suppress(OSError):
            os.write(2, b"\x1b[?25h\n")  # the live display hides it


def _process_count(recipe: "Recipe") -> int:
    if recipe.engine.processes != "auto":  # then the launcher need not import torch
        return recipe.engine.processes
    from ftcli.engines.devices import process_count

    return process_count(recipe)


def _train_here(
    recipe: "Recipe",
    overwrite: bool,
    resume_from: Path | None,
    as_json: bool,
    stop: StopRequest,
    reusable: "Reusable | None",
) -> int:
    """Trains in this process, alone or as one of the ranks, and returns the exit status."""
    from ftcli.cli.progress import display
    from ftcli.cli.summary import print_summary, summary
    from ftcli.commands.report.page import renew_page
    from ftcli.commands.train import train_on_rank
    from ftcli.engines.devices import idle_gpu_warning
    from ftcli.engines.joining import join
    from ftcli.runs.resume import Request

    request = Request(overwrite, resume_from and resume_from.absolute())
    with join(recipe.engine.type != "ddp", recipe.engine.device) as ranks:
        with redirect_stdout(sys.stderr), display(ranks.rank) as observer:  # some libraries log to stdout
            outcome = train_on_rank(recipe, request, ranks, stop, observer, reusable)
        if ranks.first:
            renew_page(outcome.folder)
            if as_json:
                print_json(summary(outcome))
            else:
                print_summary(summary(outcome))
            warning = idle_gpu_warning(recipe.engine.device)
            if warning:  # again, where it will not have scrolled away
                warn(warning)
        ranks.gather(None)  # no rank leaves before the first has printed
    if outcome.state.status == "stopped":
        return 128 + outcome.state.signal
    return 0
