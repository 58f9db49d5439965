"""Assembles the `ftcli` command.

Commands import what is slow inside their bodies, so that --help and validate start at once.
"""

import gc
import io
import sys
from collections.abc import Callable
from typing import Annotated

import typer

from ftcli.cli.doctor import doctor
from ftcli.cli.evaluate import evaluate
from ftcli.cli.export import export, push
from ftcli.cli.generate import chat, generate
from ftcli.cli.init import init
from ftcli.cli.plan import plan
from ftcli.cli.preprocess import preprocess
from ftcli.cli.report import report
from ftcli.cli.serve import serve
from ftcli.cli.sweep import sweep
from ftcli.cli.train import train
from ftcli.cli.validate import schema, validate
from ftcli.version import __version__

_EXAMPLES: dict[Callable[..., None], list[str]] = {
    init: ["tickets.csv", "tickets.xlsx --prompt Message --completion Team", "--example dpo", "--from qlora.yml"],
    validate: ["tickets.yaml", "recipes/*.yaml engine.type=fsdp"],
    preprocess: ["tickets.yaml", "tickets.yaml --show tickets.csv:37"],
    plan: [
        "tickets.yaml --gpu h100 --price 2.5",
        "large.yaml --gpu a100 --gpus 32 --length 8192",
        "Qwen/Qwen3-8B --gpu-memory 96GB --teraflops 500",
    ],
    train: ["tickets.yaml", "tickets.yaml optimizer.learning_rate=1e-3 output_dir=runs/fast"],
    evaluate: [
        "runs/tickets",
        "runs/tickets --data new.csv --limit 200",
        "tickets.yaml",
        "runs/tickets --benchmark hellaswag arc_easy --limit 500",
        "runs/new --against runs/old --against Qwen/Qwen3-8B",
        "runs/tickets --endpoint http://localhost:8080/v1",
    ],
    sweep: ["tickets.yaml adapter.r=8,32", "tickets.yaml optimizer.learning_rate=1e-5..1e-3 --trials 20"],
    generate: [
        "runs/tickets 'Where is my card?'",
        "runs/tickets --data new.csv -o answers.csv",
        "Qwen/Qwen3-8B --data sums.jsonl --samples 8 --reward math --keep passing -o made.jsonl",
    ],
    chat: ["runs/tickets", "runs/tickets --base --temperature 0.7", "Qwen/Qwen3-8B"],
    serve: ["runs/tickets --bake-prompt", "Qwen/Qwen3-8B --host 0.0.0.0 --api-key-variable MY_KEY"],
    export: [
        "runs/tickets",
        "runs/tickets --format ollama --quantize q8_0 --bake-prompt",
        "runs/tickets/checkpoints/step-200 -o early --dtype bf16",
    ],
    push: ["runs/tickets you/tickets", "runs/tickets you/tickets-gguf --export gguf --public"],
    report: ["runs/tickets", "runs/* -o comparison.html"],
    doctor: ["--json > doctor.json", "tickets.yaml", "--only flex_attention"],
    schema: ["> ftcli.schema.json"],
}
app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False)
for command, examples in _EXAMPLES.items():
    lines = [f"ftcli {command.__name__} {arguments}" for arguments in examples]
    app.command(epilog="\n\n".join(["Examples:", *lines]))(command)


def _version(is_requested: bool) -> None:
    if is_requested:
        print(f"ftcli {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_version, is_eager=True, help="Print ftcli's version and exit.")
    ] = False,
) -> None:
    """Fine-tune language models from one YAML recipe."""


def main() -> None:
    """Runs the command in `sys.argv`. It is the entry point of `ftcli`."""
    gc.set_threshold(20_000)  # importing makes many objects and little garbage, and is most of a quick command
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # data may hold what the terminal's encoding lacks
    app(prog_name="ftcli")
