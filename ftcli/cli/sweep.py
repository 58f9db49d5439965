"""Defines `ftcli sweep`: its arguments, and the ranked table that it prints."""

from pathlib import Path
from typing import Annotated

import typer

from ftcli.cli.common import AsJson, Debug, RecipePath, err, guarded, out, print_json, say
from ftcli.cli.progress import display
from ftcli.cli.tables import interval_cell, plain_table
from ftcli.results import Sweep
from ftcli.streams import outlive_readers
from ftcli.training.stopping import watch_signals

Varied = Annotated[
    list[str],
    typer.Argument(
        metavar="KEY=VALUES...",
        help=(
            "The recipe keys to vary. List values, as in adapter.r=8,32. "
            "With --trials, you can also give a range such as 1e-5..1e-3."
        ),
    ),
]


def sweep(
    recipe: RecipePath,
    varied: Varied,
    trials: Annotated[
        int | None, typer.Option(metavar="N", help="Run N trials that Optuna chooses, instead of every combination.")
    ] = None,
    metric: Annotated[
        str | None, typer.Option(metavar="NAME", help="Rank the trials by this metric, such as macro_f1.")
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output",
            "-o",
            help="Write to this folder. The default is runs/NAME-sweep, where NAME is the recipe's name.",
        ),
    ] = None,
    parallel: Annotated[
        int | None,
        typer.Option(
            metavar="N", help="Run N trials at a time. The default is as many as there are GPUs for, or 1 on a CPU."
        ),
    ] = None,
    as_json: AsJson = False,
    debug: Debug = False,
) -> None:
    """Train a recipe with several settings, and rank the runs. Run the same command again to resume a stopped sweep."""
    outlive_readers()

    def announce() -> None:
        err.print("Stopping: the running trials are saving. A second signal exits at once.")

    with guarded(as_json, debug), watch_signals(announce, lambda: None, echo=0.2) as stop, display() as observer:
        from ftcli.commands.sweep import sweeping

        result = sweeping.sweep(recipe, varied, sweeping.Request(trials, metric, output, parallel), stop, observer)
        if as_json:
            print_json(result)
        else:
            _print(result)
        raise typer.Exit(128 + stop.number if stop.number else 0)


def _print(result: Sweep) -> None:
    trials = result["trials"]
    if result["status"] == "stopped":
        ended = sum(trial["status"] != "waiting" for trial in trials)
        out.print(f"Stopped with {ended} trials done. Run the same command to resume.")
        return
    out.print(f"\nRanked by {result['metric']} on the same rows, with 95% intervals:\n")
    names = [key.rpartition(".")[2] for key in trials[0]["settings"]]
    if len(set(names)) < len(names):  # two keys end alike
        names = list(trials[0]["settings"])
    table = plain_table("trial", *names, result["metric"], "from the best", "")
    for trial in trials:
        cells = [str(trial["number"]), *trial["settings"].values()]
        if trial["status"] != "finished":
            table.add_row(*cells, trial["status"])
        elif trial is trials[0]:
            table.add_row(*cells, interval_cell(trial["value"]), "", "best")
        else:
            verdict = "within noise" if trial["within_noise"] else "worse"
            table.add_row(*cells, interval_cell(trial["value"]), interval_cell(trial["from_best"], "+"), verdict)
    out.print(table, "")
    for trial in trials:
        if "error" in trial:
            say(out, f"Trial {trial['number']}: {trial['error']}")
    out.print(f"The best run is {trials[0]['run']}, and its recipe {result['best_recipe']}")
    out.print(f"The curves are in {result['report']}")
