"""`ftcli export`: its arguments, and what it prints."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from ftcli import api
from ftcli.cli import common
from ftcli.cli.common import AsJson, Debug, Overwrite, guarded, out, print_json, printable
from ftcli.cli.progress import Display

Dtype = Annotated[
    Literal["auto", "fp32", "bf16", "fp16"],
    typer.Option(help="auto is fp32 after a run in fp32, else the base model's."),
]


def export(
    run: common.Run,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="The folder; RUN/export by default.")] = None,
    dtype: Dtype = "auto",
    base_model: common.BaseModel = None,
    overwrite: Overwrite = False,
    as_json: AsJson = False,
    debug: Debug = False,
) -> None:
    """Write a plain transformers folder to serve, with any adapter merged in."""
    with guarded(as_json, debug):
        result = api.export(run, output, dtype=dtype, overwrite=overwrite, base_model=base_model, observer=Display())
        if as_json:
            print_json(result)
        else:
            out.print(printable("Wrote step {step:,} to {folder}, in {dtype}.".format(**result)))
            out.print(f"Loaded again by transformers, its logits are within {result['difference']:.2g} of the run's.")
            if result["kept"] is not None:
                out.print(f"It keeps {result['kept']:.1%} of the tuning.")
