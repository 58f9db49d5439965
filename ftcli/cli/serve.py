"""Defines `ftcli serve`."""

from typing import Annotated

import typer

from ftcli import api
from ftcli.cli import common
from ftcli.cli.common import Debug, guarded
from ftcli.cli.progress import Display
from ftcli.processes import LOOPBACK

_MODEL = "The model to serve: a run folder, a checkpoint, a recipe, or the folder or Hub id of a model or adapter."


def serve(
    run: Annotated[str, typer.Argument(metavar="MODEL", help=_MODEL)],
    host: Annotated[
        str, typer.Option(help="Listen on this address. An address other than loopback needs --api-key-variable.")
    ] = LOOPBACK,
    port: Annotated[int, typer.Option(help="Listen on this port. 0 picks a free port.")] = 8000,
    api_key_variable: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Require clients to send the API key that is in this environment variable."),
    ] = None,
    bake_prompt: Annotated[
        bool,
        typer.Option(
            "--bake-prompt", help="Add the run's system message and prompt template to the text that clients send."
        ),
    ] = False,
    like: common.Like = None,
    base: common.Base = False,
    system: common.System = None,
    max_new_tokens: common.MaxNewTokens = None,
    temperature: common.Temperature = None,
    top_p: common.TopP = None,
    top_k: common.TopK = None,
    base_model: common.BaseModel = None,
    debug: Debug = False,
) -> None:
    """Serve a model over an OpenAI-compatible API until Ctrl-C. A request's sampling parameters override the flags."""
    with guarded(False, debug):
        api.serve(
            run,
            host=host,
            port=port,
            api_key_variable=api_key_variable,
            bake_prompt=bake_prompt,
            like=like,
            base=base,
            system=system,
            sampling=common.sampling(max_new_tokens, temperature, top_p, top_k),
            base_model=base_model,
            on_ready=lambda url: print(f"Serving at {url}", flush=True),
            observer=Display(),
        )
