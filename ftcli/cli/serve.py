"""Defines `ftcli serve`."""

from typing import Annotated

import typer

from ftcli import api
from ftcli.cli import common
from ftcli.cli.common import Debug, guarded
from ftcli.cli.progress import Display
from ftcli.processes import LOOPBACK

_MODEL = "A run, a checkpoint, a recipe, or a model's or an adapter's folder or Hub id."


def serve(
    run: Annotated[str, typer.Argument(metavar="MODEL", help=_MODEL)],
    host: Annotated[str, typer.Option(help="The address to listen on. Any but loopback needs a key.")] = LOOPBACK,
    port: Annotated[int, typer.Option(help="The port; 0 is any that is free.")] = 8000,
    api_key_variable: Annotated[
        str | None, typer.Option(metavar="NAME", help="The environment variable with the key that clients must give.")
    ] = None,
    bake_prompt: Annotated[
        bool, typer.Option("--bake-prompt", help="Put the run's system message and template around what is sent.")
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
    """Serve the model to any OpenAI client, until Ctrl-C. A request's sampling parameters override the flags."""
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
