"""Defines `ftcli report`."""

from pathlib import Path
from typing import Annotated

import typer

from ftcli import api
from ftcli.cli.common import AsJson, Debug, Overwrite, guarded, out, print_json

Output = Annotated[
    Path | None,
    typer.Option(
        "--output",
        "-o",
        help="Write the page to this file. The default is RUN/report.html, or report.html for several runs.",
    ),
]


def report(
    runs: Annotated[
        list[Path], typer.Argument(metavar="RUN...", help="The run folders to show. The runs need not be finished.")
    ],
    output: Output = None,
    overwrite: Overwrite = False,
    as_json: AsJson = False,
    debug: Debug = False,
) -> None:
    """Write an HTML page with the training curves, a summary of the data and sample answers."""
    with guarded(as_json, debug):
        page = api.report(*runs, output=output, overwrite=overwrite)
        if as_json:
            print_json({"report": str(page)})
        else:
            out.print(f"Wrote {page}")
