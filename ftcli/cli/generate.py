"""Defines `ftcli generate` and `ftcli chat`: their arguments, and how answers are printed."""

import sys
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from ftcli import api
from ftcli.cli import common
from ftcli.cli.common import AsJson, Debug, Overwrite, err, guarded, print_json, show_error, shown
from ftcli.cli.progress import Display, display
from ftcli.errors import InputError
from ftcli.results import Answer

_Images = Annotated[
    list[str] | None, typer.Option(metavar="FILE", help="An image or its URL, to go with the prompt; may be repeated.")
]


def generate(
    run: common.Run,
    prompt: Annotated[str | None, typer.Argument(metavar="PROMPT", help="One prompt; - reads stdin.")] = None,
    data: Annotated[str | None, typer.Option(metavar="FILE", help="Answer every row of this instead.")] = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="A .jsonl or .csv for those answers.")] = None,
    columns: common.Columns = None,
    image: _Images = None,
    answer: Annotated[str | None, typer.Option(metavar="TEXT", help="For a reward model: what to score.")] = None,
    choices: common.Choices = None,
    base: common.Base = False,
    system: common.System = None,
    max_new_tokens: common.MaxNewTokens = None,
    temperature: common.Temperature = None,
    top_p: common.TopP = None,
    top_k: common.TopK = None,
    seed: common.Seed = 0,
    base_model: common.BaseModel = None,
    overwrite: Overwrite = False,
    as_json: AsJson = False,
    debug: Debug = False,
) -> None:
    """Answer one prompt or a file of them, built as in training. A reward model scores."""
    with guarded(as_json, debug), display() as observer:
        if prompt == "-":
            prompt = sys.stdin.read().removesuffix("\n")
        answers = api.generate(
            run,
            prompt,
            data=data,
            output=output,
            overwrite=overwrite,
            columns=common.columns(columns),
            images=image or (),
            answer=answer,
            choices=choices,
            base=base,
            system=system,
            sampling=common.sampling(max_new_tokens, temperature, top_p, top_k),
            seed=seed,
            base_model=base_model,
            each=(lambda answer: None) if output or as_json else _print_row,
            observer=observer,
        )
        if as_json:
            print_json({"answers": answers})
        elif output:
            err.print(f"Wrote {len(answers):,} rows to {output}")
        elif not data:
            _print_answer(answers[0])


def _print_answer(answer: Answer) -> None:
    if "generated" in answer:
        print(shown(answer["generated"]))
    else:
        print(f"{answer['score']:.6g}")
    if "generated_probability" in answer:
        err.print(f"(probability {answer['generated_probability']:.3f})", style="dim")


def _print_row(answer: Answer) -> None:
    from ftcli.commands.generate.tables import flat, json_line

    print(json_line(flat(answer)), flush=True)


def chat(
    run: common.Run,
    columns: common.Columns = None,
    image: _Images = None,
    base: common.Base = False,
    system: common.System = None,
    max_new_tokens: common.MaxNewTokens = None,
    temperature: common.Temperature = None,
    top_p: common.TopP = None,
    top_k: common.TopK = None,
    seed: common.Seed = 0,
    base_model: common.BaseModel = None,
    debug: Debug = False,
) -> None:
    """Talk to the model. A reward model scores the answers that you type."""
    with guarded(False, debug):
        values = common.columns(columns)
        sampling = common.sampling(max_new_tokens, temperature, top_p, top_k)
        session = api.chat(
            run, base=base, system=system, sampling=sampling, seed=seed, base_model=base_model, observer=Display()
        )
        if sys.stdin.isatty():
            with suppress(ImportError):
                import readline  # noqa: F401 (it gives input() editing and history)
            err.print("/reset starts again, Ctrl-C stops an answer, and /exit or Ctrl-D leaves.", style="dim")
            err.print("/image FILE adds an image to your next message.", style="dim")
        with suppress(EOFError):
            _converse(session, values, list(image or ()))


def _converse(session: api.Chat, values: dict[str, str], images: list[str]) -> None:
    """Reads messages and commands until the user leaves. `images` go with the first message."""
    while True:
        line = _read("> ")
        stripped = line.strip()
        if stripped in ("/exit", "/quit"):
            return
        if stripped == "/reset":
            session.reset()
            images = []
        elif line.startswith("/image "):
            images.append(line.removeprefix("/image ").strip())
        elif stripped or images:
            _turn(session, line if stripped else None, values, images)
            images = []


def _read(label: str) -> str:
    return input(label if sys.stdin.isatty() and sys.stdout.isatty() else "")


def _turn(session: api.Chat, prompt: str | None, values: dict[str, str], images: list[str]) -> None:
    """Answers one message. A turn that fails or is interrupted is left out of the conversation."""
    try:
        if session.scores:
            answer = session.say(prompt, columns=values, answer=_read("answer> "), images=images)
            print(f"{answer['score']:.6g}", flush=True)
        else:
            answer = session.say(
                prompt, columns=values, stream=lambda piece: print(shown(piece), end="", flush=True), images=images
            )
            print(flush=True)
            if not answer["stopped"]:
                err.print("(cut off: see --max-new-tokens)", style="dim")
    except KeyboardInterrupt:
        print()
    except InputError as error:
        if not sys.stdin.isatty():
            raise
        show_error(error)
